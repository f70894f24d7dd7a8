"""The systems that the occlusion benchmark compares, all on one backbone."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import comp_keras as ck
from comp_keras.compnet.features.store import FeatureStore
from comp_keras.core.aliases import Array, Size
from comp_keras.data.folders import LabelledImages
from comp_keras.evaluation.dictionary_model import DictionaryModel, PartDictionary, unless_unsure
from comp_keras.layers.contest import view_of_class
from comp_keras.pixels.resizing import resize_array

# Maps images and their two feature maps to each row's probabilities and occlusion maps.
System = Callable[[Array, list[Array]], dict[str, tuple[Array, Array | None]]]

PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # Logistic regression's C.
FINE_TUNING_EPOCHS, FINE_TUNING_RATE = 4, 1e-4


@dataclasses.dataclass(frozen=True)
class Features:
    """Stored features, their labels, and which of them show the held-out fifth of the images."""

    store: FeatureStore
    labels: Array
    held_out: Array

    def maps(self, layer: int, rows: Array) -> Array:
        return self.store.stack(np.flatnonzero(rows), layer)

    @functools.cached_property
    def pooled(self) -> Array:
        rows = range(len(self.store))
        return np.stack(
            [self.store.read(row, 1).mean(axis=(0, 1), dtype="float32") for row in rows]
        )


class Systems:
    """Trains each system. Baselines get the same occluders, and as many augmented copies."""

    def __init__(
        self,
        backbone: str,
        size: Size,
        train: LabelledImages,
        occluders: Sequence[Array],
        out: Path,
    ) -> None:
        self.size, self.train, self.occluders, self.out = size, train, occluders, out
        self.base = ck.pretrained_resnet(backbone, image_size=size)
        self.taps = self._net("auto").backbone
        self.copies = min(self._net("auto").recipe.occluded_copies, 16 * len(train))

    def extract(self, images: Any) -> list[Array]:
        return self.taps.predict_on_batch(np.asarray(images, "float32"))

    def compositional(
        self, name: str, recipe: str, backgrounds: bool = True, epochs: int | None = None
    ) -> System:
        """Give three rows: CompNet-Multi, and each of its two heads alone."""
        path = self.out / f"{recipe}{'' if backgrounds else '-no-backgrounds'}.keras"
        if not path.exists():
            model = self._net(recipe)
            model.fit(
                self.train.dataset(self.size, 16, shuffle=True, seed=0),
                backgrounds=self.occluders if backgrounds else None,
                cache_features=True,
                epochs=epochs or model.recipe.epochs,
                verbose=2,
            )
            model.save(path.with_name("draft.keras"))
            path.with_name("draft.keras").replace(path)
        model = keras.saving.load_model(path)
        print(name, model.fitted_settings, flush=True)

        @tf.function(reduce_retracing=True)
        def judge(features: list[Array]) -> Any:
            outputs = model({"features": features})
            winner, contests = tf.argmax(outputs.probabilities, -1), outputs.contests
            rows = {f"{name}, Multi": (outputs.probabilities, view_of_class(contests[0], winner))}
            for stride, head, contest in zip((16, 32), model.heads, contests, strict=True):
                probabilities = tf.nn.softmax(head.temperature * contest.scores)
                rows[f"{name}, stride {stride}"] = (probabilities, view_of_class(contest))
            return {row: (first, details.occlusion) for row, (first, details) in rows.items()}

        return lambda _, features: keras.tree.map_structure(np.asarray, judge(features))

    def dense(self, name: str, augmentation: str | None = None) -> System:
        head = self._dense_head(augmentation)
        return lambda _, features: {name: (head.predict_proba(_pool(features)), None)}

    def fine_tuned(self, name: str) -> System:
        """Train all convolutions under CutPaste, from the dense head that was fitted with it."""
        keras.utils.set_random_seed(0)
        head, dense = self._dense_head("cut_paste"), keras.layers.Dense(len(self.train.class_names))
        base = keras.models.clone_model(self.base)
        base.set_weights(self.base.get_weights())
        for layer in base.layers:  # Batches of 16 painted images give poor statistics.
            layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        model = keras.Sequential([base, keras.layers.GlobalAveragePooling2D(), dense])
        dense.set_weights([head.coef_.T, head.intercept_])
        batches = self.train.dataset(self.size, 16, shuffle=True, seed=0)
        rate = keras.optimizers.schedules.CosineDecay(
            FINE_TUNING_RATE, FINE_TUNING_EPOCHS * len(batches)
        )
        model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
        painted = ck.data.with_cut_paste(batches, self.occluders, seed=0)
        model.fit(painted, epochs=FINE_TUNING_EPOCHS, shuffle=False, verbose=2)
        return lambda images, _: {
            name: (tf.nn.softmax(model.predict_on_batch(images)).numpy(), None)
        }

    def dictionary(self, name: str) -> System:
        """Give CoD and dense+CoD, with layer, threshold, viewpoints and switch from validation."""
        rng, clean, painted = (
            np.random.default_rng(0),
            self._features(None),
            self._features("cut_paste"),
        )
        textures = [
            resize_array(image, self.size) for image in self.occluders if image.shape[-1] == 3
        ]
        backgrounds = self.extract(textures[:: 1 + len(textures) // 64])
        checked = painted.held_out & (np.cumsum(painted.held_out) <= 500)
        truth, fit, trials = painted.labels[checked], ~clean.held_out, []
        for layer in (0, 1):
            maps = clean.maps(layer, np.ones_like(fit))
            parts = PartDictionary(maps, 256, rng)
            cosines = [
                parts.cosines(x) for x in (maps, backgrounds[layer], painted.maps(layer, checked))
            ]
            for threshold, count in itertools.product((0.3, 0.45, 0.6), (1, 4)):
                own, other, held_out = (values > threshold for values in cosines)
                probabilities, _ = DictionaryModel(own[fit], clean.labels[fit], other, count, rng)(
                    held_out
                )
                trials.append((probabilities, layer, parts, threshold, own, other, count))
        probabilities, layer, parts, threshold, own, other, count = max(
            trials, key=lambda trial: np.mean(trial[0].argmax(axis=1) == truth)
        )
        model, head = DictionaryModel(own, clean.labels, other, count, rng), self._dense_head(None)
        trial_head = _logistic(head.C, clean.pooled[fit], clean.labels[fit])
        dense = trial_head.predict_proba(painted.pooled[checked])
        switch = max(
            np.linspace(0, 1, 21),
            key=lambda value: np.mean(
                unless_unsure(dense, probabilities, value).argmax(axis=1) == truth
            ),
        )
        print(f"{name}: {layer=}, {threshold=}, {count=}, {switch=}", flush=True)

        def judge(_: Array, features: list[Array]) -> Any:
            alone, maps = model(parts.cosines(features[layer]) > threshold)
            both = unless_unsure(head.predict_proba(_pool(features)), alone, switch)
            return {name: (alone, maps), f"Dense head + {name}": (both, None)}

        return judge

    def _net(self, recipe: str) -> ck.CompositionalNet:
        names = self.train.class_names
        return ck.compositional_net(
            self.base, len(names), recipe=recipe, preprocess="raw", class_names=names, seed=0
        )

    def _dense_head(self, augmentation: str | None) -> LogisticRegression:
        """Fit pooling and one dense layer, with the penalty that is best on occluded validation."""
        parts = [self._features(kind) for kind in dict.fromkeys((None, augmentation))]
        x, y, held_out = (
            np.concatenate([getattr(p, key) for p in parts])
            for key in ("pooled", "labels", "held_out")
        )
        painted = self._features("cut_paste")
        validation = painted.pooled[painted.held_out], painted.labels[painted.held_out]
        best = max(
            PENALTIES, key=lambda c: _logistic(c, x[~held_out], y[~held_out]).score(*validation)
        )
        return _logistic(best, x, y)

    @functools.cache  # noqa: B019
    def _features(self, augmentation: str | None) -> Features:
        batches = self.train.dataset(self.size, 16)
        count = len(batches) * (-(-self.copies // len(self.train)) if augmentation else 1)
        if augmentation == "cut_out":
            batches = ck.data.with_cut_out(batches.repeat(), 70 * self.size[0] // 224, seed=0)
        elif augmentation == "cut_paste":
            batches = ck.data.with_cut_paste(
                batches.repeat(), self.occluders, probability=1, seed=0
            )
        store = FeatureStore(
            self.extract, 2, self.out / f"train-{augmentation or 'clean'}.features"
        )
        for images, _ in batches.take(count):
            store.extend(images.numpy())
        rows = np.arange(len(store)) % len(self.train)
        return Features(store, self.train.labels[rows], rows % 5 == 0)


def _pool(features: list[Array]) -> Array:
    return features[1].mean(axis=(1, 2), dtype="float32")


def _logistic(penalty: float, x: Array, y: Array) -> LogisticRegression:
    return LogisticRegression(C=penalty, max_iter=1000).fit(x, y)
