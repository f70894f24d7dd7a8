"""Finding the images that label files refer to.

The stated names are often out of date: files get moved, converted or renamed in another letter
case, and some tools write the paths of the machine that they ran on.
"""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from comp_keras.core.class_names import folded_name
from comp_keras.data.images import IMAGE_SUFFIXES, walk_files

# The causes for which an image is not found.
MISSING = "missing images"
AMBIGUOUS = "images whose name fits several files"
_EXACT = 1000  # The rank of a path that exists as stated. No path has this many matching folders.


class Found(NamedTuple):
    """The path of an image, or else the cause for which it was not found."""

    path: Path | None
    cause: str = ""
    moved: bool = False  # Whether it lies in another folder than the labels say.


class ImageFinder:
    """Searches for images. Each root is a folder to search at any depth, or a single file."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = [root for root in dict.fromkeys(roots) if root.exists()]
        self._folders = [root for root in self.roots if root.is_dir()]

    def find_all(self, names: Sequence[Sequence[str]]) -> list[Found]:
        """Find one image for each list of possible names, in which the likeliest name is first.

        Each name is first tried as a path. If that fails, a file may differ from it in letter case,
        suffix and leading folders. If the names of several images lead to one file, the name that
        fits best gets the file, and the other images count as missing.
        """
        matches = [self._best_match(candidates) for candidates in names]
        names_by_rank: dict[Path, dict[tuple[int, ...], set[str]]] = defaultdict(
            lambda: defaultdict(set)
        )
        for candidates, (rank, found) in zip(names, matches, strict=True):
            if found.path:
                names_by_rank[found.path][rank].add(candidates[0])

        def resolve(rank: tuple[int, ...], found: Found) -> Found:
            if found.path is None:
                return found
            if rank < max(names_by_rank[found.path]):
                return Found(None, MISSING)
            is_sure = rank[1] == _EXACT or len(names_by_rank[found.path][rank]) == 1
            return found if is_sure else Found(None, AMBIGUOUS)

        return [resolve(*match) for match in matches]

    @functools.cached_property
    def files(self) -> list[Path]:
        """All images under the roots, each listed once."""
        found = (
            path
            for root in self.roots
            for path in (walk_files(root) if root.is_dir() else [root])
            if path.suffix.lower() in IMAGE_SUFFIXES or path == root
        )
        return list({(path.parent.resolve(), path.name): path for path in found}.values())

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.files:
            index[folded_name(path.stem)].append(path)
        return index

    def _best_match(self, names: Sequence[str]) -> tuple[tuple[int, ...], Found]:
        """Return the file that fits an image's names best, and a rank that is higher if better."""
        for position, name in enumerate(names):
            stated = Path(name.strip().replace("\\", "/"))
            for path in (folder / stated for folder in self._folders):
                if os.path.isfile(path):  # noqa: PTH113 (`Path` raises for an overlong name.)
                    return (-position, _EXACT), Found(path)
            has_suffix = stated.suffix.lower() in IMAGE_SUFFIXES
            same_stem = self._by_stem.get(
                folded_name(stated.stem if has_suffix else stated.name), []
            )
            if ranks := {path: _similarity(stated, path) for path in same_stem}:
                rank = max(ranks.values())
                best = [path for path in same_stem if ranks[path] == rank]
                if len(best) > 1:  # Prefer a file in the stated folder to those in its subfolders.
                    best = [path for path in best if self._is_in_place(stated, path)]
                if len(best) != 1:
                    return (), Found(None, AMBIGUOUS)
                return (-position, *rank), Found(best[0], moved=rank[0] < len(stated.parts) - 1)
        return (), Found(None, MISSING)

    def _is_in_place(self, stated: Path, path: Path) -> bool:
        return any(path.parent == (folder / stated).parent for folder in self._folders)


def label_files(path: Path, suffix: str) -> list[Path]:
    """Return all files with a suffix under a folder. If `path` is a file, return only that."""
    return [p for p in walk_files(path) if p.suffix.lower() == suffix] if path.is_dir() else [path]


def child(folder: Path, *names: str) -> Path | None:
    """Return a folder's entry with the first of the lower-case names, in any letter case."""
    entries = {p.name.lower(): p for p in sorted(folder.iterdir())} if folder.is_dir() else {}
    return next((entries[name] for name in names if name in entries), None)


def existing(paths: Iterable[Path | None]) -> list[Path]:
    return [path for path in paths if path is not None and os.path.exists(path)]  # noqa: PTH110


def _similarity(stated: Path, path: Path) -> tuple[int, int, int]:
    """Rank a file by how many of its last folders match, then by its suffix and its spelling."""
    folders = (map(folded_name, reversed(p.parts[:-1])) for p in (stated, path.absolute()))
    matches = [ours == theirs for ours, theirs in zip(*folders, strict=False)]
    same_suffix = stated.suffix.lower() == path.suffix.lower()
    return [*matches, False].index(False), same_suffix, stated.name in (path.name, path.stem)
