"""The data of the occlusion benchmark: what each scenario trains on, and its test pictures."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

import comp_keras as ck
from benchmarks.pictures import npz_cutouts
from benchmarks.real_occluders import RealOccluders
from comp_keras.core.aliases import Array, Size
from comp_keras.data.folders import LabelledImages
from comp_keras.data.occluders import KINDS
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.occlusion import CELLS, CLEAN, DIFFUSE_CELLS, occluded_batches

SCENARIOS = ("vehicles", "20-classes", "grocery", "eth80-objects", "20-per-class", "eth80")
REAL_KINDS = ("people", "other_vehicles", "slats", "wire")
TRUNCATED, DIFFICULT, UNKNOWN, FENCES = "truncated", "difficult", "unknown", "fences"
L2_CELLS = tuple(f"L2/{kind}" for kind in KINDS)
HALF_HIDDEN = (CLEAN, *L2_CELLS)

# A cell's name, with some of its images, their occluders' masks if any, and their labels.
Pictures = tuple[str, list[Array], list[Array], Array]


@dataclasses.dataclass(frozen=True)
class Scenario:
    train: LabelledImages
    backgrounds: list[Array]
    test: LabelledImages
    cells: tuple[str, ...] = CELLS
    occluders: list[Array] = dataclasses.field(default_factory=list)  # For those cells.
    real: RealOccluders | None = None
    unpainted: dict[str, LabelledImages] = dataclasses.field(default_factory=dict)
    size: Size = (224, 224)

    def pictures(self) -> Iterator[Pictures]:
        """Yield all test pictures. The `cells` are those of `comp-keras evaluate --occlusion`."""
        resize = functools.partial(resize_array, size=self.size)
        yield from occluded_batches(self.test, resize, self.occluders, self.cells, 0)
        for name, data in self.unpainted.items():
            for _, images, _, labels in occluded_batches(data, resize, [], [CLEAN], 0):
                yield name, images, [], labels
        for number, kind in enumerate(REAL_KINDS if self.real else ()):
            paint, rng = getattr(self.real, kind), np.random.default_rng(number)
            for _, images, _, labels in occluded_batches(self.test, resize, [], [CLEAN], 0):
                painted = [paint(*pair, rng) for pair in zip(images, labels, strict=True)]
                yield kind, [p[0] for p in painted], [p[1] for p in painted], labels


def load_scenario(name: str, data: Path) -> Scenario:
    scenery = ck.data.read_images(data / "backgrounds/train", data / "textures/train")
    if name == "20-classes":  # The cut-outs show these very classes, so they are left out.
        train, test = (voc_crops(data / "voc_photos" / part) for part in ("train", "test"))
        marked = {mark: test[mark] for mark in (TRUNCATED, DIFFICULT)}
        return Scenario(some(train[CLEAN], 60), scenery, test[CLEAN], (CLEAN,), unpainted=marked)
    backgrounds = scenery + ck.data.read_images(data / "occluders/train")
    occluders = ck.data.read_images(data / "textures/test", data / "occluders/test")
    if name == "eth80":
        train, test = _eth80(data)
        return Scenario(train, backgrounds, test, occluders=occluders, size=(128, 128))
    if name == "eth80-objects":
        train, test = _eth80_objects(data)
        return Scenario(train, backgrounds, test, HALF_HIDDEN, occluders, size=(112, 112))
    if name == "grocery":
        train, test = (ck.data.ImageFolder(data / name / part) for part in ("train", "test"))
        return Scenario(train, backgrounds, test, HALF_HIDDEN, occluders)
    train, test, truncated = (
        ck.data.ImageFolder(data / "vehicles" / part) for part in ("train", "test", TRUNCATED)
    )
    if name == "20-per-class":
        return Scenario(some(train, 20), backgrounds, test, occluders=occluders)
    fences = ck.data.read_images(data / "fences")
    others = some(voc_crops(data / "voc_photos/test")[CLEAN], 25, without=train.class_names)
    return Scenario(
        train,
        backgrounds,
        test,
        (*CELLS, *DIFFUSE_CELLS),
        occluders,
        RealOccluders(data / "voc_instances/test.json", data / "fences", train.class_names),
        {
            TRUNCATED: truncated,
            UNKNOWN: others,
            FENCES: ck.data.ImageArrays(fences, [0] * len(fences), [""]),
        },
    )


def voc_crops(folder: Path) -> dict[str, LabelledImages]:
    """Cut out the boxes of VOC photos: those marked difficult, the truncated, and all others."""
    crops: dict[str, list[tuple[Array, str]]] = defaultdict(list)
    for path in sorted(folder.glob("Annotations/*.xml")):
        photo = ck.data.read_image(folder / "JPEGImages" / f"{path.stem}.jpg")
        for entry in ElementTree.parse(path).findall("object"):
            left, top, right, bottom = (
                int(entry.findtext(f"bndbox/{key}")) for key in ("xmin", "ymin", "xmax", "ymax")
            )
            marks = [mark for mark in (DIFFICULT, TRUNCATED) if entry.findtext(mark) == "1"]
            crop = photo[top - 1 : bottom, left - 1 : right].copy()
            crops[[*marks, CLEAN][0]].append((crop, entry.findtext("name")))
    names = sorted({name for pairs in crops.values() for _, name in pairs})
    return {
        mark: ck.data.ImageArrays([p[0] for p in pairs], [names.index(p[1]) for p in pairs], names)
        for mark, pairs in crops.items()
    }


def some(data: LabelledImages, per_class: int, without: Any = ()) -> LabelledImages:
    """Draw at most `per_class` images of each class whose name is not in `without`."""
    rng = np.random.default_rng(0)
    classes = [label for label, name in enumerate(data.class_names) if name not in without]
    rows = np.concatenate(
        [rng.permutation(np.flatnonzero(data.labels == c))[:per_class] for c in classes]
    )
    return ck.data.ImageArrays(
        [data.read(row) for row in rows], data.labels[rows], data.class_names
    )


def _eth80(data: Path) -> Iterator[LabelledImages]:
    parts = zip(npz_cutouts(data / "eth80.npz").split(), ("train", "test"), (640, 200), strict=True)
    for cutouts, part, count in parts:
        backgrounds = ck.data.read_images(data / "backgrounds" / part)
        scenes = ck.data.compose_scenes(
            cutouts, backgrounds, count, image_size=128, object_scale=(0.9, 1)
        )
        labels = scenes.object_labels[:, 0]
        yield ck.data.ImageArrays(scenes.images, labels, scenes.class_names, scenes.masks)


def _eth80_objects(data: Path) -> Iterator[LabelledImages]:
    """Make each object a class, with 8 of its 41 views for training and 5 others for testing."""
    with np.load(data / "eth80.npz") as arrays:
        images, labels = arrays["images"], 10 * arrays["labels"].astype(int) + arrays["instances"]
    rng, names = np.random.default_rng(0), [str(label) for label in np.unique(labels)]
    views = np.stack([rng.permutation(np.flatnonzero(labels == c)) for c in range(len(names))])
    for rows in (views[:, :8].ravel(), views[:, 8:13].ravel()):
        yield ck.data.ImageArrays(images[rows], labels[rows], names)
