import numpy as np
import pytest
from numpy.testing import assert_allclose

from comp_keras.compnet import adapt
from comp_keras.compnet.auto.tuning import Scored, fit_temperatures
from tests.helpers import small_net, stripes


def test_planted_temperatures_are_found():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(2, 20000, 3))
    labels = (1.5 * scores[0] + 2 * scores[1] + rng.gumbel(size=(20000, 3))).argmax(axis=1)
    assert_allclose(
        fit_temperatures([Scored(x, labels) for x in scores], 20000)[0], [1.5, 2], rtol=0.07
    )


@pytest.mark.parametrize(("given", "expected"), [(None, [3, 5]), (7, [7, 7])])
def test_heads_get_the_fitted_temperatures_unless_one_is_given(given, expected, monkeypatch):
    monkeypatch.setattr(adapt, "fit_temperatures", lambda *_: ([3, 5], 0))
    model = small_net(temperature=given)
    model.adapt(*stripes(4), verbose=0)
    assert [float(head.temperature) for head in model.heads] == expected
