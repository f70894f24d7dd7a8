"""`export`: choosing the format, and putting a checked export in its place."""

import tempfile
import warnings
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
    format: str = SAVED_MODEL,
    quantize: bool = False,
    version: int | None = None,
    preprocess: str | keras.Layer | None = None,
    class_names: Sequence[str] | None = None,
    image_size: int | Size | None = None,
) -> Path:
    """Write a model to `path/<version>` for another runtime, and return what that runtime opens.

    The export appears whole, and only after it was reloaded and compared with the Keras model.

    A SavedModel's `serving_default` takes `image_bytes`, and `serve_pixels` `images`. Both return
    `probabilities`, `class_id` and `class_name`, and for a CompositionalNet `occlusion`. One that
    is calibrated adds `hidden_share` and `familiarity`. For a CompositionalNet, `serve_boxes` takes
    `image_bytes` and `boxes`, and returns what `explain_photo` does.

    A `model.tflite` or `model.onnx` is as `serve_pixels`, for images of the model's size. It has no
    `class_name`, and carries the names as a JSON list.

    Args:
        model: Either wrapper, or a plain Keras classifier.
        path: The model's base folder. Or a file that ends in `.tflite` or `.onnx`, which is
            replaced.
        format: `"tf_saved_model"`, `"litert"` or `"onnx"`.
        quantize: Whether a LiteRT file stores its large layers' weights in 8 bits.
        version: Defaults to one more than the highest there. An existing one is never replaced.
        preprocess: A `keras.applications` family, a layer or `"raw"`. Needed unless the model was
            wrapped with it.
        class_names: Replace those of the model.
        image_size: What images are resized to, where the model has no fixed size.
    """
    check_choice("format", format, (SAVED_MODEL, *SUFFIXES))
    base, suffix = Path(path), SUFFIXES.get(format)
    if quantize and format != LITERT:
        raise ValueError(f"`quantize` is for the format {LITERT}, not {format}. Leave it out.")
    if suffix:
        runtimes.import_extra(runtimes.RUNTIMES[format], format)
    classifier = ImageRunner(
        model, preprocess=preprocess, class_names=class_names, image_size=image_size
    )
    if base.suffix.lower() == suffix:
        if version is not None:
            raise ValueError(f"`version` numbers the exports in a folder, but {base} is one file.")
        with named_write_errors(base):
            base.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(base) as draft:
            write_file(classifier, draft, format, quantize)
        return base
    if base.suffix.lower() in SUFFIXES.values():
        warnings.warn(
            f"{base} becomes a folder of {format}. Did you mean another format?", stacklevel=2
        )
    if version is not None:
        _refuse_existing(base, check_count("version", version, least=0))
    try:
        base.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".exporting-", dir=base)
    except OSError as error:
        raise OSError(
            f"Cannot write to {base} ({error.strerror}). Choose another folder."
        ) from error
    with staging:
        draft = Path(staging.name, "draft")
        with named_write_errors(base):
            if suffix:
                draft.mkdir()
                write_file(classifier, draft / f"model{suffix}", format, quantize)
            else:
                write_saved_model(classifier, draft)
        number = max(_versions(base), default=0) + 1 if version is None else version
        _refuse_existing(base, number)
        folder = draft.rename(base / str(number))  # Fails, rather than replaces, in a race.
    return folder / f"model{suffix}" if suffix else folder


def _versions(base: Path) -> list[int]:
    return [int(path.name) for path in base.glob("*") if path.name.isdecimal()]


def _refuse_existing(base: Path, version: int) -> None:
    if version in _versions(base):
        raise FileExistsError(
            f"Version {version} exists in {base}. Leave `version` out to write the next one."
        )
