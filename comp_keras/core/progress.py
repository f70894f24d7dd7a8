"""Progress bars on standard error."""

import dataclasses
import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Progress:
    """Makes progress bars, which stay hidden unless `verbose`."""

    verbose: bool = False

    def __call__(self, steps: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
        """Return a bar that yields `steps`, or for None one to `update` by hand."""
        line = None if sys.stderr.isatty() else 0  # Nested bars would put escape codes in a log.
        return tqdm(steps, title, disable=not self.verbose, mininterval=1, position=line, **options)
