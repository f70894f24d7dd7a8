import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose

from comp_keras.layers import MaskReapply


@pytest.mark.parametrize("seed", range(5))
def test_the_mask_is_area_averaged_at_any_ratio(seed):
    rng = np.random.default_rng(seed)
    rows, columns, height, width = rng.integers(1, 12, 4)
    mask, features = rng.random((2, height, width)) > 0.5, rng.normal(size=(2, rows, columns, 3))
    fine = mask.repeat(rows, axis=1).repeat(columns, axis=2)
    shrunk = fine.reshape(2, rows, height, columns, width).mean(axis=(2, 4))
    assert_allclose(MaskReapply()(features, mask), features * shrunk[..., None], atol=1e-5)
    assert_allclose(MaskReapply()([features, mask]), features * shrunk[..., None], atol=1e-5)


@pytest.mark.parametrize("seed", range(10))
def test_any_marks_exactly_the_cells_that_touch_the_mask(seed):
    rng = np.random.default_rng(seed)
    rows, columns, height, width = rng.integers(1, 30, 4)
    mask = rng.random((2, height, width)) > 0.9
    fine = mask.repeat(rows, axis=1).repeat(columns, axis=2)
    touched = fine.reshape(2, rows, height, columns, width).any(axis=(2, 4))
    layer = MaskReapply.from_config(MaskReapply("any").get_config())
    assert_allclose(layer(np.ones((2, rows, columns, 1)), mask)[..., 0], touched)


def test_works_in_a_saved_model_with_free_sizes(tmp_path):
    features, mask = keras.Input((None, None, 2)), keras.Input((None, None))
    masked = keras.layers.GlobalAveragePooling2D()(MaskReapply()(features, mask))
    keras.Model([features, mask], masked).save(tmp_path / "m.keras")
    model = keras.saving.load_model(tmp_path / "m.keras")
    assert_allclose(model.predict([np.ones((1, 2, 2, 2)), np.eye(4)[None]], verbose=0), 0.25)


def test_a_mask_with_channels_is_refused():
    with pytest.raises(ValueError, match="batch, H, W"):
        MaskReapply()(np.ones((1, 2, 2, 1)), np.ones((1, 4, 4, 3)))
