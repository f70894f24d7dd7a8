"""Finding the images that label files refer to.

The stated names are often out of date: files get moved, converted or renamed in another letter
case, and some tools write the paths of the machine that they ran on. Yet labels must never land on
another photo that merely has the same name.
"""

import filecmp
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from comp_keras.core.class_names import folded_name
from comp_keras.data.formats.splits import split_in_folders, split_kind, split_of_place
from comp_keras.data.images import IMAGE_SUFFIXES, walk_files

# The causes for which an image is not found.
MISSING = "missing images"
AMBIGUOUS = "images whose name fits several files"
ANY_SUFFIX = ".*"  # The suffix of an image's name where the labels state none.
IMAGE_FOLDERS = ("jpegimages", "image_2", "image_02", "images")

_MOVED = "images were found by name in another folder"
_OTHER_SPLIT = "images were found only in the folder of another split"
_OTHER_CONTENT = "given images differ from the labelled files of the same name"
_EXACT = 1000  # The rank of a path that exists as stated. No path has this many matching folders.
_MOST_CANDIDATES = 16  # Comparing more files of one name would make reading slow. Set by hand.
# These folders hold masks as PNG files, which are named after their photos.
_MASK_FOLDER = re.compile(r"segmentation(class|object)\w*|masks|panoptic_\w+", re.IGNORECASE)

Rank = tuple[int, ...]  # How well a file fits an image's names. Higher is better.


class Found(NamedTuple):
    """The path of an image, or else the cause for which it was not found."""

    path: Path | None
    cause: str = ""
    doubt: str = ""  # What the user should be told, if the file may be another photo.


class ImageFinder:
    """Searches for images.

    Args:
        roots: Folders to search at any depth, or single files.
        homes: The folders in which the labels keep their images, if the user gave other `roots`.
            Only files under `roots` are then found.
        splits: The names of the split that is being read.
    """

    def __init__(
        self, roots: Sequence[Path], homes: Sequence[Path] | None = None, splits: Iterable[str] = ()
    ) -> None:
        self.roots = [root for root in dict.fromkeys(roots) if root.exists()]
        self._folders = [root for root in self.roots if root.is_dir()]
        self._homes, self._kinds = homes, set(map(split_kind, splits))
        self._real = functools.cache(os.path.realpath)
        self._stems_in = functools.cache(_stems_in)

    def find_all(self, names: Sequence[Sequence[str]]) -> list[Found]:
        """Find one image for each list of possible names, in which the likeliest name is first.

        Each name is first tried as a path. If that fails, a file may differ from it in letter case,
        suffix and leading folders. If the names of several images lead to one file, the name that
        fits best gets the file, and the other images count as missing.
        """
        matches = [self._best_match(candidates) for candidates in names]
        names_by_rank: dict[Path, dict[Rank, set[str]]] = defaultdict(lambda: defaultdict(set))
        for candidates, (rank, found) in zip(names, matches, strict=True):
            if found.path:
                names_by_rank[self._key(found.path)][rank].add(candidates[0])

        def resolve(rank: Rank, found: Found) -> Found:
            if found.path is None:
                return found
            rivals = names_by_rank[self._key(found.path)]
            if rank < max(rivals):
                return Found(None, MISSING)
            return found if rank[1] == _EXACT or len(rivals[rank]) == 1 else Found(None, AMBIGUOUS)

        return [resolve(*match) for match in matches]

    @functools.cached_property
    def files(self) -> list[Path]:
        """All images under the roots, each listed once."""
        roots, listed = set(self.roots), self._listed.values()
        return [path for path in listed if path.suffix.lower() in IMAGE_SUFFIXES or path in roots]

    def covers(self, path: Path) -> bool:
        """Tell whether a file that the labels bring is among those to read."""
        return self._homes is None or self._key(path) in self._listed

    def is_mask(self, path: Path) -> bool:
        """Tell whether a file lies in a subfolder that data sets keep their masks in."""
        return path.suffix.lower() == ".png" and any(
            _MASK_FOLDER.fullmatch(name) for name in self._below_root(path).parent.parts
        )

    @functools.cached_property
    def _listed(self) -> dict[Path, Path]:
        """All files under the roots as the user spells them, by their real place."""
        paths = (p for root in self.roots for p in (walk_files(root) if root.is_dir() else [root]))
        return {self._key(path): path for path in paths}

    @functools.cached_property
    def _by_ending(self) -> dict[tuple[str, ...], list[Path]]:
        """The images by their stem and any number of their last folders, innermost first."""
        index = defaultdict(list)
        for path in self.files:
            ending = (folded_name(path.stem), *_last_folders(path.absolute()))
            for length in range(len(ending)):
                index[ending[: length + 1]].append(path)
        return index

    @functools.cached_property
    def _image_folders(self) -> set[str]:
        return {self._real(path.parent) for path in self.files}

    @functools.cached_property
    def _folder_names(self) -> set[str]:
        return {_own_name(parent.absolute()) for parent in {path.parent for path in self.files}}

    @functools.cached_property
    def _has_split_folder(self) -> bool:
        return any(
            self._split_of(p) in self._kinds for p in {p.parent: p for p in self.files}.values()
        )

    def _best_match(self, names: Sequence[str]) -> tuple[Rank, Found]:
        """Return the file that fits an image's names best, and its rank."""
        paths = [Path(name.strip().replace("\\", "/").replace("\0", "")) for name in names]
        # A given file that is the labels' own image belongs to them, whatever else has its name.
        own = next(filter(None, map(self._at_home, paths)), None)
        if own and (given := self._listed.get(self._key(own))):
            return (2, _EXACT), Found(given)
        for position, stated in enumerate(paths):
            rank, found = self._match(stated)
            if found.path and own:
                if _same_content(found.path, own):
                    return (1, *rank), Found(found.path)
                # It may be an edited copy, unless it lies in the folder of another split.
                kinds = {split_kind(split_of_place(path) or "") for path in (found.path, own)}
                if len(kinds - {None}) > 1:
                    continue
                found = found._replace(doubt=_OTHER_CONTENT)
            if found.cause != MISSING:
                return (-position, *rank), found
        return (), Found(None, MISSING)

    def _at_home(self, stated: Path) -> Path | None:
        """Return the file that a name points to where the labels keep their images."""
        for path in (home / stated for home in self._homes or ()):
            if os.path.isfile(path):  # noqa: PTH113 (`Path` raises for an overlong name.)
                return path
            if len(fitting := self._stems_in(path.parent).get(_stems(stated)[-1], [])) == 1:
                return fitting[0]
        return None

    def _match(self, stated: Path) -> tuple[Rank, Found]:
        may_leave_roots = stated.is_absolute() or ".." in stated.parts
        for path in (folder / stated for folder in self._folders):
            if not os.path.isfile(path):  # noqa: PTH113
                continue
            if self._homes is None or not may_leave_roots:
                return (_EXACT,), Found(path)
            if given := self._listed.get(self._key(path)):
                return (_EXACT,), Found(given)
        places = {self._real((folder / stated).parent) for folder in self._folders}
        places &= self._image_folders
        if (candidates := self._candidates(stated, places)) is None:
            return (), Found(None, AMBIGUOUS)
        ranks = {
            path: (*_similarity(stated, path), self._split_of(path) in self._kinds)
            for path in candidates
        }
        if not ranks:
            return (), Found(None, MISSING)
        rank = max(ranks.values())
        best = [path for path in ranks if ranks[path] == rank]
        in_place = [path for path in best if self._real(path.parent) in places]
        if len(best := in_place or best) != 1:
            return (), Found(None, AMBIGUOUS)
        has_moved = rank[0] < len(stated.parts) - 1 or (places and not in_place)
        doubt = _MOVED if has_moved and not stated.is_absolute() else ""
        if self._split_of(best[0]) not in (None, *self._kinds) and self._has_split_folder:
            doubt = _OTHER_SPLIT
        return rank, Found(best[0], doubt=doubt)

    def _candidates(self, stated: Path, places: set[str]) -> list[Path] | None:
        """List the files that a name may mean, of those that share the most folders with it.

        `places` are its stated folders that hold images. If too many files fit equally well, only
        those in the `places` are listed, or None if there is none.
        """
        folders, stems = _last_folders(stated), _stems(stated)
        for length in reversed(range(len(folders) + 1)):
            equals = [self._by_ending.get((stem, *folders[:length]), []) for stem in stems]
            if sum(map(len, equals)) > _MOST_CANDIDATES:
                found = (self._stems_in(Path(place)).get(x, []) for place in places for x in stems)
                listed = (self._listed.get(self._key(path)) for paths in found for path in paths)
                return [path for path in listed if path] or None
            if paths := self._plausible(stated, [p for group in equals for p in group], places):
                return paths
        return []

    def _plausible(self, stated: Path, paths: list[Path], places: set[str]) -> list[Path]:
        # If the stated folder is there, a file of that name in another folder is another photo.
        if places and stated.parent.name:
            return [p for p in paths if any(map(self._key(p).is_relative_to, places))]
        if stated.is_absolute() and (name := _own_name(stated.parent)) in self._folder_names:
            paths = [p for p in paths if name in map(folded_name, p.absolute().parts)]
        return [p for p in paths if not self.is_mask(p) or p.parent.name == stated.parent.name]

    def _key(self, path: Path) -> Path:
        return Path(self._real(path.parent), path.name)

    def _below_root(self, path: Path) -> Path:
        root = next((root for root in self._folders if path.is_relative_to(root)), path.parent)
        return path.relative_to(root)

    def _split_of(self, path: Path) -> str | None:
        """Return the kind of split whose folder holds a file, if one split is being read."""
        if not any(self._kinds):
            return None
        nearest = Path(*reversed(path.parent.parts[-2:]))
        return split_kind(split_in_folders(nearest) or "")


def _stems(stated: Path) -> list[str]:
    """List the stems that the file of a name may have. A converted `a.webp` may be `a.webp.jpg`."""
    if stated.suffix != ANY_SUFFIX:
        stems = [stated.name, stated.stem][: 1 + (stated.suffix.lower() in IMAGE_SUFFIXES)]
    elif Path(stated.stem).suffix.lower() in IMAGE_SUFFIXES:  # `a.jpg.txt` may label `a.jpg`.
        stems = [Path(stated.stem).stem, stated.stem]
    else:
        stems = [stated.stem]
    return list(map(folded_name, stems))


def _last_folders(path: Path) -> list[str]:
    return [folded_name(name) for name in reversed(path.parts[:-1])]


def _stems_in(folder: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for path in folder.iterdir() if os.path.isdir(folder) else ():  # noqa: PTH112
        if path.suffix.lower() in IMAGE_SUFFIXES:
            index[folded_name(path.stem)].append(path)
    return index


def _own_name(folder: Path) -> str:
    """Return the last name in a folder's path that is not a usual one for any folder of images."""
    names = (folded_name(name) for name in reversed(folder.parts))
    return next((name for name in names if name not in (*IMAGE_FOLDERS, "img1")), "")


def _same_content(first: Path, second: Path) -> bool:
    try:
        return filecmp.cmp(first, second)
    except OSError:  # The file is reported as unreadable when it is opened.
        return False


def _similarity(stated: Path, path: Path) -> Rank:
    """Rank a file by how many of its last folders match, then by its stem, suffix and spelling."""
    folders = map(_last_folders, (stated, path.absolute()))
    matches = [ours == theirs for ours, theirs in zip(*folders, strict=False)]
    same_stem = folded_name(path.stem) == _stems(stated)[-1]
    same_suffix = path.suffix.lower() == stated.suffix.lower() or path.name == stated.stem
    same_spelling = path.stem in (stated.stem, stated.name)
    return [*matches, False].index(False), same_stem, same_suffix, same_spelling
