"""Our median filter and cut-out give what TensorFlow Addons gave. See the fixtures' README."""

import numpy as np
from numpy.testing import assert_array_equal

from comp_keras.data.occluders import cut_out
from comp_keras.evaluation.plots import median_filter
from tests.helpers import FIXTURES

RECORDED = FIXTURES / "tensorflow_addons.npz"


def test_the_median_filter_matches_tensorflow_addons():
    recorded = np.load(RECORDED)
    assert_array_equal(median_filter(recorded["scores"]), recorded["median"])


def test_cut_out_matches_tensorflow_addons():
    recorded = np.load(RECORDED)
    erased = [cut_out(recorded["image"], centre, 10) for centre in recorded["centres"].tolist()]
    assert_array_equal(erased, recorded["erased"])
