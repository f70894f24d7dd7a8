"""Building `Photos` from parsed labels: finding the images, and checking boxes and masks.

What is skipped or assumed is counted in the parsed labels.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from comp_keras.core.aliases import Size
from comp_keras.core.class_names import canonical_name, folded_name
from comp_keras.data.formats.annotations import (
    MAX_NORMALIZED,
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    is_fractional_box,
)
from comp_keras.data.formats.finding import ImageFinder
from comp_keras.data.formats.run_lengths import polygons_of, to_run_lengths
from comp_keras.data.images import Header, read_header, turn_upright
from comp_keras.data.masks import RunLengths, box_window, decode_window, encode_window, mask_box
from comp_keras.data.photos import MAX_BOXES, Photo, Photos, Tally

# Causes of skipping that other modules look for.
IGNORED = "crowds and DontCare regions"
OTHER_SIZE = "photos of another size than their boxes were drawn on"

# The optional fields of an object, and the value of each where only other objects state it.
_FIELD_DEFAULTS = {
    "truncated": False,
    "difficult": False,
    "occluded": 0,
    "scores": math.nan,
    "visibility": math.nan,
}


Box = tuple[float, float, float, float]


def assemble(parsed: ParsedLabels, finder: ImageFinder, source: Path) -> Photos:
    """Build upright photos, from the images that are found and have a valid header."""
    _detect_normalized(parsed)
    located = _locate(parsed, finder)
    # If one image's stated size is its size before the EXIF rotation, the labelling tool must have
    # ignored the rotation of all images.
    rotation_ignored = any(_states_stored_size(image, header) for _, image, header in located)
    usable = []
    for path, image, header in located:
        _check_box_count(image)
        if frame := _labelled_frame(image, header, rotation_ignored, parsed):
            annotations = _checked_annotations(image, frame, parsed.skipped)
            checked = dataclasses.replace(image, annotations=annotations)
            usable.append((path, header.size, checked))
    found = {a.name for *_, image in usable for a in image.annotations if not a.ignored}
    listed = (name.strip() for name in parsed.class_names or sorted(found))
    names = list(dict.fromkeys(map(canonical_name, listed)))
    _report_similar_names(names, parsed.assumed)
    label_of = {name: label for label, name in enumerate(names)}
    photos = []
    for path, size, image in usable:
        objects = [annotation for annotation in image.annotations if not annotation.ignored]
        ignored = [annotation for annotation in image.annotations if annotation.ignored]
        labels = [label_of[annotation.name] for annotation in objects]
        photos.append(_photo(path, size, image.image_id, objects, labels, ignored))
    collected = Photos(photos, names, source=str(source), category_ids=parsed.category_ids)
    collected.skipped, collected.assumed = parsed.skipped, parsed.assumed
    collected.label_files = parsed.files
    return collected


def _detect_normalized(parsed: ParsedLabels) -> None:
    """If no coordinate is far above 1, treat them all as normalized to the image size."""
    annotations = [
        annotation
        for image in parsed.images
        for annotation in image.annotations
        if not annotation.normalized
    ]
    if annotations and all(map(_looks_normalized, annotations)):
        cause = "annotations with values from 0 to 1 were scaled to their image"
        parsed.assumed.add(cause, annotations[0].where, len(annotations))
        for annotation in annotations:
            annotation.normalized = True


def _looks_normalized(annotation: Annotation) -> bool:
    if annotation.box is not None:
        return not any(value > MAX_NORMALIZED for value in annotation.box)
    try:
        polygons = polygons_of(annotation.segmentation)
    except ValueError:
        return False
    return all(points.max() <= MAX_NORMALIZED for points in polygons)


def _locate(
    parsed: ParsedLabels, finder: ImageFinder
) -> list[tuple[Path, ImageAnnotations, Header]]:
    """Return the file, the labels and the header of each image that can be found and opened."""
    images: dict[Path, ImageAnnotations] = {}
    matches = finder.find_all([image.names for image in parsed.images])
    for image, found in zip(parsed.images, matches, strict=True):
        if found.path is None:
            parsed.skipped.add(found.cause, image.where)
            continue
        if found.doubt:
            parsed.assumed.add(found.doubt, found.path)
        if images.setdefault(found.path, image) is not image:
            images[found.path].annotations += image.annotations
    # An image whose label file is unreadable must not pass for one without objects.
    labelled = {file.stem for file in parsed.files}
    for path in finder.files if parsed.keeps_unlabelled else ():
        if (
            path not in images
            and labelled.isdisjoint((path.stem, path.name))
            and not finder.is_mask(path)
        ):
            images[path] = ImageAnnotations([path.name], str(path))
    located = []
    for path, image in images.items():
        try:
            located.append((path, image, read_header(path)))
        except (ValueError, OSError) as error:
            parsed.skipped.add_named("unreadable images", error)
    return located


def _check_box_count(image: ImageAnnotations) -> None:
    if len(image.annotations) > MAX_BOXES:
        raise LimitError(f"{image.where} has over {MAX_BOXES:,} boxes, which is the limit.")


def _states_stored_size(image: ImageAnnotations, header: Header) -> bool:
    """Tell whether the stated size shows that the labels were drawn before the EXIF rotation."""
    return image.size == header.stored_size != header.size


def _labelled_frame(
    image: ImageAnnotations, header: Header, rotation_ignored: bool, parsed: ParsedLabels
) -> Header | None:
    """Return the size that the labels were drawn on, and the rotation that makes them upright.

    Return None if the labels were drawn on an image of another size.
    """
    if _states_stored_size(image, header):
        return header
    says_upright = image.size == header.size != header.stored_size
    if header.orientation != 1 and image.annotations and not says_upright:
        how = "stored" if rotation_ignored else "upright"
        cause = f"photos with an EXIF rotation are taken to be labelled as {how}"
        parsed.assumed.add(cause, image.where)
        if rotation_ignored:
            return header
    if image.size not in (None, header.size) and not all(a.normalized for a in image.annotations):
        corners = [a.box[2:] for a in image.annotations if a.box is not None]
        # Tools for boxes often state a wrong size, so boxes that fit the image are kept. A mask is
        # only valid at the stated size.
        outside = any(x > header.size[1] + 1 or y > header.size[0] + 1 for x, y in corners)
        if outside or any(annotation.segmentation for annotation in image.annotations):
            parsed.skipped.add(OTHER_SIZE, image.where)
            return None
        parsed.assumed.add("photos differ from their stated size; boxes were kept", image.where)
    return Header(header.size, 1)


def _checked_annotations(
    image: ImageAnnotations, frame: Header, skipped: Tally
) -> list[Annotation]:
    """Return the usable annotations: upright, in pixels, and with their masks as run lengths."""
    annotations, seen = [], set()
    for annotation in image.annotations:
        try:
            checked = _checked(annotation, frame, skipped)
        except ValueError as error:
            skipped.add(str(error), annotation.where)
            continue
        key = (checked.name, checked.box, checked.segmentation and checked.segmentation["counts"])
        if key in seen:
            skipped.add("repeated boxes", annotation.where)
            continue
        seen.add(key)
        annotations.append(checked)
        if annotation.ignored:
            skipped.add(IGNORED, annotation.where)
    return annotations


def _checked(annotation: Annotation, frame: Header, skipped: Tally) -> Annotation:
    """Check and convert one annotation. A ValueError gives the cause for skipping it."""
    if not annotation.name.strip():
        raise ValueError("boxes without a class")
    size, mask, box = frame.stored_size, None, annotation.box
    if box is not None and not annotation.normalized and is_fractional_box(box):
        raise ValueError("boxes with values from 0 to 1, among boxes in pixels")
    if box is not None and annotation.normalized:
        box = [value * side for value, side in zip(box, size[::-1] * 2, strict=True)]
    if annotation.segmentation is not None:
        try:
            mask = to_run_lengths(annotation.segmentation, size, normalized=annotation.normalized)
        except ValueError as error:
            if box is None:
                raise
            skipped.add(f"{error} (their boxes are kept)", annotation.where)
    if box is None:
        if mask is None:
            raise ValueError("annotations without a box")
        box = tuple(mask_box(mask))
    return dataclasses.replace(
        annotation,
        name=canonical_name(annotation.name.strip()),
        box=_upright_box(_clipped(box, size), frame),
        segmentation=mask and _upright_mask(mask, frame),
    )


def _clipped(box: Sequence[float], size: Size) -> Box:
    if not all(map(math.isfinite, box)):
        raise ValueError("boxes with a value that is not a clear number")
    if box[2] <= box[0] or box[3] <= box[1]:
        raise ValueError("boxes that are empty or inverted")
    left, top = max(box[0], 0), max(box[1], 0)
    right, bottom = min(box[2], size[1]), min(box[3], size[0])
    if right <= left or bottom <= top:
        raise ValueError("boxes outside their image")
    if min(right - left, bottom - top) < 0.5:
        raise ValueError("boxes of under half a pixel")
    return left, top, right, bottom


def _upright_box(box: Box, frame: Header) -> Box:
    """Move a box in the way that the EXIF orientation moves pixels: swap the axes, then mirror."""
    left, top, right, bottom = box
    if frame.orientation > 4:
        left, top, right, bottom = top, left, bottom, right
    height, width = frame.size
    if frame.orientation in (2, 3, 6, 7):
        left, right = width - right, width - left
    if frame.orientation in (3, 4, 7, 8):
        top, bottom = height - bottom, height - top
    return left, top, right, bottom


def _upright_mask(mask: RunLengths, frame: Header) -> RunLengths:
    if frame.orientation == 1:
        return mask
    box = mask_box(mask)
    upright = turn_upright(decode_window(mask, box_window(box)), frame.orientation)
    return encode_window(upright, box_window(np.array(_upright_box(tuple(box), frame))), frame.size)


def _report_similar_names(names: list[str], assumed: Tally) -> None:
    """Report classes whose names differ only in letter case or a final dot, as typos do."""
    first_of: dict[str, str] = {}
    for name in names:
        if (first := first_of.setdefault(folded_name(name).rstrip("."), name)) != name:
            assumed.add("classes that are spelled almost alike stay apart", f"{first!r}, {name!r}")


def _photo(
    path: Path,
    size: Size,
    image_id: int | str | None,
    objects: Sequence[Annotation],
    labels: Sequence[int],
    ignored: Sequence[Annotation],
) -> Photo:
    fields = {}
    for key, default in _FIELD_DEFAULTS.items():
        values = [getattr(annotation, key) for annotation in objects]
        if any(value is not None for value in values) or not objects:
            # `truncated` keeps its type, which is a flag in VOC and a fraction in KITTI.
            dtype = None if key == "truncated" and objects else type(default)
            fields[key] = np.array([default if value is None else value for value in values], dtype)
    if any(annotation.segmentation for annotation in objects):
        fields["run_lengths"] = np.array([entry.segmentation for entry in objects], object)
    return Photo(
        path,
        size,
        np.array([annotation.box for annotation in objects], "float32").reshape(-1, 4),
        np.array(labels, "int32"),
        **fields,
        ignored=np.array([annotation.box for annotation in ignored], "float32").reshape(-1, 4),
        image_id=image_id,
        crowds=tuple(entry.segmentation for entry in ignored if entry.segmentation),
    )
