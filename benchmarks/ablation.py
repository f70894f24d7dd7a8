"""What each addition of the default recipe earns: the accuracy that is lost without it.

Only training parts are read. Each seed tests on another quarter of every class, behind occluders
that `adapt` has not seen. The heads are those of the first fit, which saves a third of the time.
"""

import dataclasses
import itertools
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import comp_keras as ck
from benchmarks import scenarios
from benchmarks.feature_cache import FeatureCache
from benchmarks.real_occluders import RealOccluders
from benchmarks.runs import BACKBONES, Bench, Tables, percent, write_json
from comp_keras.compnet import inference
from comp_keras.compnet.adapt import Adaptation
from comp_keras.compnet.auto import augment, linear_term, painting
from comp_keras.compnet.auto.calibration import HeadOutputs
from comp_keras.compnet.auto.linear_models import Linear
from comp_keras.compnet.auto.tuning import split_examples
from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.examples import Example, FeatureDataset, ImageFormat, select_training_subset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.initialize import Initializer
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import batched
from comp_keras.core.tensors import traced, unit_length
from comp_keras.data.folders import LabelledImages
from comp_keras.data.occluders import KINDS, Occluders
from comp_keras.data.resizing import resize_array

SETS = ("vehicles", "grocery", "chess", "desk")
SIDES, SEEDS = {"resnet18": 160, "dinov2": 112}, {"resnet18": 3, "dinov2": 1}
FOLDS, ALL_OF_IT, REALLY_HIDDEN = 4, "Accuracy with all", "Desk, really hidden"
_PAINTED = {
    augment.PASTED: "Pasted patches",
    augment.FROM_SIDE: "Objects from the side",
    augment.OTHER_CLASS: "Other classes in front",
    augment.THIN: "Thin occluders",
    augment.TRUNCATED: "Truncation",
    augment.DISTANT: "Low resolution",
}

Painter = Callable[[Array, int, np.random.Generator], Array]  # From an image and its row.


class Fold(NamedTuple):
    """One seed's part of a training set."""

    images: Array
    labels: Array
    class_names: list[str]
    backgrounds: list[Array]
    tests: dict[str, tuple[Array, Array]]  # The images and labels of each condition.


class _Ablation(Adaptation):
    """Keeps the first fit of the heads, and fits no baseline."""

    def _fit_on_all(self, initializer: Initializer) -> None:
        pass

    def _validate(self, held_out: HeadOutputs, clean: Sequence[Example]) -> None:
        pass

    def variants(self, dataset: FeatureDataset) -> Iterator[str]:
        """Fit the sublayers without each addition in turn, and yield its name."""
        split = split_examples(dataset, self.recipe, self.rng)
        heads = self._fit_heads(dataset, split)
        self._calibrate(dataset, split, heads)
        yield ALL_OF_IT
        with mock.patch.object(linear_term, "_fit_classifier", _silent_classifier):
            self._calibrate(dataset, split, heads)
        yield "The linear classifier"
        if self.sublayers.votes is not None:
            self.sublayers.votes.blend_weights.assign([0, 0])
            sublayers = dataclasses.replace(self.sublayers, votes=None)
            dataclasses.replace(self, sublayers=sublayers)._calibrate(dataset, split, heads)
            yield "The votes"
        unrefined = dataclasses.replace(self.recipe, refinement_epochs=0)
        dataclasses.replace(self, recipe=unrefined).learn(dataset, {})
        yield "The refinement"
        for kind, name in _PAINTED.items():
            others = [example for example in dataset.augmented if example.kind != kind]
            self.learn(dataclasses.replace(dataset, augmented=others), {})
            yield name


def _silent_classifier(outputs: HeadOutputs, depths: Sequence[int], layers: Any) -> Linear:
    classes = outputs.logits.shape[1]
    return Linear(np.zeros((2 * sum(depths), classes)), np.zeros(classes))


def fold_of(data: Path, name: str, side: int, seed: int) -> Fold:
    """Set aside a run of each class's images, so that a video's frames stay together."""
    train, backgrounds = _training_part(data, name)
    images, labels = _resized(train, side), train.labels
    tested = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        tested[np.array_split(np.flatnonzero(labels == label), FOLDS)[seed]] = True
    materials = ck.data.read_images(data / "textures/train", data / "occluders/train")
    if name != "desk":  # The desk has patches of its own photos.
        backgrounds += [image for number, image in enumerate(materials) if number % FOLDS]
    painters = _painters(data, materials[::FOLDS], images[tested], labels[tested])
    tests = {}
    for number, (title, paint) in enumerate(painters.items()):
        rng = np.random.default_rng([seed, number])
        painted = [paint(image, row, rng) for row, image in enumerate(images[tested])]
        tests[title] = np.stack(painted), labels[tested]
    if name == "desk":
        hidden = scenarios.desk_crops(data / "desk/train", 0.25, 0.8)
        tests[REALLY_HIDDEN] = _resized(hidden, side), hidden.labels
    return Fold(images[~tested], labels[~tested], train.class_names, backgrounds, tests)


def _training_part(data: Path, name: str) -> tuple[LabelledImages, list[Array]]:
    if name == "desk":
        scenario = scenarios.desk(data, {})
        return scenario.train, scenario.backgrounds
    landscapes = ck.data.read_images(data / "backgrounds/train")
    return ck.data.ImageFolder(data / name / "train"), landscapes


def _resized(data: LabelledImages, side: int) -> Array:
    return np.stack([resize_array(data.read(row), (side, side)) for row in range(len(data))])


def _painters(
    data: Path, materials: list[Array], images: Array, labels: Array
) -> dict[str, Painter]:
    patches = Occluders(materials, clutter_set=2)
    real = RealOccluders(data / "voc_instances/train.json", data / "fences", [])

    def other_class(image: Array, row: int, rng: np.random.Generator) -> Array:
        other = images[rng.choice(np.flatnonzero(labels != labels[row]))]
        return painting.paint_other_object(image, other, None, rng)[0]

    return {
        "Clean": lambda image, row, rng: image,
        "Patches": lambda image, row, rng: patches.paint(image, KINDS[row % 4], "L2", rng)[0],
        "A person": lambda image, row, rng: real.people(image, 0, rng)[0],
        "Another class": other_class,
        "Slats": lambda image, row, rng: real.slats(image, 0, rng)[0],
        "Truncated": lambda image, row, rng: painting.truncate(image, rng),
        "Distant": lambda image, row, rng: painting.coarsen(image, rng),
    }


def accuracies(
    fold: Fold, model: ck.CompositionalNet, features: FeatureCache, seed: int
) -> dict[str, dict[str, float]]:
    """Return the accuracy in each condition, without each addition. The model's weights change."""
    recipe, layers = model.recipe, model.sublayers

    def extract(images: Array) -> list[Array]:
        return [unit_length(maps).numpy() for maps in features(images)]

    store, batches = FeatureStore(extract, len(model.backbone.outputs)), read_batches(*fold[:2])
    subset = select_training_subset(batches, store, fold.class_names, recipe.occluded_copies)
    inputs = subset, fold.backgrounds, ImageFormat(fold.images.shape[1:], (0, 255)), recipe
    run = _Ablation(layers, *inputs, 0, np.random.default_rng(seed), Progress())
    dataset, _ = run.gather_examples()
    inpaint = traced(model.inpaint, reduce_retracing=True)

    # This is traced with the first variant, which has all additions. The others change weights.
    classify = traced(lambda maps: inference.classify(layers, maps)[0], reduce_retracing=True)
    tests = {
        title: ([extract(inpaint(np.stack(x))[0]) for x in batched(images, 32)], labels)
        for title, (images, labels) in fold.tests.items()
    }
    return {
        name: {
            title: float(np.mean(np.vstack(list(map(classify, maps))).argmax(axis=1) == labels))
            for title, (maps, labels) in tests.items()
        }
        for name in run.variants(dataset)
    }


def _measured(bench: Bench, backbone: str, name: str, seed: int) -> dict[str, dict[str, float]]:
    """Return the `accuracies` of one set and seed, which a stopped run keeps."""
    if not (path := bench.folder / "ablation" / f"{name}-{seed}-{backbone}.json").exists():
        base = ck.pretrained(BACKBONES[backbone], image_size=(side := SIDES[backbone]))
        fold = fold_of(bench.data, name, side, seed)
        model = ck.compositional_net(base, class_names=fold.class_names, preprocess="raw")
        features = FeatureCache(model.backbone, bench.feature_file(f"ablation-{name}", backbone))
        write_json(path, accuracies(fold, model, features, seed))
    return json.loads(path.read_text())


def report(bench: Bench, backbone: str) -> Tables:
    """Average each condition over the sets, and each set over the painted conditions."""
    cells: Any = defaultdict(lambda: defaultdict(list))
    for name, seed in itertools.product(SETS, range(SEEDS[backbone])):
        found = _measured(bench, backbone, name, seed)
        for addition, row in found.items():
            for title, value in row.items():
                earned = value if addition == ALL_OF_IT else found[ALL_OF_IT][title] - value
                for column in {title, title if title == REALLY_HIDDEN else name.capitalize()}:
                    cells[addition][column].append(earned)
    columns = [*found[ALL_OF_IT], *map(str.capitalize, SETS)]
    return {"ablation": {row: {c: percent(own[c]) for c in columns} for row, own in cells.items()}}
