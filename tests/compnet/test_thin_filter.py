import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from comp_keras.compnet.auto.thin_filter import ThinFilter, colour_spread, edge_strength, fill


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_cues_match_loops_over_pixels(channels):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (2, 64, 96, channels)).astype("float32")
    x[0, ::4] = 0.3
    spread, edges = np.asarray(colour_spread(x)), np.asarray(edge_strength(x))
    steps = np.floor(4 * (x[..., :3] + 1))
    for image, row, column in rng.integers((0, 1, 1), (2, 63, 95), (30, 3)):
        alike = (steps[image] == steps[image, row, column]).all(axis=-1)
        shares = alike.reshape(2, 32, 3, 32).mean(axis=(1, 3)) + 0.003
        expected = np.add([np.log(shares).mean(), np.log(shares.mean())], 3.6)
        assert_allclose(spread[image, row, column], expected, atol=1e-4)
        near = x[image, row - 1 : row + 2, column - 1 : column + 2]
        change = np.mean(abs(near[1, 2] - near[1, 0]) + abs(near[2, 1] - near[0, 1]))
        assert_allclose(edges[image, row, column], np.log(change + 1 / 64) + 2, atol=1e-4)


def test_holes_take_the_colours_around_them_and_the_rest_stays():
    ramp = np.tile(np.linspace(0, 100, 75, dtype="float32")[:, None], (1, 50, 1, 3))
    holes = np.zeros((1, 50, 75, 1), "float32")
    holes[:, 10:16], holes[:, :, 30:34] = 1, 1
    filled = np.asarray(fill(np.where(holes, 255, ramp), holes))
    assert_array_equal(filled * (1 - holes), ramp * (1 - holes))
    assert np.abs(filled - ramp).max() < 5
    assert np.isfinite(fill(ramp, np.ones_like(holes))).all()


def test_an_untrained_filter_changes_nothing():
    images = np.random.default_rng(0).uniform(0, 255, (2, 100, 130, 3)).astype("float32")
    mended, found = ThinFilter(3, 128)(images)
    assert_array_equal(mended, images)
    assert_array_equal(found, np.zeros((2, 100, 130)))
