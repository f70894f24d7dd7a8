import pytest

from comp_keras.compnet.recipe import RECIPES
from tests.helpers import SMALL


@pytest.fixture(scope="module", autouse=True)
def _small_recipes():
    """No flag sets the number of kernels or of occluded copies, so the recipes are shrunk here."""
    with pytest.MonkeyPatch.context() as patch:
        for name, settings in SMALL.items():
            for setting, value in settings.items():
                patch.setitem(RECIPES[name], setting, value)
        yield
