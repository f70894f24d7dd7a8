"""Measure the default recipe and teaching, and make the manual's tables from the figures.

Finished tests, their models and all features are kept, so a stopped run goes on where it was.
"""

import argparse
import hashlib
import json
import platform
import re
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import runs, suite, tables


def code_digest() -> str:
    """Return a hash of the code, so that no run takes over the results of other code."""
    paths = (
        path for name in ("benchmarks", "comp_keras") for path in (tables.ROOT / name).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]


def provenance() -> dict[str, str]:
    """Return the processor and the commit that figures are measured on."""
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", about.read_text() if about.exists() else "")
    git = ["git", "-C", str(tables.ROOT), "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(git, capture_output=True, text=True, check=False).stdout.strip()
    return {"processor": named[1] if named else platform.machine(), "commit": commit}


def run(tests: Mapping[str, suite.Test], bench: runs.Bench, results_file: Path) -> None:
    """Run the tests that have no result in the bench's folder, and enter all in the results."""
    for name, test in tests.items():
        if not (path := bench.folder / f"{name}.json").exists():
            start, origin = time.perf_counter(), provenance()
            runs.write_json(path, {**origin, "tables": test(bench)})
            print(f"{name} took {(time.perf_counter() - start) / 60:.1f} minutes.", flush=True)
        result = json.loads(path.read_text())
        earlier = json.loads(results_file.read_text()) if results_file.exists() else {}
        runs.write_json(results_file, earlier | {name: result})
        for rows in result["tables"].values():
            print(tables.markdown({(label,): row for label, row in rows.items()}, [name]))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="the folder that docs/results.md describes; without it, only the tables are made",
    )
    parser.add_argument("--speed", action="store_true", help="measure speed and memory instead")
    parser.add_argument("--only", nargs="+", metavar="TEST", help="such as chess/resnet18")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="default: runs")
    args = parser.parse_args(arguments)
    tests = suite.SPEED if args.speed else suite.ACCURACY
    if args.only and not args.speed:
        tests = tests | suite.ON_REQUEST
    if unknown := set(args.only or ()) - set(tests):
        parser.error(f"there is no test {unknown.pop()}. The tests are {', '.join(tests)}.")
    if args.data is None and (args.speed or args.only):
        parser.error("measuring needs the data folder.")
    if args.data is not None:
        if not args.data.is_dir():
            parser.error(f"{args.data} is not a folder.")
        bench = runs.Bench(args.data, args.out / code_digest(), args.out / "features")
        run({name: tests[name] for name in args.only or tests}, bench, tables.RESULTS)
    tables.write_pages()


if __name__ == "__main__":
    main()
