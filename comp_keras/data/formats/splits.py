"""Choosing the training, validation or test split of a data set, by one rule for all formats.

A source shows its splits by the names of its folders, label files, image lists or YAML keys.
Whichever code finds such names passes them to `SplitResolver.choose`, which applies this rule:

- A split that is asked for by name is taken under any usual spelling, or else refused.
- `TRAINING` takes the training split. If there is none, it takes the next best.
- `HELD_OUT` takes the validation split, or else the test split. It gives training images only if
  the user's path or index file points to them, and then reports that.
- The default is that of `TRAINING`, unless `images` are given, which may belong to any split.
- A source without splits is read whole, unless a split was asked for by name.
- A single folder `train` among folders that are no splits is a class.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from comp_keras.data.photos import Tally

# What `train` and `evaluate` ask for when the user names no split.
TRAINING = "for-training"
HELD_OUT = "held-out"

_KINDS = ("train", "trainval", "val", "test", "eval")
_TRAINING_KINDS = _KINDS[:2]
# The kinds of split that each request without a name accepts, best first.
_PREFERENCES = {None: _KINDS, TRAINING: _KINDS, HELD_OUT: _KINDS[2:]}
# The usual spellings of each kind. A year may follow, as in COCO's `val2017`.
_SPLIT = (
    r"(?P<name>(?:(?P<trainval>train[_-]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:id(?:at(?:e|ion))?)?)|(?P<test>test(?:ing)?)"
    r"|(?P<eval>eval(?:uation)?|h[eo]ld[_-]?out))(?:[_-]?(?:19|20)\d\d)?)"
)
# A file's name may have the split anywhere, as in `instances_val2017` or `test_labels`.
_IN_FILE_NAME = re.compile(rf"(?<![a-z]){_SPLIT}(?=set|data|[^a-z]|$)")
# A folder's name must end with it, so that `obj_train_data` counts but `train_station` does not.
_IN_FOLDER_NAME = re.compile(rf"(?:.*?[_ -])??{_SPLIT}(?:[_ -]?(?:set|data|images|labels))?")
# These folders lie within a split, as in `test/labels`.
_INNER_FOLDERS = (
    *("annotations", "labels", "label_2", "label_02", "xml", "xmls", "gt"),
    *("images", "jpegimages", "image_2", "image_02", "img1"),
)
_SEEN_IN_TRAINING = "training split was read for evaluation, so a model may have seen its images"

Item = TypeVar("Item")


class SplitResolver:
    """Chooses the split while one data set is read, and remembers the choice.

    Args:
        wanted: The name of a split, `TRAINING`, `HELD_OUT`, or None for the default.
        path: The path that the user gave. It may itself name a split, as `street/test` does.
        images: The image files and folders that the user gave.

    Attributes:
        named: The split that was asked for by name, if any.
        chosen: The names of the split that is being read, as the source spells them. It is empty
            while no split is known.
        is_divided: Whether any splits were found within the source.
        assumed: The choices that the user should be told of.
    """

    def __init__(self, wanted: str | None, path: Path, images: Sequence[Path] = ()) -> None:
        self.wanted, self.path, self.images = wanted, path, images
        self.named = None if wanted in _PREFERENCES else wanted
        in_file = self.name_in_file(path) if path.is_file() else None
        self.chosen = list(dict.fromkeys(filter(None, (in_file, split_of_place(path)))))
        self.assumed = Tally()
        self.is_divided = False
        self._taken_for_class: str | None = None

    def choose(self, names: Iterable[str], source: Path) -> list[str]:
        """Return those of a source's splits that are to be read, or refuse the request.

        There are several only if they are of one kind, as `train2014` and `train2017` are.
        """
        names, self.is_divided = list(dict.fromkeys(names)), True
        if matching := self._matching(names):
            if len(matching) < len(names) and not self.named:
                listed, read = ", ".join(names), ", ".join(matching)
                self.assumed.add(f"of the splits {listed} was read: {read}; `split` chooses", "")
            self.chosen = matching
            return matching
        # CVAT calls the images of an export `train`, even if the user keeps it in a folder `test`.
        is_named_by_path = self._matching(self.chosen) or (self.chosen and self.wanted == HELD_OUT)
        if len(names) == 1 and is_named_by_path:
            self.report_if_training(names)
            return names
        wanted = "validation or test split" if self.wanted == HELD_OUT else f"split {self.wanted!r}"
        raise ValueError(f"{source} has no {wanted}. Choose a `split` (--split) from {names}.")

    def reads_all(self, names: Iterable[str]) -> bool:
        """Tell whether to read all these splits, because `images` may belong to any of them."""
        if self.wanted is not None or not self.images:
            return False
        if len(names := list(dict.fromkeys(names))) > 1:
            cause = f"choice of `images` was looked up in all the splits {', '.join(names)}"
            self.assumed.add(f"{cause}; `split` chooses", "")
        self.chosen, self.is_divided = names if len(names) == 1 else [], True
        return True

    def choose_among(
        self, split_of: Mapping[Item, str | None], source: Path, *, can_join: bool = True
    ) -> list[Item]:
        """Keep the folders, files or groups of images that belong to the wanted split.

        Args:
            split_of: The split of each item, or None if it shows none.
            source: The path that holds the items, for messages.
            can_join: Whether the caller is able to read several splits as one.
        """
        names = sorted({name for name in split_of.values() if name})
        others = [item for item, name in split_of.items() if not name]
        may_be_class = len(others) >= (1 if can_join else 2)
        if not names or (may_be_class and self._is_class(names)):
            return list(split_of)
        if can_join and self.reads_all(names):
            return list(split_of)
        chosen = self.choose(names, source)
        if others:
            cause = "folders, files or groups of labels belong to no split, and were left out"
            self.assumed.add(cause, ", ".join(map(str, others[:5])), len(others))
        return [item for item, name in split_of.items() if name in chosen]

    def choose_files(self, files: list[Path], folder: Path) -> list[Path]:
        """Keep the label files of the wanted split, if subfolders of `folder` divide them so."""
        parts = {p: p.relative_to(folder).parts for p in dict.fromkeys(f.parent for f in files)}
        tops = {split_in_folders(Path(*names[:1])) for names in parts.values()}
        # Where each class has its own splits, `train/val` holds trains for validation.
        start = int(tops == {None, "train"})
        split_of = {
            parent: split_in_folders(Path(*names[start:])) or split_in_folders(Path(*names))
            for parent, names in parts.items()
        }
        kept = set(self.choose_among(split_of, folder))
        return [file for file in files if file.parent in kept]

    def name_of(self, name: str) -> str | None:
        """Return a name if it is that of a split: a usual one, or the one that was asked for."""
        return name if split_kind(name) or (name and name == self.named) else None

    def name_in_file(self, file: Path) -> str | None:
        """Return the split that the name of a label file mentions last, if any."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file.stem).lower()
        if names := [match["name"] for match in _IN_FILE_NAME.finditer(words)]:
            return names[-1]
        # An unusual name such as `minival` counts only for the split that was asked for.
        return self.named if self.named and self.named.lower() in words else None

    def report_if_training(self, names: Iterable[str]) -> None:
        """Tell the user if held-out images were wanted, but these splits are for training."""
        if self.wanted == HELD_OUT and any(split_kind(name) in _TRAINING_KINDS for name in names):
            self.assumed[_SEEN_IN_TRAINING] = 1

    def finish(self, class_names: Iterable[str] = ()) -> str | None:
        """Return the name of the split that was read, or None if the source was read whole.

        The `class_names` that were read show whether a folder was rightly taken for a class.
        """
        if self._taken_for_class and self._taken_for_class not in map(str.lower, class_names):
            cause = f"folder or group `{self._taken_for_class}` was not taken for a split"
            self.assumed[f"{cause}, and was read with the others; `split` chooses"] = 1
            self.report_if_training([self._taken_for_class])
        matching = self._matching(self.chosen)
        if not matching and self.named:
            content = f"It holds only {self.chosen[0]!r}" if self.chosen else "It is not divided"
            raise ValueError(
                f"{self.path} has no split {self.wanted!r}. {content}, so leave `split` (--split) "
                "out, or give another path."
            )
        self.report_if_training(matching or self.chosen)
        return ", ".join(matching or self.chosen) or None

    def _is_class(self, names: list[str]) -> bool:
        """Tell whether the only split among other folders is rather a class, as `train` may be."""
        kinds = set(map(split_kind, names))
        is_asked_for = self.named or self.wanted == HELD_OUT
        if len(kinds) > 1 or (is_asked_for and self._matching(names)):
            return False
        self._taken_for_class = names[0].lower()
        return True

    def _split_of_images(self) -> str | None:
        """Return the split in whose folder the first of the given images lies."""
        image, root = (Path(os.path.realpath(path)) for path in (self.images[0], self.path))
        inside = image.relative_to(root) if image.is_relative_to(root) else Path()
        return split_in_folders(inside) or split_of_place(self.images[0])

    def _matching(self, names: list[str]) -> list[str]:
        """Return the names that fit the request best, or none."""
        kinds: Iterable[str | None]
        if not self.named:
            kinds = _PREFERENCES[self.wanted]
            if self.wanted is None and self.images:
                kinds = (split_kind(self._split_of_images() or ""), *kinds)
        elif exact := [name for name in names if name.lower() == self.named.lower()]:
            return exact
        else:  # A request with a year is not met by another year.
            kinds = [split_kind(self.named)] if self.named.isalpha() else []
        groups = ([name for name in names if kind and split_kind(name) == kind] for kind in kinds)
        return next(filter(None, groups), [])


def split_kind(name: str) -> str | None:
    """Return the kind of split, such as "train" or "val", of which the name is a usual spelling.

    >>> split_kind("Validation"), split_kind("train2017"), split_kind("trains")
    ('val', 'train', None)
    """
    match = re.fullmatch(_SPLIT, name.lower())
    return next((kind for kind in _KINDS if match and match[kind]), None)


def split_of_place(path: Path) -> str | None:
    """Return the split whose folder a path is, or lies in, as `val/images/a.jpg` does."""
    folder = Path(os.path.normpath(path.absolute()))
    folder = folder.parent if folder.is_file() else folder
    while folder.name.lower() in _INNER_FOLDERS:
        folder = folder.parent
    return split_in_folders(Path(folder.name))


def split_in_folders(folders: Path) -> str | None:
    """Return the first split that one of the folders in a relative path is named after."""
    matches = (_IN_FOLDER_NAME.fullmatch(name.lower()) for name in folders.parts)
    return next((match["name"] for match in matches if match), None)
