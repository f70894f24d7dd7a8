"""A program written against any release keeps working."""

import json

import pytest

from tests.release.surface import RELEASES, SECTIONS, breaks, section_of, signature_of

# `CHANGELOG.md` gives the upgrade step for each of these.
ANNOUNCED = (
    "comp_keras.TaughtModel.compile: the default of `optimizer` was 'adam'",
    "comp_keras.export: the default of `format` was 'tf_saved_model'",
    "comp-keras export --format was {'default': 'tf_saved_model'",
)


@pytest.mark.parametrize(
    "section",
    [
        pytest.param(name, marks=pytest.mark.slow) if name == "outputs" else name
        for name in SECTIONS
    ],
)
def test_every_released_surface_is_kept(section, shared_export, tmp_path):
    current, releases = SECTIONS[section](tmp_path, shared_export), sorted(RELEASES.glob("*.json"))
    assert releases and set(map(section_of, current)) == {section}
    for path in releases:
        released = json.loads(path.read_text())
        promised = {name: value for name, value in released.items() if section_of(name) == section}
        found = breaks(promised, current)
        assert [text for text in found if not text.startswith(ANNOUNCED)] == [], path.name


@pytest.mark.parametrize(
    ("later", "kept"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a=0, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, *, c=2: 0, False),
        (lambda a, b=1, *, renamed=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, e: 0, False),
    ],
)
def test_additions_to_a_signature_pass_and_other_changes_fail(later, kept):
    released = {"f": signature_of(lambda a, b=1, *, c=2: 0)}
    assert (breaks(released, {"f": signature_of(later), "g": "exists"}) == []) == kept


def test_a_lost_name_a_lost_choice_and_another_type_fail():
    released = {"key": "exists", "--flag": {"choices": ["a", "b"]}, "output": "int32 [None]"}
    assert breaks(released, {**released, "--flag": {"choices": ["c", "b", "a"]}}) == []
    assert len(breaks(released, {"--flag": {"choices": ["a"]}, "output": "int64 [None]"})) == 3
