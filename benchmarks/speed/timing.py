"""Timing and memory measurement, shared by the speed benchmarks."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np


def median_milliseconds(work: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Time each function in turn, round after round, so that all meet the same load."""
    seconds = np.zeros((rounds + 2, len(work)))
    for row in seconds:
        for column, function in enumerate(work.values()):
            start = time.perf_counter()
            function()
            row[column] = time.perf_counter() - start
    return dict(zip(work, 1e3 * np.median(seconds[2:], axis=0), strict=True))


def in_new_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Return a function's result, and the peak memory in GB of the process that ran it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def verdict(met: bool, target: object) -> str:
    return f"{target}: {'met' if met else 'missed'}"


def ratio_row(
    own: float, baseline: float, titles: tuple[str, str], target: float
) -> dict[str, Any]:
    """Return two times under their titles, their ratio, and whether that meets its target."""
    times = dict(zip(titles, (round(own), round(baseline)), strict=True))
    return times | {"Ratio": own / baseline, "Target": verdict(own <= target * baseline, target)}


def megabytes(path: Path) -> float:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file()) / 1e6


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    result = function(*arguments)
    # Linux's own record, since `getrusage` counts the parent's memory from before the fork.
    kilobytes = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return result, int(kilobytes) * 1024 / 1e9
