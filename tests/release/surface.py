"""Describes the public surface as plain data, and finds what a later description has broken.

`python -m tests.release.surface NAME` writes `tests/fixtures/surfaces/NAME.json` for a release.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import sys
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
import onnx
import tensorflow as tf

import comp_keras as ck
from comp_keras_main import build_parser, main
from tests import helpers

RELEASES = helpers.FIXTURES / "surfaces"
MODULES = ("comp_keras", "comp_keras.data", "comp_keras.evaluation", "comp_keras.layers")
REQUIRED = "<required>"
# The members of Keras subclasses that the manual offers. Their other methods serve the package.
MODEL_METHODS = ("compile", "fit", "predict", "save", "save_weights", "serve")
OFFERED = {
    "CompositionalNet": (
        *MODEL_METHODS,
        "adapt",
        "explain",
        "adapted",
        "fitted_settings",
        "calibrated",
        "knows_boxes",
    ),
    "TaughtModel": MODEL_METHODS,
    "CompositionalHead": ("__init__", "call", "from_arrays", "set_occlusion_prior"),
    "MixtureLikelihood": ("__init__", "call", "set_mixtures"),
}


def section_of(name):
    """Returns the key of `SECTIONS` under which a promise is described."""
    if name.startswith(("comp_keras.", "comp-keras ", "recipe ")):
        return "names and flags"
    return "exports" if name.startswith(("calibrated ", "litert ", "onnx ")) else "outputs"


def breaks(released, current):
    """Lists each promise of `released` that `current` does not keep."""
    found = []
    for name, promised in released.items():
        if name not in current:
            found.append(f"{name} is gone")
        elif " argument " in name and (promised, current[name]) == ("None", "+"):
            continue  # A command's argument that took one value now takes several.
        elif isinstance(promised, dict) and "arguments" in promised:
            found += [f"{name}: {text}" for text in _argument_breaks(promised, current[name])]
        elif isinstance(promised, dict) and "choices" in promised:
            kept = [choice for choice in promised["choices"] if choice in current[name]["choices"]]
            if {**current[name], "choices": kept} != promised:
                found.append(f"{name} was {promised}, and is {current[name]}")
        elif current[name] != promised:
            found.append(f"{name} was {promised}, and is {current[name]}")
    return found


def _argument_breaks(old, new):
    if new["positional"][: len(old["positional"])] != old["positional"]:
        yield f"the positional arguments were {old['positional']}"
    for name, default in old["arguments"].items():
        if name not in new["arguments"]:
            yield f"`{name}` is gone"
        elif default not in (REQUIRED, new["arguments"][name]):
            yield f"the default of `{name}` was {default}"
    for name, default in new["arguments"].items():
        if default == REQUIRED and name not in old["arguments"]:
            yield f"`{name}` is new, and required"


def signature_of(function):
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    arguments, positional = {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in stars:
            arguments[stars[parameter.kind]] = "any"
            continue
        empty = parameter.default is parameter.empty
        arguments[name] = REQUIRED if empty else repr(parameter.default)
        if parameter.kind != parameter.KEYWORD_ONLY:
            positional.append(name)
    return {"arguments": arguments, "positional": positional}


def python_names():
    entries = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            entries[path] = signature_of(value) if inspect.isfunction(value) else "exists"
            for member in _members(value) if inspect.isclass(value) else ():
                found = getattr(value, member)
                is_method = inspect.isfunction(found) or inspect.ismethod(found)
                entries[f"{path}.{member}"] = signature_of(found) if is_method else "exists"
    return entries


def _members(cls):
    if issubclass(cls, keras.Layer):
        return OFFERED.get(cls.__name__, ("__init__", "call"))
    public = (name for name in dir(cls) if not name.startswith("_"))
    return ["__init__", *public]


def recipes():
    entries = {}
    for name in ("auto", "quick", "paper", "reference"):
        recipe = ck.compositional_net(helpers.small_cnn(), 3, recipe=name).recipe
        entries[f"recipe {name}"] = type(recipe).__name__
    return entries


def command_flags():
    entries = {}
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for place, action in enumerate(a for a in parser._actions if not a.option_strings):
            entries[f"comp-keras {command} argument {place}"] = str(action.nargs)
        for action in parser._actions:
            for flag in action.option_strings:
                entries[f"comp-keras {command} {flag}"] = {
                    "default": str(action.default),
                    "nargs": str(action.nargs),
                    "repeats": isinstance(action, argparse._AppendAction),
                    "choices": list(action.choices or ()),
                }
        needed = [a.option_strings[0] for a in parser._actions if a.option_strings and a.required]
        entries[f"comp-keras {command} needs"] = needed
    return entries


def outputs(folder, export):
    """Runs the saved models of format 1, and describes whatever comes back."""
    entries, saved = {}, helpers.FIXTURES / "format_1"
    images = helpers.stripes(1)[0]
    paths = {name: saved / f"{name}.keras" for name in ("compositional_net", "multi_label")}
    net, taught = map(keras.saving.load_model, paths.values())
    for model, fixture, names in (
        (net, "compositional_net", ("recipe", "layer_names", "class_names", "backbone", "heads")),
        (taught, "multi_label", ("base_model", "layer_names", "class_names")),
    ):
        kind = type(model).__name__
        entries |= {f"{kind}().{name}": "exists" for name in names if hasattr(model, name)}
        entries |= _signatures(kind, export(f"format_1/{fixture}"))
    features = net.backbone(images.astype("float32"))[0]
    head = net.heads[0]
    log_l = head.vmf(features)
    entries |= _arrays("explain gives", net.explain(images))
    entries |= _arrays("CompositionalHead gives", head(features))
    entries |= _arrays("OcclusionCompetition gives", head.competition(log_l, head.mixture(log_l)))
    entries |= _keys("fitted_settings", net.fitted_settings)

    photos = helpers.write_folder(folder / "photos", 1)
    coco = helpers.save_coco(folder / "coco", helpers.write_coco(folder / "coco"))
    image = photos / "blue" / "0.png"
    for name, arguments in {
        "predict": ["predict", paths["compositional_net"], image, "--maps", folder / "maps"],
        "predict multi-label": ["predict", paths["multi_label"], image],
        "evaluate": ["evaluate", paths["compositional_net"], photos, "--occlusion"],
        "evaluate crops": ["evaluate", paths["compositional_net"], coco],
        "evaluate multi-label": ["evaluate", paths["multi_label"], coco],
    }.items():
        entries |= _keys(f"{name} --json", json.loads(_printed(*arguments, "--json")))
    return entries


def box_outputs(folder):
    """Runs format 3's model of boxes on photos, in Python and through the commands."""
    path = helpers.FIXTURES / "format_3" / "boxes.keras"
    labels = helpers.write_disc_photos(folder / "discs", 2, masks=lambda mask, box: mask)
    model, photos = keras.saving.load_model(path), ck.data.read_boxes(labels)
    photo, coco = photos[0], ck.data.CocoInstances(labels)
    entries = _arrays(
        "explain_photo gives", dict(ck.explain_photo(model, photo.read(), photo.boxes))
    )
    entries |= _arrays("Photo has", {"boxes": photo.boxes, "labels": photo.labels})
    for value, names in (
        (photos, ("class_names", "skipped", "assumed", "category_ids")),
        (coco, ("class_names", "skipped", "records")),
    ):
        kind = type(value).__name__
        entries |= {f"{kind}().{name}": "exists" for name in names if hasattr(value, name)}

    predict = ["predict", path, labels.parent, "--boxes", labels]
    first_record = _printed(*predict, "--json", "--top", 2, "--maps", folder).splitlines()[0]
    entries |= _keys("predict --boxes --json", json.loads(first_record))
    header = _printed(*predict, "--csv").splitlines()[0]
    entries |= _keys("predict --boxes --csv", dict.fromkeys(header.split(",")))
    _printed(*predict, "--coco", folder / "found.json")
    written = json.loads((folder / "found.json").read_text())
    lists = ("images", "categories", "annotations")
    entries |= _keys("predict --coco", {key: written[key][0] for key in lists})
    summary = json.loads(_printed("evaluate", path, labels, "--json"))
    summary["hidden"] = {}  # Its keys are the ranges that the model's answers fall into.
    return entries | _keys("evaluate photos --json", summary)


def exports(export):
    """Describes the outputs and the metadata of a calibrated model's export in each format."""
    entries = _signatures("calibrated", export("format_3/boxes"))
    images = helpers.stripes(1)[0].astype("float32")
    for format in ("litert", "onnx"):
        path = export("format_3/boxes", format)
        entries[f"{format} is written to"] = path.relative_to(path.parents[1]).as_posix()
        served = helpers.open_file(path, format)(images)
        entries |= _arrays(f"{format} gives", {key: np.asarray(x) for key, x in served.items()})
        if format == "litert":
            metadata = zipfile.ZipFile(path).namelist()
        else:
            metadata = [entry.key for entry in onnx.load(path).metadata_props]
        entries |= _keys(f"{format} carries", dict.fromkeys(metadata))
    return entries


# Each section takes an empty folder and a function `export(fixture, format)`, and returns entries.
# An entry is the name of a promise, and what was promised under it.
SECTIONS = {
    "names and flags": lambda folder, export: python_names() | command_flags() | recipes(),
    "outputs": lambda folder, export: outputs(folder, export) | box_outputs(folder),
    "exports": lambda folder, export: exports(export),
}


def _signatures(prefix, folder):
    entries, served = {}, tf.saved_model.load(str(folder))
    for name, signature in served.signatures.items():
        inputs = signature.structured_input_signature[1]
        entries[f"{prefix} {name} takes"] = {key: _array(spec) for key, spec in inputs.items()}
        entries |= _arrays(f"{prefix} {name} gives", signature.structured_outputs)
    return entries


def _printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(list(map(str, arguments))) == 0
    return printed.getvalue()


def _array(value):
    dtype = getattr(value.dtype, "name", value.dtype)
    return f"{dtype} {list(value.shape)}"


def _arrays(prefix, values):
    assert type(values) is dict, f"{prefix} a {type(values)}"
    return {f"{prefix} {key}": _array(value) for key, value in values.items()}


def _keys(prefix, content):
    entries = {}
    for key, value in content.items():
        entries[f"{prefix} > {key}"] = "exists"
        if isinstance(value, dict):
            entries |= _keys(f"{prefix} > {key}", value)
    return entries


def write_release(release, folder):
    def export(fixture, format="tf_saved_model"):
        model = keras.saving.load_model(helpers.FIXTURES / f"{fixture}.keras")
        return ck.export(model, folder / fixture / format, format=format)

    entries = [entry for section in SECTIONS.values() for entry in section(folder, export).items()]
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries]
    with (RELEASES / f"{release}.json").open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_release(sys.argv[1], Path(scratch))
