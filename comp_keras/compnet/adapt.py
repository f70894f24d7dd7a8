"""The steps of `adapt`: first those of the paper, and then the same with our additions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from comp_keras.compnet import steps
from comp_keras.compnet.amodal.probe_training import ProbeTrainer, heap_count
from comp_keras.compnet.amodal.segmentation_head import fit_class_masks
from comp_keras.compnet.auto.augment import add_augmented_images, augmented_images
from comp_keras.compnet.auto.calibration import HeadOutputs, calibrate
from comp_keras.compnet.auto.linear_term import fit_linear_term
from comp_keras.compnet.auto.pooling import MARGIN_DISCOUNT, NEIGHBOUR_DISCOUNT
from comp_keras.compnet.auto.refine import PRIOR_MARGIN, refine
from comp_keras.compnet.auto.thin_fitting import fit_thin_filter
from comp_keras.compnet.auto.tuning import Split, fit_temperatures, score_examples, split_examples
from comp_keras.compnet.auto.validation import Validation, tuned_probe, validate
from comp_keras.compnet.auto.votes import fit_prototypes
from comp_keras.compnet.examples import (
    CLEAN,
    Example,
    FeatureDataset,
    ImageFormat,
    TrainingSubset,
    add_backgrounds,
    enough_to_pool,
    mean_features,
)
from comp_keras.compnet.head import CompositionalHead, copy_head
from comp_keras.compnet.inference import Sublayers
from comp_keras.compnet.initialize import Initializer
from comp_keras.compnet.packing import round_mixtures
from comp_keras.compnet.recipe import Recipe
from comp_keras.compnet.stored_outputs import run_heads
from comp_keras.core.aliases import Array
from comp_keras.core.progress import Progress


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """One run of `adapt`, with what all of its steps need."""

    sublayers: Sublayers  # The layers whose weights are set.
    subset: TrainingSubset
    backgrounds: Sequence[Array]  # Images without the classes, and RGBA cut-outs.
    image_format: ImageFormat
    recipe: Recipe
    seed: int  # For the images that are made, so that a later run finds them in a cache.
    rng: np.random.Generator  # The source of all other randomness.
    progress: Progress

    def run(self) -> Validation | None:
        """Set all weights of the sublayers, and return what the held-out images show."""
        recipe = self.recipe
        additions = (
            recipe.is_validated,
            recipe.occluded_copies,
            recipe.refinement_epochs,
            recipe.thin_occluder_steps,
            recipe.rounded,
            self.subset.has_boxes,
        )
        if any(additions):
            return self.run_with_additions()
        self.run_as_published()
        return None

    def run_as_published(self) -> None:
        """The paper's initialisation, which is all that `"paper"` and `"reference"` do here."""
        # 1. Compute the features of background images. Those of the training images exist already.
        dataset = self._add_backgrounds(self.rng)
        viewpoints: dict[Any, Array] = {}  # As in the authors' code, the finest layer finds them.
        for layer in self.sublayers.finest_first:
            with self.progress.step(steps.FINAL_FIT):
                # 2. Cluster the features into kernels, and estimate alpha and beta from them.
                self._initializer(dataset, layer, viewpoints).initialize(dataset.clean)

    def run_with_additions(self) -> Validation | None:
        """The same two steps, with each of our additions that the recipe or the data asks for."""
        return self.learn(*self.gather_examples())

    def gather_examples(self) -> tuple[FeatureDataset, dict[int, Array]]:
        """Return the examples and backgrounds as features, and the masks of any boxes."""
        recipe, subset, progress = self.recipe, self.subset, self.progress
        thin_filter, masks = self.sublayers.thin_filter, {}
        if thin_filter is not None:
            with progress.step(steps.FENCES):
                fit_thin_filter(thin_filter, subset, self.image_format.value_range, progress)
        if subset.has_boxes:
            with progress.step(steps.MASKS):
                masks = fit_class_masks(
                    self.sublayers.segmentation_head, subset, self.rng, progress
                )

        # With a generator of their own, the backgrounds do not depend on the training images.
        dataset = self._add_backgrounds(np.random.default_rng(self.seed))
        dataset = dataclasses.replace(dataset, augmented=subset.difficult)
        if recipe.occluded_copies:
            with progress.step(steps.PAINTING):
                materials = subset, self.backgrounds, self.image_format
                images = augmented_images(*materials, masks, recipe, progress)
                dataset = add_augmented_images(dataset, images, thin_filter, self.sublayers.view)
        return dataset, masks

    def learn(self, dataset: FeatureDataset, masks: dict[int, Array]) -> Validation | None:
        """Fit the heads and all that follows them."""
        recipe, subset, rng, progress = self.recipe, self.subset, self.rng, self.progress
        sublayers, split = self.sublayers, split_examples(dataset, recipe, rng)
        validation_heads = self._fit_heads(dataset, split)
        with progress.step(steps.CALIBRATING):
            validation = self._calibrate(dataset, split, validation_heads)
        if subset.has_boxes and (heaps := heap_count(recipe.occluded_copies, len(subset.clean))):
            with progress.step(steps.ORDER):
                trainer = ProbeTrainer(
                    sublayers.probes, sublayers.segmentation_head, subset, self.image_format
                )
                # With a generator of their own, the heaps do not depend on what earlier steps drew.
                trainer.fit(masks, heaps, rng.spawn(1)[0], progress)
        if recipe.rounded:
            round_mixtures([head.mixture.mixtures for head in sublayers.heads])
        return validation

    def _fit_heads(self, dataset: FeatureDataset, split: Split) -> list[CompositionalHead]:
        """Initialise each head and refine it, and fit their temperatures.

        Each head is fitted twice. The first fit, the validation head, leaves out the held-out
        images, so its scores on them show how new images will fare. The second uses all images.
        Returns the validation heads, if calibration needs them.
        """
        recipe, step = self.recipe, self.progress.step
        # One epoch is enough to weigh the layers. Calibration needs a head like the final one.
        first_epochs = recipe.refinement_epochs if recipe.calibrated else 1
        scores, validation_heads = [], []
        for layer, head in enumerate(self.sublayers.heads):
            with step(steps.CLUSTERING):
                initializer = self._initializer(dataset, layer)
            if split.validation:
                with step(steps.VALIDATION_FIT):
                    initializer.initialize(split.clean_training)
                    if recipe.refinement_epochs:
                        self._refine(dataset, layer, split.training, first_epochs)
                    scores.append(score_examples(head, dataset.store, layer, split.validation))
                    validation_heads += [copy_head(head)] if recipe.calibrated else []
            with step(steps.FINAL_FIT):
                self._fit_on_all(initializer)

        if split.validation and recipe.temperature is None:
            temperatures, _ = fit_temperatures(scores, split.held_out_images)
            for heads in filter(None, (self.sublayers.heads, validation_heads)):
                for head, temperature in zip(heads, temperatures, strict=True):
                    head.temperature.assign(temperature)
        return validation_heads

    def _fit_on_all(self, initializer: Initializer) -> None:
        dataset = initializer.dataset
        initializer.initialize(dataset.clean)
        if epochs := self.recipe.refinement_epochs:
            self._refine(dataset, initializer.layer, dataset.examples, epochs)

    def _calibrate(
        self, dataset: FeatureDataset, split: Split, validation_heads: list[CompositionalHead]
    ) -> Validation | None:
        """Fit the layers that follow the heads, and measure the model on the held-out images."""
        sublayers, store, calibrator = self.sublayers, dataset.store, self.sublayers.calibrator
        if calibrator is None or not self.recipe.occluded_copies:
            return None
        if (pooling := sublayers.pooling) is not None:
            pooling.margin_discount.assign(MARGIN_DISCOUNT * self.subset.has_boxes)
            # Without held-out images the heads decide alone, and leave the neighbours out.
            pooling.neighbour_discount.assign(NEIGHBOUR_DISCOUNT * bool(validation_heads))
        examples = enough_to_pool(dataset.examples, sublayers.heads[0].mixture.num_classes)
        outputs = run_heads(dataclasses.replace(sublayers, votes=None), store, examples)
        if not validation_heads:
            calibrate(calibrator, outputs, None)
            return None
        self._fit_votes(split.clean_training)
        trial = dataclasses.replace(sublayers, heads=validation_heads)
        held_out = run_heads(trial, store, split.validation)
        calibrate(calibrator, outputs, held_out)
        if (term := sublayers.linear_term) is not None:
            hidden = np.asarray(calibrator.hidden_share(held_out.stats))
            depths = [head.vmf.kernels.shape[-1] for head in sublayers.heads]
            logits = fit_linear_term(term, sublayers.votes, depths, outputs, held_out, hidden)
            held_out = held_out._replace(logits=logits)
        self._fit_votes(dataset.clean)
        return self._validate(held_out, [e for e in examples if e.kind == CLEAN])

    def _fit_votes(self, examples: Sequence[Example]) -> None:
        votes, pooling = self.sublayers.votes, self.sublayers.pooling
        if votes is not None and pooling is not None:
            frame = pooling.frame(self.sublayers.view)
            fit_prototypes(votes, self.subset.store, examples, frame, self.rng)

    def _validate(self, held_out: HeadOutputs, clean: Sequence[Example]) -> Validation | None:
        def means(examples: Sequence[Example]) -> list[Array]:
            layers = range(len(self.sublayers.heads))
            return [mean_features(self.subset.store, examples, layer) for layer in layers]

        return validate(held_out, tuned_probe(means(clean), clean).logits(means(held_out.examples)))

    def _add_backgrounds(self, rng: np.random.Generator) -> FeatureDataset:
        with self.progress.step(steps.BACKGROUNDS):
            inputs = (self.subset, self.backgrounds, self.image_format, self.recipe)
            return add_backgrounds(*inputs, rng, self.progress)

    def _initializer(
        self, dataset: FeatureDataset, layer: int, viewpoints: dict[Any, Array] | None = None
    ) -> Initializer:
        head = self.sublayers.heads[layer]
        return Initializer(head, dataset, layer, self.recipe, self.rng, self.progress, viewpoints)

    def _refine(
        self, dataset: FeatureDataset, layer: int, examples: Sequence[Example], epochs: int
    ) -> None:
        head, fit_prior = self.sublayers.heads[layer], self.recipe.occlusion_prior is None
        refine(head, dataset.store, layer, examples, epochs, fit_prior, self.rng, self.progress)
        self.sublayers.prior_margin.log_odds.assign(PRIOR_MARGIN * fit_prior)
