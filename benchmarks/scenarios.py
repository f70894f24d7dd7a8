"""The data of the tests on class folders: what each scenario trains on, and its test pictures."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import comp_keras as ck
from benchmarks.real_occluders import RealOccluders
from comp_keras.compnet.amodal.training_crops import background_patches
from comp_keras.core.aliases import Array, Size
from comp_keras.data.folders import LabelledImages, PhotoCrops
from comp_keras.data.occluders import KINDS
from comp_keras.data.photos import keep_objects
from comp_keras.data.resizing import resize_array
from comp_keras.evaluation.occlusion import CELLS, CLEAN, DIFFUSE_CELLS, occluded_batches

REAL_KINDS = ("people", "other_vehicles", "slats", "wire")
HIDDEN, TRUNCATED, UNKNOWN = "hidden", "truncated", "unknown"
_DESK_CLEAN = (0, 0.1)  # The hidden shares of the desk's objects that count as clean.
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
    # For a cell whose pictures are not independent, the number of each picture's group.
    groups: dict[str, Array] = dataclasses.field(default_factory=dict)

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


def chess(data: Path) -> Scenario:
    """Several crops of `hidden` show one placement, which the start of their names tells."""
    train = ck.data.ImageFolder(data / "chess/train")
    clean, hidden = (
        ck.data.ImageFolder(data / "chess" / part, train.class_names) for part in ("clean", HIDDEN)
    )
    placements = [f"{path.parent.name}/{path.stem.split('_')[0]}" for path in hidden.paths]
    groups = {HIDDEN: np.unique(placements, return_inverse=True)[1]}
    return Scenario(
        train, _backgrounds(data), clean, (CLEAN,), unpainted={HIDDEN: hidden}, groups=groups
    )


def desk(data: Path, levels: Mapping[str, tuple[float, float]]) -> Scenario:
    """Train on the objects that are under 10% hidden, and test on those and at some `levels`.

    The backgrounds are patches of the training photos without a box, as `adapt` takes from photos.
    """
    train = desk_crops(data / "desk/train", *_DESK_CLEAN)
    test = desk_crops(data / "desk/test", *_DESK_CLEAN)
    hidden = {name: desk_crops(data / "desk/test", *shares) for name, shares in levels.items()}
    photos = ck.data.read_boxes(data / "desk/train/boxes.json")
    patches = background_patches(photos, np.random.default_rng(0))
    return Scenario(train, patches, test, (CLEAN,), unpainted=hidden)


def desk_crops(folder: Path, least: float, limit: float) -> LabelledImages:
    """Cut out, by their whole boxes, the objects within their photo that are hidden that far."""
    labels = json.loads((folder / "boxes.json").read_text())
    photos = {photo.image_id: photo for photo in ck.data.read_boxes(folder / "boxes.json")}
    read = functools.lru_cache(1)(lambda number: photos[number].read())
    names = {category["id"]: category["name"] for category in labels["categories"]}
    crops, classes = [], []
    for entry in labels["annotations"]:
        if entry["in_frame"] and least <= entry["hidden_share"] < limit:
            left, top, width, height = entry["whole_bbox"]
            window = np.s_[max(top, 0) : top + height, max(left, 0) : left + width]
            crops.append(read(entry["image_id"])[window].copy())
            classes.append(list(names).index(entry["category_id"]))
    return ck.data.ImageArrays(crops, np.array(classes), list(names.values()))


def vehicles(data: Path) -> Scenario:
    train, test, truncated = (
        ck.data.ImageFolder(data / "vehicles" / part) for part in ("train", "test", TRUNCATED)
    )
    others = some(_unmarked_crops(data / "voc_photos/test"), 25, without=train.class_names)
    real = RealOccluders(data / "voc_instances/test.json", data / "fences", train.class_names)
    cells, unpainted = (*CELLS, *DIFFUSE_CELLS), {TRUNCATED: truncated, UNKNOWN: others}
    return Scenario(train, _backgrounds(data), test, cells, _test_occluders(data), real, unpainted)


def grocery(data: Path) -> Scenario:
    train, test = (ck.data.ImageFolder(data / "grocery" / part) for part in ("train", "test"))
    return Scenario(train, _backgrounds(data), test, HALF_HIDDEN, _test_occluders(data))


def _backgrounds(data: Path) -> list[Array]:
    kinds = ("backgrounds", "textures", "occluders")
    return ck.data.read_images(*(data / kind / "train" for kind in kinds))


def _test_occluders(data: Path) -> list[Array]:
    return ck.data.read_images(data / "textures/test", data / "occluders/test")


def _unmarked_crops(folder: Path) -> LabelledImages:
    """Cut out those boxes of VOC photos that are marked neither truncated nor difficult."""
    photos = ck.data.read_boxes(folder)
    return PhotoCrops(photos.replace(keep_objects(p, ~(p.truncated | p.difficult)) for p in photos))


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


def eth80_objects(data: Path) -> Scenario:
    """Make each object a class, with 8 of its 41 views for training and 5 others for testing."""
    with np.load(data / "eth80.npz") as arrays:
        images, labels = arrays["images"], 10 * arrays["labels"].astype(int) + arrays["instances"]
    rng, names = np.random.default_rng(0), [str(label) for label in np.unique(labels)]
    views = np.stack([rng.permutation(np.flatnonzero(labels == c)) for c in range(len(names))])
    train, test = (
        ck.data.ImageArrays(images[rows], labels[rows], names)
        for rows in (views[:, :8].ravel(), views[:, 8:13].ravel())
    )
    occluders = _test_occluders(data)
    return Scenario(train, _backgrounds(data), test, HALF_HIDDEN, occluders, size=(112, 112))
