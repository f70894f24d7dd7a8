"""`export`, which checks its arguments and puts a finished export in its place."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import keras

from comp_keras.core.aliases import PathLike, Size
from comp_keras.core.checks import check_choice, check_count
from comp_keras.core.files import atomic_write, named_write_errors
from comp_keras.models import runtimes
from comp_keras.models.image_runner import ImageRunner
from comp_keras.models.runtimes import LITERT, SAVED_MODEL, SUFFIXES
from comp_keras.serving.saved_model import write_saved_model
from comp_keras.serving.single_file import write_file


def export(
    model: keras.Model,
    path: PathLike,
    *,
    format: str | None = None,
    quantize: bool = False,
    version: int | None = None,
    preprocess: str | keras.Layer | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | Size | None = None,
    resizing: str | None = None,
) -> Path:
    """Write a model to `path/<version>` for another runtime, and return what that runtime opens.

    The export is first written under a hidden name, and reloaded. Only if all its outputs agree
    with the Keras model's does it appear at its path, so a server never sees half of one.

    A SavedModel has these signatures:

    - `serving_default` takes encoded files as `image_bytes`, and `serve_pixels` takes RGB pixels as
      `images`. Both return `probabilities`, `class_id` and `class_name`. A CompositionalNet adds
      `occlusion`, and a calibrated one also `hidden_share` and `familiarity`.
    - `serve_boxes`, which only a CompositionalNet has, takes `image_bytes` and `boxes`. It returns
      what `explain_photo` does.

    A `model.tflite` or `model.onnx` works like `serve_pixels`, for images of the model's size. It
    does not return `class_name`, but its metadata holds the `class_names`, the `resizing`, and the
    `margin` to crop around a box.

    Args:
        model: A CompositionalNet, a taught model, or a plain Keras classifier.
        path: The folder that holds the model's numbered versions. It may also be a file that ends
            in `.tflite` or `.onnx`, which is then replaced.
        format: `"tf_saved_model"`, `"litert"` or `"onnx"`. It defaults to what the suffix of `path`
            names, or else to a SavedModel.
        quantize: Whether a LiteRT file stores its large layers' weights in 8 bits.
        version: The number of this version. It defaults to one more than the highest in the
            folder. An existing version is never replaced.
        preprocess: A `keras.applications` family, a layer or `"raw"`. It is needed unless the
            model was wrapped with `preprocess`.
        class_names: Names that replace those of the model.
        image_size: The size that images are resized to, if the model has no fixed size.
        resizing: `"antialiased"`, `"bilinear"` or `"nearest"`. It defaults to how the model's
            training images were resized. A plain model gets `"bilinear"`, Keras's default.

    Returns:
        The version's folder for a SavedModel, and else the file.

    Examples:
        >>> ck.export(classifier, "served", preprocess="raw").name
        '1'
    """
    if format is not None:
        check_choice("format", format, (SAVED_MODEL, *SUFFIXES))
    format = runtimes.format_for(path, format)
    base, suffix = Path(path), SUFFIXES.get(format)
    if quantize and format != LITERT:
        raise ValueError(f"`quantize` is for the format {LITERT}, not {format}. Leave it out.")
    if suffix:  # Report a missing package before the slow conversion starts.
        runtimes.import_extra(runtimes.RUNTIME_MODULES[format], format)
    runner = ImageRunner(
        model,
        preprocess=preprocess,
        class_names=class_names,
        image_size=image_size,
        resizing=resizing,
    )
    if base.suffix.lower() == suffix:
        if version is not None:
            raise ValueError(f"`version` numbers the exports in a folder, but {base} is one file.")
        with named_write_errors(base):
            base.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(base) as draft:
            write_file(runner, draft, format, quantize)
        return base
    with _staging_folder(base, version) as staging:
        draft = Path(staging, "draft")
        with named_write_errors(base):
            if suffix:
                draft.mkdir()
                write_file(runner, draft / f"model{suffix}", format, quantize)
            else:
                write_saved_model(runner, draft)
        folder = _publish(draft, base, version)
    return folder / f"model{suffix}" if suffix else folder


def _staging_folder(base: Path, version: int | None) -> tempfile.TemporaryDirectory[str]:
    """Make a hidden folder in `base`, which servers ignore. Refuse a version that exists."""
    if version is not None:
        _refuse_existing(base, check_count("version", version, least=0))
    with named_write_errors(base):
        base.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".exporting-", dir=base)


def _publish(draft: Path, base: Path, version: int | None) -> Path:
    """Rename a finished export to its version number, which defaults to the next one."""
    number = max(_versions(base), default=0) + 1 if version is None else version
    _refuse_existing(base, number)
    # If another export takes this number first, the rename fails and replaces nothing.
    with named_write_errors(base):
        return draft.rename(base / str(number))


def _versions(base: Path) -> list[int]:
    return [int(path.name) for path in base.glob("*") if path.name.isdecimal()]


def _refuse_existing(base: Path, version: int) -> None:
    if version in _versions(base):
        raise FileExistsError(
            f"Version {version} exists in {base}. Leave `version` out to write the next one."
        )
