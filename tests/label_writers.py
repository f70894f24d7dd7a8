"""Writes the same photos with boxes in each label format."""

import csv
import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

CLASSES = ["car", "no", "vélo"]
STEMS = ["a", "café v1.2", "empty", "z"]
HEIGHT, WIDTH = 40, 80


def random_objects(seed=0):
    """Maps each image's stem to its (class name, box) pairs."""
    rng, objects = np.random.default_rng(seed), {}
    for stem in STEMS:
        corners = rng.integers(0, (WIDTH // 2, HEIGHT // 2), (3 * (stem != "empty"), 2))
        boxes = np.hstack([corners, corners + rng.integers(2, HEIGHT // 2, corners.shape)])
        objects[stem] = list(zip(CLASSES, boxes.tolist(), strict=False))
    return objects


def as_objects(photos):
    """The inverse of a writer, for the photos that have boxes."""
    return {
        photo.path.stem: [
            (photos.class_names[label], box.astype(float).round(2).tolist())
            for label, box in zip(photo.labels, photo.boxes, strict=True)
        ]
        for photo in photos
        if len(photo.boxes)
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
    return path


def images(folder, objects):
    folder.mkdir(parents=True, exist_ok=True)
    for stem in objects:
        Image.new("RGB", (WIDTH, HEIGHT)).save(folder / f"{stem}.jpg")


def coco_content(objects):
    return {
        "images": [
            {"id": key, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for key, stem in enumerate(objects)
        ],
        "categories": [{"id": 5 * key, "name": name} for key, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": key, "category_id": 5 * CLASSES.index(name), "bbox": [x, y, r - x, b - y]}
            for key, pairs in enumerate(objects.values())
            for name, (x, y, r, b) in pairs
        ],
    }


def coco(folder, objects):
    images(folder / "val2017", objects)
    write(folder / "annotations" / "instances_val2017.json", json.dumps(coco_content(objects)))
    return folder


def coco_results(folder, objects):
    images(folder, objects)
    content = coco_content(objects)
    write(folder / "images.json", json.dumps({**content, "annotations": []}))
    results = [{**entry, "score": 0.5} for entry in content["annotations"]]
    return write(folder / "results.json", json.dumps(results))


def voc_xml(pairs, size=(HEIGHT, WIDTH)):
    entries = "".join(
        f"<object><part><name>hand</name></part><name>{escape(name)}</name><bndbox>"
        f"<ymax>{b}</ymax><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin><xmax>{r}</xmax>"
        "</bndbox></object>"
        for name, (x, y, r, b) in pairs
    )
    sides = f"<size><width>{size[1]}</width><height>{size[0]}</height></size>"
    return f"<annotation>\n<filename>a.jpg</filename>{sides}\n{entries}</annotation>"


def voc(folder, objects, labels="Annotations", photos="JPEGImages"):
    images(folder / photos, objects)
    for stem, pairs in objects.items():
        write(folder / labels / f"{stem}.xml", voc_xml(pairs))
    return folder


def label_img(folder, objects):
    return voc(folder, objects, ".", ".")


def yolo_files(folder, objects):
    for stem, pairs in objects.items():
        rows = [
            f"{CLASSES.index(name)} {(x + r) / 2 / WIDTH} {(y + b) / 2 / HEIGHT} "
            f"{(r - x) / WIDTH} {(b - y) / HEIGHT}\n"
            for name, (x, y, r, b) in pairs
        ]
        if rows:
            write(folder / f"{stem}.txt", "".join(rows))


def darknet(folder, objects):
    images(folder / "obj", objects)
    yolo_files(folder / "obj", objects)
    write(folder / "obj.names", "\n".join(CLASSES))
    write(folder / "train.txt", "".join(f"data/obj/{stem}.jpg\n" for stem in objects))
    return write(folder / "obj.data", "train = data/train.txt\nnames = data/obj.names\n")


def yolo_folder(folder, objects):
    images(folder, objects)
    yolo_files(folder, objects)
    write(folder / "classes.txt", "\n".join(CLASSES))
    return folder


def ultralytics(folder, objects):
    images(folder / "images" / "train", objects)
    yolo_files(folder / "labels" / "train", objects)
    names = "".join(f"  {key}: {name}\n" for key, name in enumerate(CLASSES))
    return write(folder / "data.yaml", f"path: ../gone\ntrain: images/train\nnames:\n{names}")


def roboflow(folder, objects):
    images(folder / "train" / "images", objects)
    yolo_files(folder / "train" / "labels", objects)
    write(folder / "data.yaml", f"train: ../train/images\nnc: 3\nnames: {CLASSES}\n")
    return folder


def kitti(folder, objects):
    images(folder / "image_2", objects)
    for stem, pairs in objects.items():
        rows = [f"{name} 0.25 1 0 {' '.join(map(str, box))}{' 1' * 7}\n" for name, box in pairs]
        write(folder / "label_2" / f"{stem}.txt", "".join(rows))
    return folder


def table(folder, objects, header=True):
    images(folder / "images", objects)
    with (folder / "boxes.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if header:
            writer.writerow(
                ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
            )
        for stem, pairs in objects.items():
            for name, box in pairs or ([] if header else [("", [""] * 4)]):
                own = [f"{stem}.jpg", WIDTH, HEIGHT, name, *box]
                writer.writerow(own if header else [f"images/{stem}.jpg", *box, name])
    return folder / "boxes.csv"


def retinanet(folder, objects):
    return table(folder, objects, header=False)


def labelme_json(stem, shapes):
    sides = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    content = {"version": "5.5.0", "flags": {}, "shapes": shapes, "imagePath": f"{stem}.jpg"}
    return json.dumps({**content, "imageData": None, **sides})


def labelme(folder, objects):
    images(folder, objects)
    for stem, pairs in objects.items():
        shapes = [
            {"label": name, "points": [[r, y], [x, b]], "group_id": None, "shape_type": "rectangle"}
            for name, (x, y, r, b) in pairs
        ]
        write(folder / f"{stem}.json", labelme_json(stem, shapes))
    return folder


def cvat_xml(body):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    meta = f"<version>1.1</version>\n<meta><task><labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n{meta}\n{body}</annotations>'


def cvat_box(box, attributes):
    return '<box xtl="{}" ytl="{}" xbr="{}" ybr="{}" occluded="0" {}/>\n'.format(*box, attributes)


def cvat_images(objects, attributes=""):
    return "".join(
        f'<image name="{stem}.jpg" width="{WIDTH}" height="{HEIGHT}" {attributes}>'
        + "".join(cvat_box(box, f'label="{name}"') for name, box in pairs)
        + "</image>"
        for stem, pairs in objects.items()
    )


def cvat(folder, objects):
    images(folder / "images", objects)
    write(folder / "annotations.xml", cvat_xml(cvat_images(objects)))
    return folder


def cvat_video(folder, objects):
    """The frames are the images in the order of their names."""
    images(folder / "images", objects)
    tracks = [
        f'<track label="{name}">' + cvat_box(box, f'frame="{frame}" outside="0"') + "</track>"
        for frame, stem in enumerate(sorted(objects))
        for name, box in objects[stem]
    ]
    write(folder / "annotations.xml", cvat_xml("".join(tracks)))
    return folder


def mot(folder, objects):
    """As CVAT writes it: the frames are the images in the order of their names."""
    images(folder / "img1", objects)
    rows = [
        f"{frame},{track},{x},{y},{r - x},{b - y},1,{CLASSES.index(name) + 1},1.0\n"
        for frame, stem in enumerate(sorted(objects), start=1)
        for track, (name, (x, y, r, b)) in enumerate(objects[stem], start=1)
    ]
    write(folder / "gt" / "gt.txt", "".join(rows))
    write(folder / "gt" / "labels.txt", "\n".join(CLASSES))
    return folder


WRITERS = [
    *(coco, coco_results, voc, label_img, darknet, yolo_folder, ultralytics, roboflow, kitti),
    *(table, retinanet, labelme, cvat),
]
