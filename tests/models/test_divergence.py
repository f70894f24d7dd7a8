import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_array_equal

import comp_keras as ck
from tests.helpers import stripes, tiny_classifier, tiny_net, with_masks

IMAGES, LABELS = stripes(4, (16, 16))


@pytest.mark.parametrize(("rate", "batch_size"), [(1e30, 12), (50.0, 2)])
def test_a_run_that_diverges_keeps_its_last_good_epoch(rate, batch_size):
    base, seen = tiny_classifier(layers.BatchNormalization(), activation=None), []
    taught = ck.teach_compositionality(base)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch: rate if epoch == 2 else 1e-3),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(base.get_weights())),
    ]
    options = {"batch_size": batch_size, "callbacks": callbacks, "verbose": 0}
    with pytest.raises(ValueError, match=r"diverged in epoch 3.*of epoch 2.*learning rate"):
        taught.fit(with_masks(IMAGES), LABELS, epochs=9, **options)
    assert len(seen) == 2  # A checkpoint would not have saved the third.
    keras.tree.map_structure(assert_array_equal, base.get_weights(), seen[-1])
    assert np.isfinite(taught.fit(with_masks(IMAGES), LABELS, **options).history["loss"][0])


def test_a_compositional_net_stays_adapted():
    model = tiny_net()
    model.adapt(IMAGES, LABELS, verbose=0)
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"the loss became nan.*before that epoch"):
        model.fit(IMAGES, LABELS, sample_weight=np.full(12, np.nan), verbose=0)
    keras.tree.map_structure(assert_array_equal, model.get_weights(), before)
    assert all(np.isfinite(variable).all() for variable in model.optimizer.variables)
