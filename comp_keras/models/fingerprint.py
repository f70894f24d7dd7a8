"""A record of the images that a model was trained on, so that they are recognised in a test set.

An image is known by its decoded pixels, so it may be renamed, or saved again without loss. The
record holds neither names nor pixels. It is a text of 8 bytes of SHA-256 per image, sorted and in
Base64, and is part of the saved format. Models of formats 4 and 5 hold hashes of the files' bytes.
"""

import base64
import contextlib
import functools
import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from comp_keras.core.aliases import Array, PathLike
from comp_keras.core.sequences import batched
from comp_keras.data.images import read_image

_HASH_BYTES = 8
MAX_FILES = 200_000  # This limit keeps the record near 2 MB. Beyond it, a random sample is kept.


class TrainingImages:
    """Tells which images a fingerprint knows."""

    def __init__(self, fingerprint: str) -> None:
        joined = base64.b64decode(fingerprint)
        starts = range(0, len(joined), _HASH_BYTES)
        self.hashes = {joined[start : start + _HASH_BYTES] for start in starts}

    def knows(self, path: PathLike, pixels: Array | None = None) -> bool:
        """Pass the file's `pixels` if they are decoded already."""
        if not self.hashes:
            return False
        if (_image_hash(path) if pixels is None else _pixel_hash(pixels)) in self.hashes:
            return True
        with contextlib.suppress(OSError), Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()[:_HASH_BYTES] in self.hashes
        return False


def with_files(fingerprint: str, paths: Iterable[PathLike]) -> str:
    """Return a fingerprint that also knows the images of these files."""
    hashes = TrainingImages(fingerprint).hashes
    with ThreadPoolExecutor(2) as pool:
        for batch in batched(dict.fromkeys(paths), 256):
            hashes.update(filter(None, pool.map(_image_hash, batch)))
    return base64.b64encode(b"".join(sorted(hashes)[:MAX_FILES])).decode()


def _image_hash(path: PathLike) -> bytes | None:
    try:
        status = (path := Path(path).absolute()).stat()
        return _decoded_hash(path, status.st_size, status.st_mtime_ns)
    except (OSError, ValueError):  # It is not trained on either. Whoever needs it reports that.
        return None


@functools.lru_cache(MAX_FILES)
def _decoded_hash(path: Path, *version: int) -> bytes:
    """Decode each `version` of a file once, however often `fit` is called."""
    return _pixel_hash(read_image(path))


def _pixel_hash(pixels: Array) -> bytes:
    digest = hashlib.sha256(b"%d %d " % pixels.shape[:2])
    digest.update(np.ascontiguousarray(pixels).data)
    return digest.digest()[:_HASH_BYTES]
