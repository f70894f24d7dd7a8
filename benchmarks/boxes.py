"""What a model learns from boxes alone: order, hidden shares and masks, against baselines."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from pycocotools import mask as mask_tools
from sklearn.metrics import roc_auc_score

import comp_keras as ck
from benchmarks import box_baselines
from benchmarks.feature_cache import FeatureCache
from benchmarks.runs import BACKBONES, OURS, Bench, Tables, percent, with_interval
from comp_keras.compnet.amodal.grid import enlarge_mask
from comp_keras.compnet.amodal.overlaps import LIKELY
from comp_keras.core.aliases import Array
from comp_keras.data.resizing import crops

_VOC_NAMES = {
    **{"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"},
    **{"dining table": "diningtable", "potted plant": "pottedplant"},
}
_MASK_IOU, _FROM_CROP = "IoU", "Same class from the crop alone"
_RIGHT = "Right class"


def box_model(bench: Bench, backbone: str, name: str, recipe: str = "auto") -> Any:
    """Return the model of a data set's training photos. It takes its features from the cache."""
    base = ck.pretrained(BACKBONES[backbone], image_size=224)
    features = bench.feature_file("boxes", backbone)
    cache = FeatureCache(ck.compositional_net(base, 2).backbone, features)
    if not (saved := bench.models(name, backbone) / f"{recipe}.keras").exists():
        photos = ck.data.read_boxes(bench.data / name / "train")
        options: Any = {"preprocess": "raw", "class_names": photos.class_names, "seed": 0}
        model = ck.compositional_net(base, recipe=recipe, **options)
        with cache.serving_adapt():
            model.adapt(photos)
        model.save(saved)
    return cache.serving(keras.saving.load_model(saved))


def desk(bench: Bench, backbone: str) -> Tables:
    """Score order, hidden shares and masks against the truth keys of the desk."""
    model, pairs, shares, ious, classes = box_model(bench, backbone, "desk"), [], [], [], []
    for photo, entries, scene in _explained(model, bench.data / "desk/test/boxes.json"):
        pairs += _pairs(scene, photo.boxes, _stated_order(entries))
        classes += _agreements(model, photo, scene["class_id"], photo.labels).tolist()
        visible = ck.paste_masks(scene["visible"], photo.boxes, photo.size)
        for row, entry in enumerate(entries):
            if entry["visible_mask"]:
                ious.append(_iou(visible[row], mask_tools.decode(entry["visible_mask"]) > 0))
            if entry["in_frame"]:
                shares.append((scene["hidden_share"][row], entry["hidden_share"]))
    row = {"Objects": len(ious), _MASK_IOU: float(np.mean(ious)), **_class_columns(classes)}
    return {
        "order": {"Desk": _order_row(pairs)},
        "hidden share": {"Desk": _share_row(shares)},
        "masks": {"Desk": row},
    }


def cards(bench: Bench, backbone: str) -> Tables:
    model, pairs = box_model(bench, backbone, "cards"), []
    for photo, entries, scene in _explained(model, bench.data / "cards/test/boxes.json"):
        pairs += _pairs(scene, photo.boxes, _stated_order(entries))
    return {"order": {"Cards, from above": _order_row(pairs)}}


def _explained(model: Any, labels: Path) -> Iterator[tuple[ck.data.Photo, list[Any], Any]]:
    """Yield each photo of a COCO file, with its annotations and the model's explanation."""
    truths = defaultdict(list)
    for entry in json.loads(labels.read_text())["annotations"]:
        truths[entry["image_id"]].append(entry)
    for photo in ck.data.read_boxes(labels).with_classes(model.class_names):
        yield photo, truths[photo.image_id], ck.explain_photo(model, photo.read(), photo.boxes)


def _stated_order(entries: list[Any]) -> Array:
    return np.array([[b["id"] in a["in_front_of"] for b in entries] for a in entries])


def pedestrians(bench: Bench, backbone: str) -> Tables:
    model, shares = box_model(bench, backbone, "pedestrians", "quick"), []
    for photo in ck.data.read_boxes(bench.data / "pedestrians/test"):
        found = ck.explain_photo(model, photo.read(), photo.boxes)["hidden_share"]
        shares += zip(found, 1 - photo.visibility, strict=True)
    return {"hidden share": {"Pedestrians, quick recipe": _share_row(shares)}}


def _share_row(shares: list[tuple[float, float]]) -> dict[str, Any]:
    found, true = np.array(shares, float).T
    errors = np.abs(found - true)
    return {
        "Objects": len(true),
        "Error of the share": errors.mean(),
        "Error of shares from 40%": errors[true >= 0.4].mean(),
        "Mean share of whole objects": found[true < 0.05].mean(),
    }


def masks(bench: Bench, backbone: str) -> Tables:
    model, read = box_model(bench, backbone, "voc_photos"), ck.data.read_boxes
    coco = [read(file) for file in sorted(bench.data.glob("coco_tiny/annotations/*.json"))]
    rows = {
        "VOC": _mask_row(model, [read(bench.data / "voc_instances/test.json")], least_side=0),
        "COCO": _mask_row(model, coco, least_side=32),
    }
    return {"masks": rows}


def _mask_row(model: Any, sets: list[ck.data.Photos], least_side: int) -> dict[str, Any]:
    """Score the visible masks of the model's classes. All boxes are given, but no label."""
    ious, classes = defaultdict(list), []
    numbers = {name: number for number, name in enumerate(model.class_names)}
    for photos in sets:
        names = [_VOC_NAMES.get(name, name) for name in photos.class_names]
        for photo in (photo for photo in photos if len(photo.boxes)):
            large = (photo.boxes[:, 2:] - photo.boxes[:, :2]).min(axis=1) >= least_side
            known = [names[label] in model.class_names for label in photo.labels]
            if not (large & known).any():
                continue
            image, truths = photo.read(), photo.masks
            scene = ck.explain_photo(model, image, photo.boxes)
            labels = [numbers.get(names[label], -1) for label in photo.labels]
            classes += _agreements(model, photo, scene["class_id"], labels)[large & known].tolist()
            for row in np.flatnonzero(large & known):
                window, ours = enlarge_mask(scene["visible"][row], box := photo.boxes[row])
                found = {_MASK_IOU: ours, "IoU of an ellipse": box_baselines.ellipse(ours.shape)}
                if box_baselines.HAS_GRABCUT:
                    found["IoU of GrabCut"] = box_baselines.grabcut(image, box, ours.shape)
                for name, values in found.items():
                    ious[name].append(_iou(values > 0.5, truths[row][window]))
    means = {name: float(np.mean(values)) for name, values in ious.items()}
    return {"Objects": len(classes), **means, **_class_columns(classes)}


def kitti(bench: Bench, backbone: str) -> Tables:
    model, photos = (
        box_model(bench, backbone, "voc_photos"),
        ck.data.read_boxes(bench.data / "kitti"),
    )
    return {"order": {"KITTI": _kitti_order(model, photos)}, "kitti": _kitti_shares(model, photos)}


def _kitti_shares(model: Any, photos: ck.data.Photos) -> dict[str, Any]:
    """Tell the cars from 25 px that are marked as occluded from the fully visible ones."""
    shares: dict[str, list[float]] = defaultdict(list)
    levels: list[int] = []
    for photo in (photo for photo in photos if len(photo.boxes)):
        image, boxes = photo.read(), photo.boxes
        cars = (photo.labels == photos.class_names.index("Car")) & (photo.occluded < 3)
        cars &= boxes[:, 3] - boxes[:, 1] >= 25
        levels += photo.occluded[cars].tolist()
        shares["All boxes"] += ck.explain_photo(model, image, boxes)["hidden_share"][cars].tolist()
        for box in boxes[cars]:
            shares["Each box alone"] += [*ck.explain_photo(model, image, [box])["hidden_share"]]
        shares["Baseline"] += box_baselines.covered_by_lower_boxes(boxes)[cars].tolist()
    titles = (
        "Median share, visible",
        "Median share, partly hidden",
        "Median share, largely hidden",
    )
    return {
        name: {"AUC": float(roc_auc_score(np.greater(levels, 0), values))}
        | {
            title: float(np.median(np.array(values)[np.equal(levels, level)]))
            for level, title in enumerate(titles)
        }
        for name, values in shares.items()
    }


def _kitti_order(model: Any, photos: ck.data.Photos) -> dict[str, Any]:
    """Order by depth the pairs whose boxes share a tenth of the smaller one."""
    pairs, files = [], {path.stem: path for path in photos.label_files}
    for photo in (photo for photo in photos if len(photo.boxes) > 1):
        lines = [line.split() for line in files[photo.path.stem].read_text().splitlines()]
        stated = np.array(
            [[*line[4:8], line[13]] for line in lines if line[0] != "DontCare"], float
        )
        boxes = photo.boxes
        depths = stated[np.abs(stated[:, :4] - boxes[:, None]).sum(axis=-1).argmin(axis=1), 4]
        sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(
            boxes[:, None, :2], boxes[:, :2]
        )
        shared = np.prod(sides.clip(0), axis=-1)
        smaller = np.minimum.outer(np.diagonal(shared), np.diagonal(shared))
        if (hides := (shared >= smaller / 10) & (depths[:, None] < depths)).any():
            pairs += _pairs(ck.explain_photo(model, photo.read(), boxes), boxes, hides)
    return _order_row(pairs)


def _pairs(scene: Any, boxes: Array, hides: Array) -> list[tuple[float, bool, bool]]:
    """For each true pair: its `in_front`, and whether the front box is the lower and the larger."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    return [
        (scene["in_front"][i, j], boxes[i, 3] > boxes[j, 3], areas[i] > areas[j])
        for i, j in np.argwhere(hides)
    ]


def _order_row(pairs: list[tuple[float, bool, bool]]) -> dict[str, Any]:
    """An answer of 0.5 counts as wrong."""
    in_front, lower, larger = np.array(pairs, float).T
    printed = np.abs(in_front - 0.5) > LIKELY - 0.5
    return {
        "Pairs": len(pairs),
        OURS: with_interval(in_front > 0.5),
        "The lower box": percent(lower),
        "The larger box": percent(larger),
        '"Behind" is printed': percent(printed),
        "It is then right": percent(in_front[printed] > 0.5),
    }


def _agreements(model: Any, photo: ck.data.Photo, class_id: Array, labels: Any) -> Array:
    """Return (N, 2): whether each class is the true one, and whether it is that of `predict`.

    The LiteRT and ONNX files give the classes of `predict`.
    """
    probabilities = model.predict_on_batch(crops(photo.read(), photo.boxes, model.image_size))
    return np.column_stack([labels, probabilities.argmax(axis=1)]) == class_id[:, None]


def _class_columns(agreements: list[list[bool]]) -> dict[str, float]:
    return dict(zip((_RIGHT, _FROM_CROP), map(percent, np.transpose(agreements)), strict=True))


def _iou(first: Array, second: Array) -> float:
    return (first & second).sum() / max((first | second).sum(), 1)
