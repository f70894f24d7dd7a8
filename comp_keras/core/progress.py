"""Progress bars on standard error: a plain one for a loop, and one that spans a job's steps."""

import collections
import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


def loop_bar(items: Iterable[Any] | None, title: str, shown: bool = True, **options: Any) -> tqdm:
    """Return a bar that yields `items`, or for None one to `update` by hand."""
    line = None if sys.stderr.isatty() else 0  # Nested bars would put escape codes in a log.
    return tqdm(items, title, disable=not shown, mininterval=1, position=line, **options)


class Step(NamedTuple):
    """A step that a job expects to take."""

    title: str
    seconds: float  # A first guess.
    kind: str  # If one step takes twice its guess, the others of its kind are expected to as well.


class Progress:
    """One bar for all steps of a job, with the step's title and the time left of the whole job.

    The bar stays hidden unless `verbose`. Use a `with` block to close it.
    """

    def __init__(self, verbose: bool = False) -> None:
        self.verbose = verbose
        self.seconds: dict[str, float] = collections.defaultdict(float)  # By the steps' titles.
        self._planned: list[Step] = []
        self._finished: list[tuple[Step, float]] = []  # Each with the seconds that it took.
        self._title, self._started, self._fraction = "", 0.0, 0.0  # Of the running step.
        self._bar: tqdm | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        if self._bar is not None:
            if error_type is None:
                self._bar.n, self._bar.postfix = 1, f"{_clock(sum(self.seconds.values()))} in all"
                self._bar.set_description_str("Done", refresh=False)
            self._bar.close()
            self._bar = None

    def plan(self, steps: Sequence[Step]) -> None:
        """Say which steps remain, in their order. The running step counts among them."""
        self._planned = list(steps)

    @contextlib.contextmanager
    def step(self, title: str) -> Iterator[None]:
        """Run a block as a step. Any planned steps before this one are taken to be skipped."""
        titles = [step.title for step in self._planned]
        del self._planned[: titles.index(title) if title in titles else 0]
        self._title, self._started, self._fraction = title, time.monotonic(), 0.0
        if self.verbose and self._bar is None:
            self._bar = tqdm(
                desc=title,
                total=1,
                bar_format="{desc:<30}{percentage:3.0f}%|{bar:20}{postfix}",
                mininterval=1 if sys.stderr.isatty() else 10,
                miniters=0,
            )
        self.refresh(now=True)
        yield
        took = time.monotonic() - self._started
        self.seconds[title] += took
        if self._is_planned:
            self._finished.append((self._planned.pop(0), took))

    def track(self, items: Iterable[Item], total: float | None) -> Iterator[Item]:
        """Yield the items of the loop that fills the running step. Their number may be unknown."""
        for done, item in enumerate(items, start=1):
            yield item
            self._fraction = min(done / total, 1) if total else 0
            self.refresh()

    def seconds_left(self) -> float | None:
        """Estimate the rest of the job from the pace so far, or return None without a plan."""
        if not self._is_planned:
            return None
        (running, *later), spent = self._planned, time.monotonic() - self._started
        observed = [(step.kind, step.seconds, took) for step, took in self._finished]
        if self._fraction:
            observed.append((running.kind, running.seconds * self._fraction, spent))

        def expected(step: Step) -> float:
            pairs = [(guess, took) for kind, guess, took in observed if kind == step.kind]
            # One second on either side keeps a very short step from setting the pace.
            guessed, taken = map(sum, zip((1, 1), *pairs, strict=True))
            return step.seconds * taken / guessed

        # The running step's own pace counts as far as it has come, because its start may be slow.
        rest, guess = 1 - self._fraction, expected(running)
        own = rest * (rest * guess + spent) if self._fraction else max(guess - spent, 0)
        return own + sum(map(expected, later))

    def refresh(self, now: bool = False) -> None:
        """Bring the bar up to date. A step that has no loop to `track` calls this as it works."""
        if (bar := self._bar) is None:
            return
        bar.set_description_str(self._title, refresh=False)
        if (left := self.seconds_left()) is None:
            bar.postfix = "time left unknown"
        else:
            spent = sum(self.seconds.values()) + time.monotonic() - self._started
            bar.n = max(bar.n, 0.99 * spent / max(spent + left, 1e-9))  # It never runs backwards.
            bar.postfix = f"{_clock(left)} left"
        bar.refresh() if now else bar.update(0)

    def note(self, text: str) -> None:
        if self.verbose:
            tqdm.write(text, file=sys.stderr)

    def show_seconds(self, job: str) -> None:
        steps = ", ".join(f"{step.lower()} {took:.0f}" for step, took in self.seconds.items())
        self.note(f"{job} took {sum(self.seconds.values()):.0f} s: {steps}")

    @property
    def _is_planned(self) -> bool:
        return bool(self._planned) and self._planned[0].title == self._title


def _clock(seconds: float) -> str:
    return tqdm.format_interval(seconds)
