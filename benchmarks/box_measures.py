"""The measures of `benchmarks.boxes`. Each returns the rows of a table."""

import functools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from pycocotools import mask as mask_tools
from sklearn.metrics import roc_auc_score

import comp_keras as ck
from benchmarks import box_baselines
from benchmarks.occlusion_report import interval
from benchmarks.pasted_pairs import pasted_pairs
from benchmarks.timing import median_milliseconds
from comp_keras.compnet.amodal.grid import enlarge_mask
from comp_keras.compnet.amodal.overlaps import LIKELY
from comp_keras.core.aliases import Array
from comp_keras.data.resizing import crops
from comp_keras.evaluation.outcomes import CLEAN, DIFFICULT, TRUNCATED, mark_of

Rows = dict[str, Any]
OURS = "comp_keras"
_VOC_NAMES = {
    **{"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"},
    **{"dining table": "diningtable", "potted plant": "pottedplant"},
}
_FROM_CROP = "Same class from the crop alone, as in LiteRT and ONNX"
_PIXEL_STEP = 7  # Every seventh pixel goes into the AUC.


def masks(model: Any, sets: Sequence[ck.data.Photos], least_side: int = 0) -> Rows:
    """Score the visible masks of the model's classes. All boxes are given, but no label."""
    ious: dict[str, list[float]] = defaultdict(list)
    scores: dict[str, list[Array]] = defaultdict(list)
    is_own, same = [], []
    for photos in sets:
        names = [_VOC_NAMES.get(name, name) for name in photos.class_names]
        for photo in (photo for photo in photos if len(photo.boxes)):
            large = (photo.boxes[:, 2:] - photo.boxes[:, :2]).min(axis=1) >= least_side
            known = [names[label] in model.class_names for label in photo.labels]
            if not (large & known).any():
                continue
            image, truths = photo.read(), photo.masks
            scene, anything = ck.explain_photo(model, image, photo.boxes), truths.any(axis=0)
            same += np.array(_same_from_crops(model, photo, scene["class_id"]))[
                large & known
            ].tolist()
            for row in np.flatnonzero(large & known):
                window, ours = enlarge_mask(scene["visible"][row], photo.boxes[row])
                found = {OURS: ours, "Ellipse": box_baselines.ellipse(ours.shape)}
                if box_baselines.HAS_GRABCUT:
                    found["GrabCut"] = box_baselines.grabcut(image, photo.boxes[row], ours.shape)
                own, taken = truths[row][window], anything[window]
                for name, values in found.items():
                    ious[name].append(_iou(values > 0.5, own))
                    scores[name] += [values[taken][::_PIXEL_STEP]] if (taken & ~own).any() else []
                is_own += [own[taken][::_PIXEL_STEP]] if (taken & ~own).any() else []
    rows: Rows = {"Objects": len(ious[OURS]), _FROM_CROP: interval(np.array(same, float))}
    rows |= {f"IoU in percent, {name}": interval(np.array(v)) for name, v in ious.items()}
    for name, values in scores.items():
        rows[f"AUC, own against other objects' pixels, {name}"] = _auc(
            np.concatenate(is_own), np.concatenate(values)
        )
    return rows


def kitti(model: Any, photos: ck.data.Photos) -> Rows:
    """Tell the cars from 25 px that are marked as occluded from the fully visible ones."""
    shares: dict[str, list[float]] = defaultdict(list)
    levels: list[int] = []
    for photo in (photo for photo in photos if len(photo.boxes)):
        image, boxes = photo.read(), photo.boxes
        cars = (photo.labels == photos.class_names.index("Car")) & (photo.occluded < 3)
        cars &= boxes[:, 3] - boxes[:, 1] >= 25
        levels += photo.occluded[cars].tolist()
        shares[OURS] += ck.explain_photo(model, image, boxes)["hidden_share"][cars].tolist()
        for box in boxes[cars]:
            shares["each box alone"] += [*ck.explain_photo(model, image, [box])["hidden_share"]]
        shares["box geometry"] += box_baselines.covered_by_lower_boxes(boxes)[cars].tolist()
    occluded = np.array(levels) > 0
    rows: Rows = {"Cars, and of those occluded": f"{len(occluded)}, {occluded.sum()}"}
    for name, values in shares.items():
        rows[f"AUC, {name}"] = _auc(occluded, values)
        medians = (np.median(np.array(values)[np.equal(levels, level)]) for level in range(3))
        rows[f"Median share by level, {name}"] = ", ".join(f"{x:.3f}" for x in medians)
    return rows


def kitti_order(model: Any, photos: ck.data.Photos) -> Rows:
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
    return _order_rows(pairs)


def desk(model: Any, folder: Path) -> Rows:
    """Score order, hidden shares, masks and classes against the truth keys of the desk."""
    truths, pairs, found = defaultdict(list), [], defaultdict(list)
    for entry in json.loads((folder / "boxes.json").read_text())["annotations"]:
        truths[entry["image_id"]].append(entry)
    for photo in ck.data.read_boxes(folder / "boxes.json").with_classes(model.class_names):
        entries, scene = truths[photo.image_id], ck.explain_photo(model, photo.read(), photo.boxes)
        hides = np.array([[b["id"] in a["in_front_of"] for b in entries] for a in entries])
        pairs += _pairs(scene, photo.boxes, hides)
        found[_FROM_CROP] += _same_from_crops(model, photo, scene["class_id"])
        visible = ck.paste_masks(scene["visible"], photo.boxes, photo.size)
        hatched = ck.paste_masks(scene["shape"] - scene["visible"], photo.boxes, photo.size)
        for row, entry in enumerate(entries):
            share, truth = scene["hidden_share"][row], entry["hidden_share"]
            if entry["visible_mask"]:
                found["Visible mask IoU"].append(
                    _iou(visible[row], _decoded(entry["visible_mask"]))
                )
            wrong = hatched[row] & ~_decoded(entry["whole_mask"])
            found["Hatched outside the object, per visible pixel"].append(
                wrong.sum() / max(visible[row].sum(), 1)
            )
            if entry["in_frame"]:
                found["Error of the hidden share"].append(abs(share - truth))
                found["Hidden share where under 5% is hidden"] += [share] * (truth < 0.05)
                if truth >= 0.4:
                    found["The error where 40% or more is hidden"].append(abs(share - truth))
                    found["Accuracy there"].append(scene["class_id"][row] == photo.labels[row])
    figures = {f"{name}, % of {len(v)}": interval(np.array(v, float)) for name, v in found.items()}
    return _order_rows(pairs) | figures


def pasted_order(model: Any, data: Path, part: str, count: int = 400) -> Rows:
    """Order pasted pairs, and compare the hidden shares with the true ones."""
    pairs, found = [], defaultdict(list)
    for pair in pasted_pairs(data, part, count):
        scene = ck.explain_photo(model, pair.image, pair.boxes)
        pairs += _pairs(scene, pair.boxes, np.eye(2, k=-1))
        found[f"Right, {'one class' if pair.alike else 'two classes'}"].append(pairs[-1][0] > 0.5)
        errors = np.abs(scene["hidden_share"] - (pair.hidden_share, 0))
        found["Error of the hidden share in points, behind"].append(errors[0])
        found["The same, in front"].append(errors[1])
    return _order_rows(pairs) | {name: interval(np.array(v, float)) for name, v in found.items()}


def _pairs(scene: Any, boxes: Array, hides: Array) -> list[tuple[float, bool, bool]]:
    """For each true pair: its `in_front`, and whether the front box is the lower and the larger."""
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    return [
        (scene["in_front"][i, j], boxes[i, 3] > boxes[j, 3], areas[i] > areas[j])
        for i, j in np.argwhere(hides)
    ]


def _order_rows(pairs: list[tuple[float, bool, bool]]) -> Rows:
    """An answer of 0.5 counts as wrong."""
    in_front, lower, larger = np.array(pairs, float).T
    printed = np.abs(in_front - 0.5) > LIKELY - 0.5
    rows = {
        f"Right order in percent, {OURS}": in_front > 0.5,
        "The same, lower box": lower,
        "The same, larger box": larger,
        '"Behind" is printed': printed,
        "It is then right": in_front[printed] > 0.5,
    }
    return {"Pairs": len(pairs)} | {name: interval(1.0 * values) for name, values in rows.items()}


def _same_from_crops(model: Any, photo: ck.data.Photo, class_id: Array) -> list[bool]:
    probabilities = model.predict_on_batch(crops(photo.read(), photo.boxes, model.image_size))
    return (probabilities.argmax(axis=1) == class_id).tolist()


def _decoded(run_lengths: dict[str, Any]) -> Array:
    return mask_tools.decode(run_lengths).astype(bool)


def accuracy(model: Any, probe: box_baselines.BoxProbe, photos: ck.data.Photos) -> Rows:
    """Classify the labelled boxes, and the same with each edge moved by up to a tenth of a side."""
    systems = {OURS: lambda *photo: ck.explain_photo(model, *photo)["class_id"], "probe": probe}
    right: dict[tuple[str, bool], list[bool]] = defaultdict(list)
    rng, marks = np.random.default_rng(0), []
    for photo in photos.with_classes(model.class_names):
        image, sides = photo.read(), np.tile(photo.boxes[:, 2:] - photo.boxes[:, :2], 2)
        moved = photo.boxes + sides * rng.uniform(-0.1, 0.1, sides.shape)
        moved = moved.clip(0, photo.size[::-1] * 2).astype("float32")
        marks += [mark_of(photo, row) for row in range(len(moved))]
        for name, system in systems.items():
            right[name, False] += [*(system(image, photo.boxes) == photo.labels)]
            right[name, True] += [*(system(image, moved) == photo.labels)]
    hits, rows = {key: np.array(values, float) for key, values in right.items()}, {}
    for mark in (CLEAN, TRUNCATED, DIFFICULT):
        ours, theirs = (hits[name, False][np.equal(marks, mark)] for name in systems)
        rows[f"{len(ours)} {mark}: {OURS}, probe, lead"] = (
            f"{100 * ours.mean():.1f}, {100 * theirs.mean():.1f}, {interval(ours - theirs, '+')}"
        )
    for name in systems:
        rows[f"Lost to moved edges, {name}"] = interval(hits[name, False] - hits[name, True])
    return rows


def time(model: Any, photos: ck.data.Photos) -> Rows:
    """Time `explain_photo` against the backbone alone, which gets each photo's crops ready-made."""
    pairs = [(photo.read(), photo.boxes) for photo in photos]
    batches = [crops(*pair, model.image_size) for pair in pairs]
    signature = [tf.TensorSpec((None, *model.image_shape))]
    backbone = tf.function(functools.partial(model.backbone, training=False), signature)
    work = {
        "ours": lambda: [ck.explain_photo(model, *pair) for pair in pairs],
        "backbone": lambda: [backbone(batch) for batch in batches],
    }
    times = median_milliseconds(work, rounds=3)
    return {
        "Boxes": sum(map(len, batches)),
        "Backbone, ms per box": round(times["backbone"] / sum(map(len, batches)), 1),
        "`explain_photo` over the backbone": round(times["ours"] / times["backbone"], 2),
    }


def _iou(first: Array, second: Array) -> float:
    return (first & second).sum() / max((first | second).sum(), 1)


def _auc(truth: Any, scores: Any) -> str:
    return f"{roc_auc_score(truth, scores):.3f}"
