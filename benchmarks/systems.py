"""The systems that the tests on class folders compare, all on one backbone."""

import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import comp_keras as ck
from benchmarks.feature_cache import FeatureCache
from benchmarks.linear_probe import LinearProbe, Pooled, join, pool, tuned_probe
from benchmarks.scenarios import Scenario
from comp_keras.backbones.tokens import TokensToMap
from comp_keras.backbones.vgg import VGG16
from comp_keras.compnet import inference
from comp_keras.compnet.auto.augment import augmented_images
from comp_keras.compnet.batches import read_batches
from comp_keras.compnet.examples import Example, ImageFormat, TrainingSubset, select_training_subset
from comp_keras.compnet.feature_store import FeatureStore
from comp_keras.compnet.head import view_of_class
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress
from comp_keras.core.sequences import read_ahead
from comp_keras.core.tensors import traced
from comp_keras.data.occluders import cut_out

# Maps images to each row's outputs: `probabilities`, and whatever else `explain` would give.
System = Callable[[Array], dict[str, dict[str, Array]]]

Summary = Callable[[list[Array]], list[Array]]  # Turns maps into the rows that a baseline takes.

CLEAN, CUT_PASTE, CUT_OUT = "clean", "cut_paste", "cut_out"  # The kinds of training pictures.
NO_BACKGROUNDS = "-no-backgrounds"
BATCH_SIZE = 16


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
            model.save(path)
        return self.saved(name, keras.saving.load_model(path), recipe in ("paper", "reference"))

    def saved(self, name: str, model: ck.CompositionalNet, heads_alone: bool = False) -> System:
        print(name, model.fitted_settings, flush=True)
        inpaint = traced(model.inpaint, reduce_retracing=True)

        @traced(reduce_retracing=True)
        def answer(features: list[Array], thin: Any) -> Any:
            rows = {
                name: inference.describe(model.sublayers, features, model.classify(features), thin)
            }
            heads = zip((16, 32), model.heads, features, strict=False) if heads_alone else ()
            for stride, head, maps in heads:
                head_scores = head.score(maps)
                rows[f"{name}, stride {stride}"] = {
                    "probabilities": tf.nn.softmax(head.temperature * head_scores.scores),
                    "occlusion": view_of_class(head_scores).occlusion,
                }
            return rows

        def system(images: Array) -> Any:
            images, thin = inpaint(images)
            features = self.features(images)[: len(model.backbone.outputs)]
            return keras.tree.map_structure(np.asarray, answer(features, thin))

        return system

    def probe(self, name: str, augmentation: str = CLEAN) -> System:
        probe = self._probe(augmentation)
        print(f"{name}: columns {probe.columns}, penalty {probe.penalty}", flush=True)
        return lambda images: {name: {"probabilities": probe(pool(self.features(images)))}}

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
        return tuned_probe(*self.tuning_data(augmentation, pool))

    def tuning_data(self, augmentation: str, summary: Summary) -> tuple[Pooled, Pooled]:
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
