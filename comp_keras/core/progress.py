"""Progress bars, and the time that each step took, on standard error."""

import collections
import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm


@dataclasses.dataclass(frozen=True)
class Progress:
    """Makes progress bars, which stay hidden unless `verbose`."""

    verbose: bool = False
    seconds: dict[str, float] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(float)
    )

    @contextlib.contextmanager
    def timed(self, step: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[step] += time.perf_counter() - start

    def note(self, text: str) -> None:
        if self.verbose:
            print(text, file=sys.stderr, flush=True)

    def show_seconds(self, title: str) -> None:
        steps = ", ".join(f"{step} {seconds:.0f}" for step, seconds in self.seconds.items())
        self.note(f"{title} took {sum(self.seconds.values()):.0f} s: {steps}")

    def __call__(self, steps: Iterable[Any] | None, title: str, **options: Any) -> tqdm:
        """Return a bar that yields `steps`, or for None one to `update` by hand."""
        line = None if sys.stderr.isatty() else 0  # Nested bars would put escape codes in a log.
        return tqdm(steps, title, disable=not self.verbose, mininterval=1, position=line, **options)
