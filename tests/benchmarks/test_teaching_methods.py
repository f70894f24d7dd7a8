"""The methods that the teaching benchmarks compare."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import comp_keras as ck
from benchmarks.papers.teaching_methods import METHODS, prepare_method, with_objects_on_black
from tests.helpers import NAMES, small_classifier, two_object_scenes

SCENES = ck.data.Scenes(*two_object_scenes(12)[0].values(), NAMES)


def test_augmented_batches_are_half_scenes_and_half_their_objects():
    images, labels = next(iter(with_objects_on_black(SCENES.dataset(12))))
    assert_array_equal(images[:12], SCENES.images)
    for row, label in enumerate(np.argmax(labels[12:], axis=1)):
        assert_array_equal(
            images[12 + row], SCENES.images[row] * SCENES.class_mask(row, label)[..., None]
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_each_method_learns(name):
    model, batches = prepare_method(name, lambda: small_classifier(None), SCENES.dataset(12))
    losses = model.fit(batches, epochs=5, shuffle=False, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert isinstance(model, ck.TaughtModel) != name.startswith("BASELINE")
    assert bool(getattr(model, "swap_share", 0)) == (name == "DEFAULT")
