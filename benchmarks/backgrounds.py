"""Teaching against plain training, on photos whose backgrounds give the class away, and on others.

Every method starts from the same classifier, whose head is a tuned, class-balanced logistic
regression, and gets the same images and class weights. Only scoring reads the `unusual` column.
"""

import csv
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import comp_keras as ck
from benchmarks.feature_cache import FeatureCache
from benchmarks.runs import BACKBONES, Bench, Tables, percent, with_interval
from comp_keras.core.aliases import Array
from comp_keras.core.sequences import batched
from comp_keras.data.folders import LabelledImages
from comp_keras.data.photos import Photo, Photos
from comp_keras.data.resizing import resize_array
from comp_keras.data.scenes import photo_batches
from comp_keras.teaching.swapping import swap_backgrounds

PLAIN, SWAPPING = "plain", "swapping half"
WITH_BOXES, WITHOUT = "taught with boxes", "taught without masks"
SIDES = {"resnet18": 160, "vgg16": 160, "dinov2": 224}
LAST_STAGES = {"resnet18": "layer4", "vgg16": "block5"}  # How their layers' names start.
EPOCHS, BATCH_SIZE = 2, 32
RATES = {"resnet18": 2e-4, "vgg16": 2e-5}  # Adam's, for fine-tuning. VGG16 has no normalisation.
_PENALTIES = np.array([0.3, 0.1, 0.03, 0.01, 0.003, 0.001])


class Part(NamedTuple):
    """One part of a data set, as a folder and as photos with boxes."""

    folder: LabelledImages
    photos: Photos
    unusual: Array


def read_part(root: Path, name: str) -> Part:
    folder = ck.data.ImageFolder(root / name)
    with (root / f"{name}.csv").open(newline="") as file:
        by_path = {root / row["file"]: row for row in csv.DictReader(file)}
    rows = [by_path[path] for path in folder.paths]
    boxes = np.array([[[row[k] for k in ("xmin", "ymin", "xmax", "ymax")]] for row in rows], "f")
    photos = (
        Photo(path, folder.read(row).shape[:2], boxes[row], folder.labels[[row]])
        for row, path in enumerate(folder.paths)
    )
    unusual = np.array([row["unusual"] == "1" for row in rows])
    return Part(folder, Photos(photos, folder.class_names), unusual)


class Trainer:
    """Trains classifiers on one backbone and one training folder."""

    def __init__(self, bench: Bench, backbone: str, folder: LabelledImages) -> None:
        self.backbone, self.folder, self.size = backbone, folder, (SIDES[backbone],) * 2
        path = bench.feature_file("teaching", backbone)
        self._cache = FeatureCache(self._base(), path, xla=backbone == "dinov2")
        counts = np.bincount(folder.labels)
        self.class_weight = dict(enumerate(counts.mean() / counts))

    def classifier(self, class_token: bool = False) -> keras.Model:
        """Return a new, frozen backbone with the plain head."""
        base = self._base()
        base.trainable = False
        dense = keras.layers.Dense(len(self.class_weight), name="head")
        model = keras.Model(base.inputs[0], dense(_pooled(base.outputs[0], class_token)))
        dense.set_weights(self._head(class_token))
        return model

    def with_last_stage(self) -> keras.Model:
        """As `classifier`, compiled for fine-tuning. Batch normalisation stays frozen."""
        model = self.classifier()
        for layer in model.layers:
            if layer.name.startswith(LAST_STAGES[self.backbone]):
                layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        loss = keras.losses.CategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(RATES[self.backbone]), loss)
        return model

    def taught(self, model: keras.Model, data: Any, **options: Any) -> keras.Model:
        taught = ck.teach_compositionality(model, preprocess="raw", seed=0, **options)
        taught.fit(data, epochs=EPOCHS, class_weight=self.class_weight, verbose=2)
        return model

    def trained(self, photos: Photos, swap_share: float) -> keras.Model:
        """Fine-tune with Keras alone, and swap some backgrounds if asked to."""
        model, seed = self.with_last_stage(), keras.random.SeedGenerator(0)
        batches = photo_batches(photos, self.size, BATCH_SIZE, shuffle=True, seed=0).map(
            lambda x, y: (swap_backgrounds(x, y, y.shape[-1], swap_share, seed), y)
        )
        model.fit(batches, epochs=EPOCHS, class_weight=self.class_weight, shuffle=False, verbose=2)
        return model

    def right(self, model: keras.Model, test: LabelledImages) -> Array:
        """Return whether each test image is classified correctly."""
        head = model.get_layer("head")
        if len(model.trainable_weights) > len(head.weights):
            scores = np.vstack([model.predict_on_batch(x) for x in self._batches(test)])
        else:
            class_token = isinstance(model.layers[-2], keras.layers.Concatenate)
            scores = np.asarray(head(self._features(test, class_token)))
        return scores.argmax(axis=1) == test.labels

    def _base(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        return ck.pretrained(BACKBONES[self.backbone], image_size=self.size)

    @functools.cache  # noqa: B019
    def _head(self, class_token: bool) -> list[Array]:
        """Fit the plain head, with the penalty that is best in five folds of the images."""
        features, labels = self._features(self.folder, class_token), self.folder.labels
        centre, spread = features.mean(axis=0), np.sqrt(features.var(axis=0).mean())
        regression = LogisticRegression(class_weight="balanced", max_iter=500)
        choices = {"C": 1 / (2 * _PENALTIES * len(labels))}
        search = GridSearchCV(regression, choices, scoring="balanced_accuracy")
        probe = search.fit((features - centre) / spread, labels).best_estimator_
        kernel, bias = probe.coef_.T / spread, probe.intercept_
        if kernel.shape[1] == 1:  # For two classes, it is the second one's lead.
            kernel, bias = kernel * [-0.5, 0.5], bias * [-0.5, 0.5]
        return [kernel, bias - centre @ kernel]

    def _features(self, folder: LabelledImages, class_token: bool) -> Array:
        return np.vstack([_pooled(self._cache(x)[0], class_token) for x in self._batches(folder)])

    def _batches(self, folder: LabelledImages) -> Any:
        for rows in batched(np.arange(len(folder)), 16):
            yield np.stack([resize_array(folder.read(row), self.size) for row in rows])


def _pooled(features: Any, class_token: bool) -> Any:
    if features.ndim == 4:
        return keras.layers.GlobalAveragePooling2D()(features)
    mean = keras.layers.GlobalAveragePooling1D()(features)
    return keras.layers.Concatenate()([features[:, 0], mean]) if class_token else mean


@functools.cache
def _with_masks(root: Path) -> Photos:
    """Estimate the training photos' masks once, as `fit` does for a ResNet-18."""
    base = ck.pretrained(BACKBONES["resnet18"], image_size=SIDES["resnet18"])
    return ck.add_masks(read_part(root, "train").photos, base, preprocess="raw", verbose=0)


def frozen(bench: Bench, backbone: str, name: str, part: str = "test") -> Tables:
    root = bench.data / name
    train = read_part(root, "train")
    trainer = Trainer(bench, backbone, train.folder)
    methods: dict[str, Callable[[], keras.Model]] = {PLAIN: trainer.classifier}
    photos = train.photos if backbone == "dinov2" else _with_masks(root)
    if backbone == "dinov2":
        methods["plain, with the class token"] = lambda: trainer.classifier(class_token=True)
    methods[WITH_BOXES] = lambda: trainer.taught(trainer.classifier(), photos)
    methods[WITHOUT] = lambda: trainer.taught(trainer.classifier(), train.folder)
    if backbone != "dinov2":
        methods["boxes, the additions alone"] = lambda: trainer.taught(
            trainer.classifier(), photos, gamma=0
        )
    return _compared(f"{name.capitalize()}, frozen", trainer, methods, read_part(root, part))


waterbirds = functools.partial(frozen, name="waterbirds")
tools = functools.partial(frozen, name="tools")


def fine_tuned(bench: Bench, backbone: str, part: str = "test") -> Tables:
    root = bench.data / "waterbirds"
    train, photos = read_part(root, "train"), _with_masks(root)
    trainer = Trainer(bench, backbone, train.folder)

    def taught(data: Any, **options: Any) -> Callable[[], keras.Model]:
        return lambda: trainer.taught(trainer.with_last_stage(), data, **options)

    methods = {
        PLAIN: lambda: trainer.trained(photos, 0),
        SWAPPING: lambda: trainer.trained(photos, 0.5),
        WITH_BOXES: taught(photos),
        WITHOUT: taught(train.folder),
        "boxes, the additions alone": taught(photos, gamma=0, compositional_weight=0),
    }
    if backbone == "vgg16":
        methods = {name: methods[name] for name in (SWAPPING, WITH_BOXES)}
    return _compared("Waterbirds, fine-tuned", trainer, methods, read_part(root, part))


def _compared(
    title: str, trainer: Trainer, methods: dict[str, Callable[[], keras.Model]], test: Part
) -> Tables:
    """Train each method, and compare it with the first."""
    right = {name: 1.0 * trainer.right(train(), test.folder) for name, train in methods.items()}
    first, rows = next(iter(right.values())), {}
    for name, own in right.items():
        row: dict[str, Any] = {
            "Usual": percent(own[~test.unusual]),
            "Unusual": percent(own[test.unusual]),
        }
        if own is not first:
            row["Loss on usual"] = percent((first - own)[~test.unusual])
            row["Gain on unusual"] = with_interval((own - first)[test.unusual])
        rows[f"{title}: {name}"] = row
    return {"backgrounds": rows}


def no_shortcut(bench: Bench, backbone: str) -> Tables:
    """Measure what teaching without masks costs where there is nothing to gain."""
    rows = {}
    for name, part in (("chess", "clean"), ("vehicles", "test")):
        train = ck.data.ImageFolder(bench.data / name / "train")
        test = ck.data.ImageFolder(bench.data / name / part, train.class_names)
        trainer = Trainer(bench, backbone, train)
        models = trainer.classifier(), trainer.taught(trainer.classifier(), train)
        plain, taught = (1.0 * trainer.right(model, test) for model in models)
        rows[f"{name.capitalize()}, frozen"] = {
            "Plain": percent(plain),
            "Taught": percent(taught),
            "Gain": with_interval(taught - plain),
        }
    return {"no shortcut": rows}
