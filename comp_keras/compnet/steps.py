"""What the progress bar calls the steps of `adapt`, and a first guess of how long each takes."""

import math
from collections.abc import Sequence

from comp_keras.compnet.amodal.probe_training import heap_count
from comp_keras.compnet.auto.augment import augmented_count
from comp_keras.compnet.auto.refine import TRAINED_POSITIONS
from comp_keras.compnet.examples import MAX_IMAGES_PER_CLASS, MOST_BACKGROUNDS
from comp_keras.compnet.recipe import Recipe
from comp_keras.core.aliases import Shape
from comp_keras.core.progress import Step

READING = "Reading the images"
FENCES = "Checking for fences"
MASKS = "Finding the objects' masks"
BACKGROUNDS = "Reading the backgrounds"
PAINTING = "Painting occluders"
CLUSTERING = "Finding the parts"
VALIDATION_FIT = "Making a trial model"
FINAL_FIT = "Learning the classes"
CALIBRATING = "Checking the model"
ORDER = "Learning what is in front"

# These were measured with ResNet-18 on two cores. The bar corrects them as the steps finish.
_IMAGE_SECONDS = 0.03  # One image through the backbone.
_POSITION_SECONDS = 8e-6  # One training step of a head on one position, without the classes' part.
_CLASSES_TO_DOUBLE = 60  # With this many classes, such a step takes twice as long.
_CLUSTERING = 1500  # In the examples that a head could train on in the same time.
_USUAL_GRID = (14, 14)
_CROPS_PER_HEAP = 5  # With the time that composing the heap takes.


def planned_steps(
    recipe: Recipe, images: int, num_classes: int, grids: Sequence[Shape | None], has_boxes: bool
) -> list[Step]:
    """List the steps for that many training images, and for heads with those grids if known."""
    images = min(images, MAX_IMAGES_PER_CLASS * num_classes)
    positions = [math.prod(grid or _USUAL_GRID) for grid in grids]

    def on_backbone(title: str, count: float) -> Step:
        return Step(title, count * _IMAGE_SECONDS, "backbone")

    def on_head(title: str, examples: float, cells: int) -> Step:
        seconds = examples * cells * _POSITION_SECONDS * (1 + num_classes / _CLASSES_TO_DOUBLE)
        return Step(title, seconds, "heads")

    copies = augmented_count(recipe, images)
    steps = [
        on_backbone(READING, images),
        Step(FENCES, 0.01 * min(images, 500) * bool(recipe.thin_occluder_steps), FENCES),
        Step(MASKS, 0.02 * images * has_boxes, MASKS),
        on_backbone(BACKGROUNDS, min(images, MOST_BACKGROUNDS)),
        on_backbone(PAINTING, 1.2 * copies),
    ]
    for cells in positions:
        trained = min(1, TRAINED_POSITIONS / cells)
        fit = 2 * images + recipe.refinement_epochs * (images + copies) * trained
        if recipe.is_validated:
            steps.append(on_head(CLUSTERING, _CLUSTERING, cells))
            steps.append(on_head(VALIDATION_FIT, 0.8 * fit, cells))
            steps.append(on_head(FINAL_FIT, fit, cells))
        else:
            steps.append(on_head(FINAL_FIT, fit + 10 * _CLUSTERING, cells))
    steps.append(on_head(CALIBRATING, (images + copies) * recipe.calibrated, sum(positions)))
    heaps = heap_count(recipe.occluded_copies, images) * has_boxes
    steps.append(on_backbone(ORDER, _CROPS_PER_HEAP * heaps))
    return [step for step in steps if step.seconds]
