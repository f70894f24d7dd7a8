"""Building `Photos` from parsed labels: finding the images, and checking boxes and masks.

What is skipped or assumed is counted in the parsed labels.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from comp_keras.core.aliases import Size
from comp_keras.core.class_names import canonical_name, folded_name, one_spelling
from comp_keras.data.formats.annotations import (
    MAX_NORMALIZED,
    Annotation,
    ImageAnnotations,
    LimitError,
    ParsedLabels,
    is_fractional_box,
)
from comp_keras.data.formats.finding import Found, ImageFinder
from comp_keras.data.formats.run_lengths import polygons_of, to_run_lengths
from comp_keras.data.images import Header, check_one_white, read_header
from comp_keras.data.masks import mask_box
from comp_keras.data.photos import MAX_BOXES, Photo, Photos, Tally
from comp_keras.data.reframing import Box, Reframing

# Causes of skipping that other modules look for.
IGNORED = "crowds and DontCare regions"
OTHER_SIZE = "photos of another size than their boxes were drawn on"

_OVERHANG = 1.1  # Boxes may reach a little past their image's edge. Set by hand.

# The optional fields of an object, and the value of each where only other objects state it.
_FIELD_DEFAULTS = {
    "truncated": False,
    "difficult": False,
    "occluded": 0,
    "scores": math.nan,
    "visibility": math.nan,
}


Located = tuple[Path, ImageAnnotations, Header]


def assemble(
    parsed: ParsedLabels, finder: ImageFinder, source: Path, kept_apart: Sequence[str] = ()
) -> Photos:
    """Build upright photos, from the images that are found and have a valid header.

    Class names that differ only in letter case are joined, unless they are in `kept_apart`.
    """
    _detect_normalized(parsed)
    located = _locate(parsed, finder)
    check_one_white(path for path, *_ in located)
    # If one image's stated size is its size before the EXIF rotation, the labelling tool must have
    # ignored the rotation of all images.
    rotation_ignored = any(_states_stored_size(image, header) for _, image, header in located)
    # Tools often state a wrong size. Boxes that exceed it, but fit the image, show that.
    disproved = {(x.size, header.size) for _, x, header in located if _fits_only(x, header.size)}
    framed = []
    for path, image, header in located:
        _check_box_count(image)
        if (image.size, header.size) in disproved and not _states_stored_size(image, header):
            parsed.assumed.add("photos have a stated size that their boxes exceed", image.where)
            image.size = None
        if frame := _labelled_frame(image, header, rotation_ignored, parsed):
            framed.append((path, image, Reframing(frame, header.size)))
    if parsed.may_be_centres:
        _refuse_centres([(image, move.source.stored_size) for _, image, move in framed], source)
    for _, image, move in framed:
        image.annotations = _checked_annotations(image, move, parsed.skipped)
    found = [a.name for _, image, _ in framed for a in image.annotations if not a.ignored]
    listed = [canonical_name(name.strip()) for name in parsed.class_names or sorted(set(found))]
    spelled = one_spelling([*listed, *found], kept_apart)
    names = list(dict.fromkeys(spelled[name] for name in listed))
    _report_similar_names(spelled, parsed.assumed)
    label_of = {name: label for label, name in enumerate(names)}
    photos = []
    for path, image, move in framed:
        objects = [annotation for annotation in image.annotations if not annotation.ignored]
        ignored = [annotation for annotation in image.annotations if annotation.ignored]
        labels = [label_of[spelled[annotation.name]] for annotation in objects]
        photos.append(_photo(path, move, image.image_id, objects, labels, ignored))
    ids = {
        name: key for name, key in parsed.category_ids.items() if spelled.get(name, name) == name
    }
    collected = Photos(photos, names, source=str(source), category_ids=ids)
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


def _locate(parsed: ParsedLabels, finder: ImageFinder) -> list[Located]:
    """Return the file, the labels and the header of each image that can be found and opened."""
    images: dict[Path, ImageAnnotations] = {}
    matches = finder.find_all([image.names for image in parsed.images])
    for image, found in zip(parsed.images, matches, strict=True):
        if found.path is None and image.embedded_in and finder.covers(image.embedded_in):
            found = Found(image.embedded_in)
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

    Return None if the labels were drawn on an image of other proportions.
    """
    if _states_stored_size(image, header):
        return header
    stated = image.size or header.size
    is_upright, is_stored = (_has_proportions(stated, x) for x in (header.size, header.stored_size))
    if image.size is None or (is_upright and is_stored):
        is_upright = not rotation_ignored
        stated = image.size or (header.size if is_upright else header.stored_size)
        if header.orientation != 1 and image.annotations:
            how = "upright" if is_upright else "stored"
            cause = f"photos with an EXIF rotation are taken to be labelled as {how}"
            parsed.assumed.add(cause, image.where)
    elif not (is_upright or is_stored):
        if all(annotation.normalized for annotation in image.annotations):
            return Header(header.size, 1)
        parsed.skipped.add(OTHER_SIZE, image.where)
        return None
    frame = Header(stated, 1 if is_upright else header.orientation)
    if frame.size != header.size and image.annotations:
        parsed.assumed.add("photos had their labels scaled from the stated size", image.where)
    return frame


def _has_proportions(size: Size, other: Size) -> bool:
    """Tell whether one size is the other scaled, give or take the rounding of the smaller."""
    (height, width), (large_height, large_width) = sorted((size, other), key=math.prod)
    return abs(height * large_width - width * large_height) <= max(large_height, large_width)


def _fits_only(image: ImageAnnotations, size: Size) -> bool:
    """Tell whether an image's boxes fit a size, but reach far past the stated one."""
    corners = [a.box[2:] for a in image.annotations if a.box is not None and not a.normalized]
    if image.size in (None, size) or any(a.segmentation for a in image.annotations):
        return False
    assert image.size is not None
    height, width = (_OVERHANG * side + 1 for side in image.size)
    fits = not any(x > size[1] + 1 or y > size[0] + 1 for x, y in corners)
    return fits and any(x > width or y > height for x, y in corners)


def _refuse_centres(images: Sequence[tuple[ImageAnnotations, Size]], source: Path) -> None:
    """Raise an error if boxes whose x and y were read as corners fit far better as centres."""
    rows = [
        np.divide(a.box, 1 if a.normalized else size[::-1] * 2)
        for image, size in images
        for a in image.annotations
        if a.box is not None
    ]
    starts, ends = np.split(np.reshape(rows, (-1, 4)), 2, axis=1)
    sides = ends - starts
    as_corners, as_centres = (
        np.sum(np.any((x < -sides / 10) | (x + sides > 1 + sides / 10), axis=1))
        for x in (starts, starts - sides / 2)
    )
    if as_corners > max(3 * as_centres, len(rows) / 100):
        raise ValueError(
            f"If x and y in {source} are top left corners, {as_corners} boxes leave their image, "
            "but they fit as centres. Name those columns cx and cy, or left and top."
        )


def _checked_annotations(
    image: ImageAnnotations, move: Reframing, skipped: Tally
) -> list[Annotation]:
    """Return the usable annotations: upright, in pixels, and with their masks as run lengths."""
    annotations, seen = [], set()
    for annotation in image.annotations:
        try:
            checked = _checked(annotation, move, skipped)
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


def _checked(annotation: Annotation, move: Reframing, skipped: Tally) -> Annotation:
    """Check and convert one annotation. A ValueError gives the cause for skipping it."""
    if not annotation.name.strip():
        raise ValueError("boxes without a class")
    size, mask, box = move.source.stored_size, None, annotation.box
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
        box=move.box(_clipped(box, size)),
        segmentation=mask and move.mask(mask),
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


def _report_similar_names(spelled: dict[str, str], assumed: Tally) -> None:
    """Report the classes that were joined, and those that differ only by a final dot or a case."""
    first_of: dict[str, str] = {}
    for name, chosen in spelled.items():
        if name != chosen:
            assumed.add("classes that differ in letter case were joined", f"{chosen!r}, {name!r}")
        elif (first := first_of.setdefault(folded_name(name).rstrip("."), name)) != name:
            assumed.add("classes that are spelled almost alike stay apart", f"{first!r}, {name!r}")


def _photo(
    path: Path,
    move: Reframing,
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
        move.size,
        np.array([annotation.box for annotation in objects], "float32").reshape(-1, 4),
        np.array(labels, "int32"),
        **fields,
        ignored=np.array([annotation.box for annotation in ignored], "float32").reshape(-1, 4),
        image_id=image_id,
        crowds=tuple(entry.segmentation for entry in ignored if entry.segmentation),
        reframing=None if move.source == Header(move.size, 1) else move,
    )
