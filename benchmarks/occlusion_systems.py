"""The systems that the occlusion benchmark compares, all on one backbone."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks import dense_head, tdapnet
from benchmarks.dictionary_model import DictionaryModel, PartDictionary, unless_unsure
from benchmarks.feature_cache import FeatureCache
from benchmarks.linear_probe import LinearProbe, Pooled, join, pool, tuned_probe
from benchmarks.occlusion_scenarios import Scenario
from comp_keras.backbones.tokens import TokensToMap
from comp_keras.backbones.vgg import VGG16
from comp_keras.compnet import inference
from comp_keras.compnet.auto.augment import augmented_images
from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.clustering import directions, fit_vmf_mixture, seed_centers
from comp_keras.compnet.examples import Example, ImageFormat, TrainingSubset, select_training_subset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import view_of_class
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced
from comp_keras.data.occluders import cut_out
from comp_keras.data.resizing import resize_array

# Maps images to each row's outputs: `probabilities`, and whatever else `explain` would give.
System = Callable[[Array], dict[str, dict[str, Array]]]

Summary = Callable[[list[Array]], list[Array]]  # Turns maps into the rows that a baseline takes.

CLEAN, CUT_PASTE, CUT_OUT = "clean", "cut_paste", "cut_out"  # The kinds of training pictures.
NO_BACKGROUNDS = "-no-backgrounds"
FINE_TUNING_RATE, BATCH_SIZE = 1e-4, 16


class Systems:
    """Trains each system. CutPaste gives a baseline the very copies that `"auto"` paints."""

    def __init__(
        self,
        backbone: str,
        scenario: Scenario,
        out: Path,
        cache: Path,
        bfloat16: bool = False,
        seed: int = 0,
    ) -> None:
        self.scenario, self.out, self.seed = scenario, out, seed
        # VGG16 takes any size, so that `"reference"` keeps the aspect ratio as its authors do.
        self.base = ck.pretrained(backbone, image_size=None if backbone == VGG16 else scenario.size)
        taps = self._net("auto").backbone
        is_transformer = len(taps.outputs) == 1
        if is_transformer:  # Its class token is the probe's second choice.
            maps = taps.outputs[0]
            class_token = TokensToMap(1, 1)(taps.layers[-1].input)
            taps = keras.Model(taps.inputs[0], [maps, class_token])
        self.features = FeatureCache(taps, cache, is_transformer, bfloat16)

    def compositional(
        self, name: str, recipe: str, suffix: str = "", epochs: int | None = None
    ) -> System:
        """Give the model's row. The published recipes add one for each of their heads alone.

        The model is kept in a file, whose name ends in `suffix`. With `NO_BACKGROUNDS` as that, it
        is trained without them.
        """
        if not (path := self.out / f"{recipe}{suffix}.keras").exists():
            model = self._net(recipe)
            with self.features.serving_adapt():
                model.fit(
                    self._dataset(model.keep_aspect_ratio),
                    backgrounds=None if suffix == NO_BACKGROUNDS else self.scenario.backgrounds,
                    cache_features=True,
                    epochs=model.recipe.epochs if epochs is None else epochs,
                    verbose=2,
                )
            model.save(path.with_suffix(".draft.keras"))
            path.with_suffix(".draft.keras").replace(path)
        return self.saved(name, keras.saving.load_model(path), recipe in ("paper", "reference"))

    def saved(self, name: str, model: ck.CompositionalNet, heads_alone: bool = False) -> System:
        print(name, model.fitted_settings, flush=True)
        inpaint = traced(model.inpaint, reduce_retracing=True)

        @traced(reduce_retracing=True)
        def answer(features: list[Array], thin: Any) -> Any:
            rows = {
                name: inference.describe(model.sublayers, features, model.classify(features), thin)
            }
            if thin is not None:
                rows[name]["inpainted"] = tf.reduce_any(thin > 0, axis=(1, 2))
            heads = zip((16, 32), model.heads, features, strict=True) if heads_alone else ()
            for stride, head, maps in heads:
                head_scores = head.score(maps)
                rows[f"{name}, stride {stride}"] = {
                    "probabilities": tf.nn.softmax(head.temperature * head_scores.scores),
                    "occlusion": view_of_class(head_scores).occlusion,
                }
            return rows

        def system(images: Array) -> Any:
            images, thin = inpaint(images)
            features = self.features(images)[: len(model.heads)]
            return keras.tree.map_structure(np.asarray, answer(features, thin))

        return system

    def probe(self, name: str, augmentation: str = CLEAN) -> System:
        probe = self._probe(augmentation)
        print(f"{name}: columns {probe.columns}, penalty {probe.penalty}", flush=True)
        return lambda images: {name: {"probabilities": probe(pool(self.features(images)))}}

    def dense_head(self, name: str, augmentation: str = CLEAN) -> System:
        """Give VGG16's dense head, and a regression that first scales each position as we do."""
        data, validation = self._tuning_data(augmentation, dense_head.flatten)
        heads = {
            name: dense_head.tuned_dense_head(data, validation),
            f"{name}, unit vectors": dense_head.tuned_regression(data, validation, dense_head.UNIT)[
                0
            ],
        }
        return lambda images: {
            row: {"probabilities": head(dense_head.flatten(self.features(images)))}
            for row, head in heads.items()
        }

    def fine_tuned(self, name: str) -> System:
        """Train all convolutions for one pass over images and copies, from a probe on those."""
        keras.utils.set_random_seed(0)
        data = join([self._pooled(CLEAN), self._pooled(CUT_PASTE)])
        probe, dense = LinearProbe(data, [1], 0.01), keras.layers.Dense(data.labels.max() + 1)
        base = keras.models.clone_model(self.base)
        base.set_weights(self.base.get_weights())
        for layer in base.layers:  # Batches of 16 painted images give poor statistics.
            layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
        model = keras.Sequential([base, keras.layers.GlobalAveragePooling2D(), dense])
        kernel = probe.regression.coef_.T / probe.spreads[0]
        dense.set_weights([kernel, probe.regression.intercept_ - probe.centers[0] @ kernel])
        steps = -(-len(data.labels) // BATCH_SIZE)
        rate = keras.optimizers.schedules.CosineDecay(FINE_TUNING_RATE, steps)
        model.compile(keras.optimizers.Adam(rate), keras.losses.SparseCategoricalCrossentropy(True))
        streams = [self._batches(kind) for kind in (CLEAN, CUT_PASTE)]
        is_copy = np.arange(steps) >= len(self.scenario.train) / BATCH_SIZE
        for stream in np.random.default_rng(0).permutation(is_copy.astype(int)):
            model.train_on_batch(*next(streams[stream])[:2])
        return lambda images: {
            name: {"probabilities": tf.nn.softmax(model.predict_on_batch(images)).numpy()}
        }

    def dictionary(self, name: str) -> System:
        """Give CoD and probe+CoD, with layer, threshold, viewpoints and switch from validation."""
        rng, clean, painted = np.random.default_rng(0), self._pooled(CLEAN), self._pooled(CUT_PASTE)
        photos = [image for image in self.scenario.backgrounds if image.shape[-1] == 3]
        backgrounds = self.features(
            [resize_array(image, self.scenario.size) for image in photos[:: 1 + len(photos) // 64]]
        )
        checked = painted.held_out & (np.cumsum(painted.held_out) <= 500)
        truth, fit, trials = painted.labels[checked], ~clean.held_out, []
        for layer in (0, 1):
            maps = self._maps(CLEAN, layer, np.ones_like(fit))
            parts = PartDictionary(maps, 256, rng)
            groups = maps, backgrounds[layer], self._maps(CUT_PASTE, layer, checked)
            cosines = [parts.cosines(group) for group in groups]
            for threshold, count in itertools.product((0.3, 0.45, 0.6), (1, 4)):
                own, other, held_out = (values > threshold for values in cosines)
                trial = DictionaryModel(own[fit], clean.labels[fit], other, count, rng)
                trials.append((trial(held_out)[0], layer, parts, threshold, own, other, count))
        probabilities, layer, parts, threshold, own, other, count = max(
            trials, key=lambda trial: np.mean(trial[0].argmax(axis=1) == truth)
        )
        model, probe = DictionaryModel(own, clean.labels, other, count, rng), self._probe(CLEAN)
        trial_probe = LinearProbe(clean.where(fit), probe.columns, probe.penalty)
        linear = trial_probe(painted.where(checked).means)
        switch = max(
            np.linspace(0, 1, 21),
            key=lambda value: np.mean(
                unless_unsure(linear, probabilities, value).argmax(axis=1) == truth
            ),
        )
        print(f"{name}: {layer=}, {threshold=}, {count=}, {switch=}", flush=True)

        def system(images: Array) -> Any:
            features = self.features(images)
            alone, maps = model(parts.cosines(features[layer]) > threshold)
            both = unless_unsure(probe(pool(features)), alone, switch)
            return {
                name: {"probabilities": alone, "occlusion": maps},
                f"Probe + {name}": {"probabilities": both},
            }

        return system

    def tdapnet(self, name: str) -> System:
        """Give TDAPNet on a ResNet, trained on clean images as published, and with CutPaste."""
        keras.utils.set_random_seed(0)
        rng, stem = np.random.default_rng(0), self.base.get_layer("relu1").output
        taps = [self.base.get_layer(layer).output for layer in self._net("auto").layer_names]
        first_stage, later_layers = keras.Model(self.base.input, stem), keras.Model(stem, taps)
        maps = self._maps(CLEAN, 0, np.ones(len(self.scenario.train), bool))
        vectors = directions(rng.choice(maps.reshape(-1, maps.shape[-1]), 20_000), np.float32(0))
        kernels = fit_vmf_mixture(vectors, seed_centers(vectors, 512, rng), 30).centers

        @traced(reduce_retracing=True)
        def second_pass(images: Array, first: Array) -> Any:
            return tdapnet.look_twice(first_stage(images), first, later_layers, kernels)

        def look(images: Array) -> Any:
            return second_pass(images, self.features(images)[0])

        heads, seen = {}, []
        for row, kind in ((name, CLEAN), (f"{name}, CutPaste", CUT_PASTE)):
            seen += [(*look(images), labels) for images, labels, _ in self._batches(kind)]
            heads[row] = tdapnet.fit_prototype_head(*map(np.concatenate, zip(*seen, strict=True)))

        def system(images: Array) -> Any:
            looked = look(images)
            return {
                row: {"probabilities": tf.nn.softmax(head(looked)).numpy()}
                for row, head in heads.items()
            }

        return system

    def _net(self, recipe: str) -> ck.CompositionalNet:
        names = self.scenario.train.class_names
        options = {"preprocess": "raw", "image_size": self.scenario.size, "class_names": names}
        return ck.compositional_net(self.base, len(names), recipe=recipe, seed=self.seed, **options)

    def _dataset(self, keep_aspect_ratio: bool = False) -> tf.data.Dataset:
        tf.random.set_seed(None)  # So that the order is that of `comp-keras train`.
        options = {"shuffle": True, "seed": self.seed, "keep_aspect_ratio": keep_aspect_ratio}
        return self.scenario.train.dataset(self.scenario.size, BATCH_SIZE, **options)

    @functools.cache  # noqa: B019
    def _probe(self, augmentation: str) -> LinearProbe:
        if augmentation == CLEAN:  # It is tuned for clean images, as a user's would be.
            return tuned_probe(data := self._pooled(CLEAN), data.where(data.held_out))
        return tuned_probe(*self._tuning_data(augmentation, pool))

    def _tuning_data(self, augmentation: str, summary: Summary) -> tuple[Pooled, Pooled]:
        """Return a baseline's training data, and what it is tuned on, as `"auto"` is.

        That is the held-out images and their CutPaste copies.
        """
        data = join([self._pooled(kind, summary) for kind in dict.fromkeys((CLEAN, augmentation))])
        checked = (self._pooled(kind, summary) for kind in (CLEAN, CUT_PASTE))
        return data, join([part.where(part.held_out) for part in checked])

    @functools.cache  # noqa: B019
    def _pooled(self, kind: str, summary: Summary = pool) -> Pooled:
        batches = self._batches(kind)
        return join([Pooled(summary(self.features(images)), *rest) for images, *rest in batches])

    def _maps(self, kind: str, layer: int, chosen: Array) -> Array:
        """Return one layer's maps of those training pictures that (N,) booleans mark."""
        marks = np.split(chosen, range(BATCH_SIZE, len(chosen), BATCH_SIZE))
        pairs = zip(self._batches(kind), marks, strict=True)
        return np.concatenate([self.features(batch[0])[layer][rows] for batch, rows in pairs])

    def _batches(self, kind: str) -> Iterator[tuple[Array, Array, Array]]:
        """Yield one kind of training pictures, their labels, and which of them are held out."""

        def batches() -> Iterator[tuple[Array, Array, Array]]:
            pictures = self._pictures(kind)
            while batch := list(itertools.islice(pictures, BATCH_SIZE)):
                rows = [(image, source.label, source.held_out) for image, source in batch]
                yield tuple(map(np.array, zip(*rows, strict=True)))

        return read_ahead(batches())

    def _pictures(self, kind: str) -> Iterator[tuple[Array, Example]]:
        subset, recipe, rng = self._subset, self._net("auto").recipe, np.random.default_rng(0)
        size = self.scenario.size
        if kind == CLEAN:
            images = (image for batch, _ in self._dataset() for image in batch.numpy())
            return zip(images, subset.clean, strict=True)
        if kind == CUT_OUT:
            side, rows = 70 * size[0] // 224, np.arange(recipe.occluded_copies) % len(subset.pixels)
            return (
                (
                    cut_out(subset.pixels.read(row, 0), rng.integers(size), side),
                    subset.with_pixels[row],
                )
                for row in rows
            )
        backgrounds, image_format = self.scenario.backgrounds, ImageFormat((*size, 3), (0, 255))
        copies = augmented_images(subset, backgrounds, image_format, {}, recipe, Progress())
        return ((copy.image, copy.source) for copy in copies)

    @functools.cached_property
    def _subset(self) -> TrainingSubset:
        no_features = FeatureStore(lambda images: [images[:, :1, :1]], 1)
        names, count = self.scenario.train.class_names, self._net("auto").recipe.occluded_copies
        batches = read_batches(self._dataset())
        return select_training_subset(batches, no_features, names, count, self.seed)
