"""Reading CVAT's own XML: "CVAT for images", and "CVAT for video", which has a track per object."""

import functools
from collections import Counter
from xml.etree.ElementTree import Element

import numpy as np

from comp_keras.core.aliases import Array
from comp_keras.data.formats.annotations import (
    MAX_EXPORT_BYTES,
    Annotation,
    ImageAnnotations,
    ParsedLabels,
    Request,
    as_number,
    read_xml,
)
from comp_keras.data.formats.fields import as_flag, as_size, set_attributes
from comp_keras.data.formats.finding import ANY_SUFFIX
from comp_keras.data.formats.frames import CVAT_FRAME, frame_files, sequence_images
from comp_keras.data.formats.layouts import child, existing, image_folders
from comp_keras.data.formats.shapes import (
    Patch,
    ellipse,
    join_groups,
    patch_annotation,
    polygon_annotation,
    turned_box,
)
from comp_keras.data.formats.splits import split_kind

# The types of label that never make an object with an area.
_WITHOUT_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def read_cvat(request: Request) -> ParsedLabels:
    path = request.path
    root = read_xml(path, MAX_EXPORT_BYTES)
    if root.tag != "annotations":
        raise ValueError(f"{path} has no <annotations>. Export it as CVAT for images or for video.")
    parsed = ParsedLabels(image_folders(path), [path])
    for position, image in enumerate(root.findall("image"), start=1):
        parsed.images.append(_image(image, f"{path} image {position}", parsed))
    if tracks := root.findall("track"):
        parsed.images += _frames(root, tracks, request, parsed)
    listed = [
        label.findtext("name", "")
        for label in root.iterfind("meta//labels/label")
        if label.findtext("type") not in _WITHOUT_AREA
    ]
    used = {a.name for image in parsed.images for a in image.annotations if not a.ignored}
    parsed.class_names = [name.strip() for name in (*listed, *sorted(used)) if name.strip()]
    return parsed


def _image(image: Element, where: str, parsed: ParsedLabels) -> ImageAnnotations:
    # CVAT can group any shapes. Several boxes in a group are several objects.
    box_groups = Counter(box.get("group_id") for box in image.findall("box"))
    shapes = []
    for position, shape in enumerate(image, start=1):
        if annotation := _annotation(
            shape, shape.get("label", ""), f"{where} shape {position}", parsed
        ):
            group = shape.get("group_id", "0")
            shapes.append((None if group == "0" or box_groups[group] > 1 else group, annotation))
    name, subset = image.get("name", ""), image.get("subset", "")
    # The images of a project are exported into a folder for each subset.
    in_folder = split_kind(subset) or (subset and existing(root / subset for root in parsed.roots))
    names = [f"{subset}/{name}" if in_folder else name]
    size = as_size(image.get("height"), image.get("width"))
    return ImageAnnotations(names, f"{name} in {where}", join_groups(shapes), size, split=subset)


def _frames(
    root: Element, tracks: list[Element], request: Request, parsed: ParsedLabels
) -> list[ImageAnnotations]:
    """Sort the shapes of all tracks by frame. CVAT writes out the frames between keyframes too."""
    path = request.path
    if len({track.get("task_id") for track in tracks}) > 1 or len(root.findall("meta//task")) > 1:
        raise ValueError(
            f"{path} has the tracks of several tasks, whose frames cannot be told apart. Export "
            "each task by itself, or the project as CVAT for images."
        )
    frames: dict[int, list[Annotation]] = {}
    for track in tracks:
        for shape in track:
            where = f"{path} track {track.get('id')} frame {shape.get('frame')}"
            if not (frame := as_number(shape.get("frame"))).is_integer() or frame < 0:
                parsed.skipped.add("shapes without a frame number", where)
                continue
            annotations = frames.setdefault(int(frame), [])
            if as_flag(shape.get("outside")):  # The object has left the picture.
                continue
            if annotation := _annotation(shape, track.get("label", ""), where, parsed):
                annotations.append(annotation)
    size = as_size(*(root.findtext(f"meta//original_size/{side}") for side in ("height", "width")))
    images = sequence_images(existing([child(path.parent, "images")]), request.images, parsed.roots)
    files = frame_files(images, frames, parsed.assumed, first=0, by_cvat=True)
    return [
        ImageAnnotations(
            [
                str(files[frame].absolute())
                if frame in files
                else CVAT_FRAME.format(frame) + ANY_SUFFIX
            ],
            f"{path} frame {frame}",
            frames[frame],
            size,
            split=tracks[0].get("subset"),
        )
        for frame in sorted(frames)
    ]


def _annotation(shape: Element, name: str, where: str, parsed: ParsedLabels) -> Annotation | None:
    def numbers(*keys: str) -> list[float]:
        return [as_number(shape.get(key)) for key in keys]

    degrees = as_number(shape.get("rotation", 0))
    if shape.tag == "box":
        box = turned_box(numbers("xtl", "ytl", "xbr", "ybr"), degrees)
        annotation = Annotation(name, box, where)
    elif shape.tag == "polygon":
        pairs = (pair.partition(",") for pair in shape.get("points", "").strip("; ").split(";"))
        points = [(as_number(x), as_number(y)) for x, _, y in pairs]
        annotation = polygon_annotation(name, points, where)
    elif shape.tag == "ellipse":
        outline = ellipse(numbers("cx", "cy"), numbers("rx", "ry"), degrees)
        annotation = polygon_annotation(name, outline, where)
    elif shape.tag == "mask":
        left, top, width, height = numbers("left", "top", "width", "height")
        decode = functools.partial(_decode_mask, shape.get("rle", ""), height, width)
        patch = Patch((left, top, left + width, top + height), decode)
        annotation = patch_annotation(name, patch, where)
    else:
        if shape.tag != "tag":  # A tag describes the whole image.
            parsed.skipped.add("shapes without an area, such as points and lines", where)
        return None
    attributes = {entry.get("name", ""): entry.text or "" for entry in shape.findall("attribute")}
    set_attributes(annotation, shape.attrib, attributes)
    return annotation


def _decode_mask(text: str, height: float, width: float) -> Array:
    """Decode run lengths that go along the rows of the mask's box, starting with background."""
    runs = [int(run) for run in text.split(",")]
    if min(runs) < 0 or sum(runs) != height * width:
        raise ValueError("the runs do not fill the box")
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(int(height), int(width))
