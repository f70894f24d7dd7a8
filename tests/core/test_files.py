import errno
import os

import pytest

from comp_keras.core.files import named_write_errors


@pytest.mark.parametrize(
    ("number", "remedy"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EACCES, "Get the permission"),
        (errno.ENOENT, "Make its folder"),
        (errno.EROFS, "Choose another place"),
    ],
)
def test_the_remedy_fits_the_cause(number, remedy):
    message = rf"model.keras \({os.strerror(number)}\)\. {remedy}"
    with pytest.raises(OSError, match=message), named_write_errors("model.keras"):
        raise OSError(number, os.strerror(number))
