"""Feeds a reader damaged copies of small files, on Linux: `python -m tests.fuzz_readers coco`.

Each must give a sound result or a ValueError that names a file, within the caps on time and memory.
One input of each kind of failure is kept, to be made a test. Damaged pictures that an export's
decoders read otherwise than Pillow are counted and kept too, but are no failure.
"""

import argparse
import base64
import collections
import faulthandler
import io
import json
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from pycocotools import mask as mask_tools

import comp_keras as ck
from comp_keras.serving.decoding import decode_image
from tests import label_writers as writers
from tests.image_writers import image_files

MOST_SECONDS, MOST_BYTES = 5, 1 << 30
WORDS = [
    *("", "0", "-1", "-0", "0.5", "1e9", "1e308", "1e-320", "9" * 30, "9" * 5000, "NaN", "inf"),
    *("-Infinity", "null", "true", "[]", "{}", "[[]]", '""', "²", "٣", "\0", "\\ud800", "x" * 300),
    *(".", "..", "a/b", "\\", '"', "'", ",", ";", "\n", "\r", "\t", "&a;", "*a", "&a", "<!--"),
    *("[" * 3000, "<a>" * 200, "!!python/name:len", "? [a]"),
]
VALUES = [None, True, 0, -1, 0.5, 1e308, 10**30, float("nan"), "", "x", "\ud800", "\0", [], {}]


def coco_with_masks(folder, objects):
    writers.images(folder, objects)
    content, size = writers.coco_content(objects), [writers.HEIGHT, writers.WIDTH]
    counts = mask_tools.encode(np.eye(*size, dtype="uint8", order="F"))["counts"].decode()
    outlines = [
        [[1, 1, 30, 2, 20, 30]],
        {"size": size, "counts": counts},
        {"size": size, "counts": [100, 100, size[0] * size[1] - 200]},
    ]
    for number, entry in enumerate(content["annotations"]):
        entry |= {"segmentation": outlines[number % 3], "iscrowd": int(number == 4)}
    return writers.write(folder / "masks.json", json.dumps(content))


def yolo_polygons(folder, objects):
    writers.yolo_folder(folder, objects)
    writers.write(folder / "a.txt", "0 0.1 0.1 0.9 0.2 0.5 0.8\n1 0.5 0.5 0.2 0.2 0.9 7\n")
    return folder


def labelme_shapes(folder, objects):
    writers.labelme(folder, objects)
    Image.new("L", (3, 2), 1).save(file := io.BytesIO(), "PNG")
    mask = base64.b64encode(file.getvalue()).decode()
    shapes = [
        {"points": [[1, 1], [30, 2], [20, 30]], "group_id": 1, "flags": {"occluded": True}},
        {"points": [[9, 9], [11, 10]], "group_id": 1, "shape_type": "mask", "mask": mask},
        {"points": [[50, 20], [55, 20]], "shape_type": "circle"},
    ]
    content = writers.labelme_json("a", [{"label": "car", **shape} for shape in shapes])
    writers.write(folder / "a.json", content)
    return folder


def cvat_shapes(folder, objects):
    shapes = (
        '<polygon label="car" points="1,1;30,2;20,30" group_id="1"/>'
        '<mask label="car" rle="1, 4, 1" left="9" top="9" width="3" height="2" group_id="1"/>'
        '<ellipse label="no" cx="50" cy="20" rx="9" ry="4" rotation="30"/>'
        + writers.cvat_box([5, 5, 20, 9], 'label="no" rotation="45"')
    )
    body = f'<image name="a.jpg" subset="Train" width="80" height="40">{shapes}</image>'
    return writers.write(writers.cvat(folder, objects) / "annotations.xml", writers.cvat_xml(body))


def pictures(folder, _):
    folder.mkdir()
    for name, (image, form, options, _) in image_files().items():
        image.save(file := io.BytesIO(), form, **options)
        (folder / name).write_bytes(file.getvalue())
    return folder


SAMPLES = {
    "coco": [writers.coco, writers.coco_results, coco_with_masks],
    "voc": [writers.voc, writers.label_img],
    "yolo": [writers.darknet, writers.ultralytics, writers.roboflow, yolo_polygons],
    "kitti": [writers.kitti],
    "csv": [writers.table, writers.retinanet],
    "labelme": [writers.labelme, labelme_shapes],
    "cvat": [writers.cvat, writers.cvat_video, cvat_shapes],
    "mot": [writers.mot],
    "images": [pictures],
}


def damage_bytes(data, rng):
    start = rng.randrange(len(data) + 1)
    end = min(len(data), start + rng.choice((1, 1, 2, 4, 30)))
    middle = rng.choice(
        (b"", rng.randbytes(end - start), b"\xff" * (end - start), data[start:end] * 50)
    )
    return data[:start] if rng.random() < 0.05 else data[:start] + middle + data[end:]


def damage_word(data, rng):
    if not (words := list(re.finditer(rb"[\w./-]+", data))):
        return data
    word = rng.choice(words)
    new = rng.choice(WORDS).encode() if rng.random() < 0.8 else rng.choice(words)[0]
    return data[: word.start()] + new + data[word.end() :]


def damage_value(value, rng):
    if not value or not isinstance(value, list | dict) or rng.random() < 0.1:
        return rng.choice([*VALUES, [value], {"counts": value}, str(value)])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damage_value(value[key], rng)
    return value


def damaged(path, rng):
    data = path.read_bytes()
    if path.suffix == ".json" and rng.random() < 0.7:
        content = json.loads(data)
        for _ in range(rng.randint(1, 3)):
            content = damage_value(content, rng)
        return json.dumps(content).encode()
    for _ in range(rng.randint(1, 3)):
        data = (damage_word if path.suffix and rng.random() < 0.7 else damage_bytes)(data, rng)
    return data


def read_labels(source):
    photos = ck.data.read_boxes(source)
    for photo in photos:
        assert np.all(photo.boxes[:, :2] >= 0) and np.all(photo.boxes[:, 2:] <= photo.size[::-1])
        assert np.all(photo.boxes[:, :2] < photo.boxes[:, 2:])
        assert set(photo.labels) <= set(range(len(photos.class_names)))
        assert photo.masks is None or photo.masks.shape == (len(photo.boxes), *photo.size)
    json.dumps(photos.class_names, ensure_ascii=False).encode()
    if source.name == "masks.json":
        coco = ck.data.CocoInstances(source)
        for row in range(len(coco)):
            coco.read_scene(row, (8, 8))


class DisagreementError(Exception):
    pass


def read_picture(path, serve):
    served, answered = serve(path.read_bytes())
    try:
        pixels = ck.data.read_image(path)
    except ValueError:
        if answered:
            raise DisagreementError from None
        raise
    corner = np.s_[:100, :100]  # The two JPEG decoders round damaged blocks differently.
    if answered and (
        served.shape != pixels.shape
        or np.abs(served.numpy()[corner] - 1.0 * pixels[corner]).mean() > 2
    ):
        raise DisagreementError


def cap_resources():
    def time_is_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_is_up)
    faulthandler.enable()
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MOST_BYTES, used + MOST_BYTES))


def failure_of(read, folder):
    """Return the kind of a reader's failure, or None if it behaved."""
    signal.alarm(MOST_SECONDS)
    try:
        read()
    except Exception as error:
        if not (isinstance(error, ValueError) and str(folder) in str(error)):
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
    finally:
        signal.alarm(0)
    return None


def fuzz(reader, seconds, seed, findings, folder):
    objects, rng = writers.random_objects(), random.Random(seed)
    sources = {folder / w.__name__: w(folder / w.__name__, objects) for w in SAMPLES[reader]}
    files = [(r, p) for r in sources for p in sorted(r.rglob("*")) if p.is_file()]
    files = [(root, path) for root, path in files if path.suffix != ".jpg"]
    serve = tf.function(decode_image, input_signature=[tf.TensorSpec((), tf.string)])
    serve(b"")
    cap_resources()
    failures, count, end = collections.Counter(), 0, time.monotonic() + seconds
    while time.monotonic() < end:
        root, path = rng.choice(files)
        original, count = path.read_bytes(), count + 1
        path.write_bytes(damaged(path, rng))
        source = path if reader == "images" else sources[root]
        read = read_labels if reader != "images" else lambda file: read_picture(file, serve)
        if kind := failure_of(lambda: read(source), folder):  # noqa: B023
            kind += f"-{path.name}" * (reader == "images")
            failures[kind] += 1
            if not (findings / reader / kind).exists():
                shutil.copytree(root, findings / reader / kind)
        path.write_bytes(original)
    print(f"{reader}: {count:,} inputs, failures: {dict(failures) or 'none'}")
    return any(not kind.startswith("Disagreement") for kind in failures)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=SAMPLES)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--findings", type=Path, default=Path("runs/fuzz"))
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(fuzz(args.reader, args.seconds, args.seed, args.findings, Path(scratch)))
