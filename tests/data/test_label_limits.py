"""Label files past a limit are refused from their size alone, before any long work."""

import pytest

from comp_keras.data import read_boxes
from comp_keras.data.formats.run_lengths import to_run_lengths
from tests import label_writers as writers


@pytest.mark.parametrize(
    ("name", "megabytes"),
    [("a.json", 2000), ("a.csv", 2000), ("a.xml", 20), ("a.txt", 20), ("data.yaml", 2)],
)
def test_file_sizes(name, megabytes, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(megabytes * 10**6 + 1)  # A sparse file.
    with pytest.raises(ValueError, match=f"{name} has over {megabytes:,} MB"):
        read_boxes(tmp_path / name, format="kitti" if name == "a.txt" else None)


@pytest.mark.parametrize(
    ("name", "format"), [("a.json", "labelme"), ("a.xml", "cvat"), ("gt.txt", "mot")]
)
def test_sizes_of_exports(name, format, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(200 * 10**6 + 1)
    with pytest.raises(ValueError, match=f"{name} has over 200 MB"):
        read_boxes(tmp_path / name, format=format)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("a.xml", "<annotation>" * 101), ("a.xml", "<annotations>" + "<meta>" * 100)),
        *(("a.json", "[" * 200_000), ("a.json", '{"shapes": ' + "[" * 200_000)),
        ("data.yaml", "a: " + "[" * 5000),
    ],
    ids=["voc", "cvat", "coco", "labelme", "yaml"],
)
def test_nesting(name, text, tmp_path):
    with pytest.raises(ValueError, match=f"{name} is nested"):
        read_boxes(writers.write(tmp_path / name, text))


@pytest.mark.parametrize(
    "writer",
    [
        writers.coco,
        writers.voc,
        writers.yolo_folder,
        writers.table,
        writers.labelme,
        writers.cvat,
        writers.mot,
    ],
)
def test_boxes_in_a_file(writer, tmp_path):
    with pytest.raises(ValueError, match="over 5,000 boxes"):
        read_boxes(writer(tmp_path, {"a": [("car", [0, 0, 9, 9])] * 5001}))


def test_outlines():
    with pytest.raises(ValueError, match="outline of over 5,000,000"):
        to_run_lengths([[0, 0, 4000, 4000] * 400], (4000, 4000))
