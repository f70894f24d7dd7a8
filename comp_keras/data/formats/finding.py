"""Finding the images that labels name, though the names may be stale."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from comp_keras.core.class_names import folded_name
from comp_keras.data.images import IMAGE_SUFFIXES, walk_files

MISSING, AMBIGUOUS = "missing images", "images whose name fits several files"
_EXACT = 1000  # Ranks above any number of matching folders.


class Found(NamedTuple):
    """An image, or why there is none."""

    path: Path | None
    cause: str = ""
    moved: bool = False  # Whether it lies in another folder than the labels say.


class ImageFinder:
    """Looks in and below some folders, or among some files."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = [root for root in dict.fromkeys(roots) if root.exists()]
        self._folders = [root for root in self.roots if root.is_dir()]

    def find_all(self, names: Sequence[Sequence[str]]) -> list[Found]:
        """Find one image for each list of names, which has the likeliest first.

        A name is tried as a path. Then letter case, the suffix and leading folders may differ. A
        file that several names lead to belongs to the one that fits best.
        """
        claims = [self._claim(candidates) for candidates in names]
        rivals: dict[Path, dict[tuple[int, ...], set[str]]] = defaultdict(lambda: defaultdict(set))
        for candidates, (rank, found) in zip(names, claims, strict=True):
            if found.path:
                rivals[found.path][rank].add(candidates[0])

        def settled(rank: tuple[int, ...], found: Found) -> Found:
            if found.path is None:
                return found
            if rank < max(rivals[found.path]):
                return Found(None, MISSING)
            is_sure = rank[1] == _EXACT or len(rivals[found.path][rank]) == 1
            return found if is_sure else Found(None, AMBIGUOUS)

        return [settled(*claim) for claim in claims]

    @functools.cached_property
    def files(self) -> list[Path]:
        """All images, each once."""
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

    def _claim(self, names: Sequence[str]) -> tuple[tuple[int, ...], Found]:
        for place, name in enumerate(names):
            stated = Path(name.strip().replace("\\", "/"))
            for path in (folder / stated for folder in self._folders):
                if os.path.isfile(path):  # noqa: PTH113 (`Path` raises for an overlong name.)
                    return (-place, _EXACT), Found(path)
            has_suffix = stated.suffix.lower() in IMAGE_SUFFIXES
            alike = self._by_stem.get(folded_name(stated.stem if has_suffix else stated.name), [])
            if ranks := {path: _fit(stated, path) for path in alike}:
                rank = max(ranks.values())
                best = [path for path in alike if ranks[path] == rank]
                if len(best) > 1:  # One right where the name says outranks those further down.
                    best = [path for path in best if self._is_in_place(stated, path)]
                if len(best) != 1:
                    return (), Found(None, AMBIGUOUS)
                return (-place, *rank), Found(best[0], moved=rank[0] < len(stated.parts) - 1)
        return (), Found(None, MISSING)

    def _is_in_place(self, stated: Path, path: Path) -> bool:
        return any(path.parent == (folder / stated).parent for folder in self._folders)


def label_files(path: Path, suffix: str) -> list[Path]:
    """Return the files of a suffix in and below a folder, or the one file that was given."""
    return [p for p in walk_files(path) if p.suffix.lower() == suffix] if path.is_dir() else [path]


def child(folder: Path, *names: str) -> Path | None:
    """Return the first of some lower-case names that a folder has, in any letter case."""
    entries = {p.name.lower(): p for p in sorted(folder.iterdir())} if folder.is_dir() else {}
    return next((entries[name] for name in names if name in entries), None)


def existing(paths: Iterable[Path | None]) -> list[Path]:
    return [path for path in paths if path is not None and os.path.exists(path)]  # noqa: PTH110


def _fit(stated: Path, path: Path) -> tuple[int, int, int]:
    """Rank a file: by its folders that match from the last, then by suffix, then by spelling."""
    folders = (map(folded_name, reversed(p.parts[:-1])) for p in (stated, path.absolute()))
    matches = [ours == theirs for ours, theirs in zip(*folders, strict=False)]
    same_suffix = stated.suffix.lower() == path.suffix.lower()
    return [*matches, False].index(False), same_suffix, stated.name in (path.name, path.stem)
