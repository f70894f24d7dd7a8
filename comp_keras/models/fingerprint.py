"""A record of the files that a model was trained on, so that they are recognised in a test set.

A file is known by its content, so it may be renamed or moved. The record holds neither names nor
pixels. It is a text of 8 bytes of SHA-256 per file, sorted and in Base64, and is part of the saved
format.
"""

import base64
import contextlib
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from comp_keras.core.aliases import PathLike

_HASH_BYTES = 8
MAX_FILES = 200_000  # This limit keeps the record near 2 MB. Beyond it, a random sample is kept.


def with_files(fingerprint: str, paths: Iterable[PathLike]) -> str:
    """Return a fingerprint that also knows these files."""
    hashes = sorted(_decoded(fingerprint) | set(_hashes(paths)))[:MAX_FILES]
    return base64.b64encode(b"".join(hashes)).decode()


def count_known(fingerprint: str, paths: Iterable[PathLike]) -> int:
    """Count the files that a fingerprint knows."""
    known = _decoded(fingerprint)
    return sum(file_hash in known for file_hash in _hashes(paths)) if known else 0


def _decoded(fingerprint: str) -> set[bytes]:
    joined = base64.b64decode(fingerprint)
    return {joined[start : start + _HASH_BYTES] for start in range(0, len(joined), _HASH_BYTES)}


def _hashes(paths: Iterable[PathLike]) -> Iterator[bytes]:
    for path in paths:
        # A file that cannot be read is not trained on either. Whoever decodes it reports that.
        with contextlib.suppress(OSError), Path(path).open("rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()[:_HASH_BYTES]
