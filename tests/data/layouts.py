"""Writes photos that are divided into splits, in each layout that data sets have.

Each function takes the objects of each split by the split's name, and returns the path to read.
"""

import json

from tests import label_writers as writers
from tests.label_writers import CLASSES, write


def voc_lists(folder, splits):
    for name, objects in splits.items():
        write(writers.voc(folder, objects) / f"ImageSets/Main/{name}.txt", "\n".join(objects))
    return folder


def voc_devkit(folder, splits):
    return voc_lists(folder / "VOC2007", splits).parent


def voc_subfolders(folder, splits):
    for name, objects in splits.items():
        writers.voc(folder, objects, f"Annotations/{name}", f"JPEGImages/{name}")
    return folder


def coco_files(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / name, objects)
        content = json.dumps(writers.coco_content(objects))
        write(folder / "annotations" / f"instances_{name}.json", content)
    return folder


def yolo_subfolders(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / "images" / name, objects)
        writers.yolo_files(folder / "labels" / name, objects)
    write(folder / "classes.txt", "\n".join(CLASSES))
    return folder


def yolo_index(folder, splits):
    keys = "".join(f"{name}: images/{name}\n" for name in splits)
    return write(yolo_subfolders(folder, splits) / "data.yaml", f"{keys}names: {CLASSES}")


def kitti_folders(folder, splits):
    for name, objects in splits.items():
        writers.kitti(folder / name, objects)
    return folder


def table_folders(folder, splits):
    for name, objects in splits.items():
        writers.table(folder / name, objects)
    return folder


def voc_loose_lists(folder, splits):
    for name, objects in splits.items():
        lines = [f"./JPEGImages/{stem}.jpg\n" for stem in objects]
        write(writers.voc(folder, objects) / f"{name}.txt", "".join(lines))
    return folder


def yolo_lists(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / "images", objects)
        writers.yolo_files(folder / "labels", objects)
        write(folder / f"{name}.txt", "".join(f"/gone/images/{stem}.jpg\n" for stem in objects))
    write(folder / "classes.txt", "\n".join(CLASSES))
    return folder


def kitti_lists(folder, splits):
    for name, objects in splits.items():
        writers.kitti(folder / "training", objects)
        write(folder / "ImageSets" / f"{name}.txt", "\n".join(objects))
    return folder


def table_column(folder, splits):
    rows = ["split,file,class,xmin,ymin,xmax,ymax\n"]
    for split, objects in splits.items():
        writers.images(folder, objects)
        rows += [
            f"{split},{stem}.jpg,{name},{','.join(map(str, box))}\n"
            for stem, pairs in objects.items()
            for name, box in pairs
        ]
    return write(folder / "boxes.csv", "".join(rows))


def cvat_project(folder, splits):
    for name, objects in splits.items():
        writers.images(folder / "images" / name, objects)
    body = "".join(writers.cvat_images(o, f'subset="{name}"') for name, o in splits.items())
    write(folder / "annotations.xml", writers.cvat_xml(body))
    return folder


def labelme_folders(folder, splits):
    for name, objects in splits.items():
        writers.labelme(folder / name, objects)
    return folder


def mot_sequences(folder, splits):
    for name, objects in splits.items():
        writers.mot(folder / name / "MOT-01", objects)
    return folder


LAYOUTS = [
    *(voc_lists, voc_loose_lists, voc_devkit, voc_subfolders, coco_files),
    *(yolo_subfolders, yolo_index, yolo_lists, kitti_folders, kitti_lists),
    *(table_folders, table_column, cvat_project, labelme_folders, mot_sequences),
]
