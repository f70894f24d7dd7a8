"""Choosing the training, validation or test split of a data set, by one rule for all formats.

A source shows its splits by the names of its folders, label files, image lists or YAML keys.
Whichever code finds such names passes them to `SplitResolver.choose`, which applies this rule:

- A split that is asked for by name is taken under any usual spelling, or else refused.
- By default, the training split is taken. If there is none, the next best is.
- `HELD_OUT` takes the validation split, or else the test split. It gives training images only if
  the user's path or index file points to them, and then reports that.
- A source without splits is read whole, unless a split was asked for by name.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from comp_keras.data.photos import Tally

HELD_OUT = "held-out"  # What `evaluate` asks for when the user names no split.

# The kinds of split that each request accepts, best first.
_PREFERENCES = {None: ("train", "trainval", "val", "test"), HELD_OUT: ("val", "test")}
_TRAINING_KINDS = ("train", "trainval")
# The usual spellings of each kind. A year may follow, as in COCO's `val2017`.
_SPLIT = (
    r"(?P<name>(?:(?P<trainval>train[_-]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))(?:[_-]?(?:19|20)\d\d)?)"
)
# A file's name may have the split anywhere, as in `instances_val2017` or `test_labels`.
_IN_FILE_NAME = re.compile(rf"(?<![a-z]){_SPLIT}(?=set|data|[^a-z]|$)")
# A folder's name must end with it, so that `obj_train_data` counts but `train_station` does not.
_IN_FOLDER_NAME = re.compile(rf"(?:.*?[_ -])??{_SPLIT}(?:[_ -]?(?:set|data|images|labels))?")
# These folders lie within a split, as in `test/labels`.
_LABEL_FOLDERS = ("annotations", "labels", "label_2", "label_02", "images", "xml", "xmls")


class SplitResolver:
    """Chooses the split during one call of `read_boxes`, and remembers the choice.

    Args:
        wanted: The name of a split, `HELD_OUT`, or None for the default.
        path: The path that the user gave. It may itself name a split, as `street/test` does.
        has_images: Whether the user also gave `images`.

    Attributes:
        chosen: The names of the split that is being read, as the source spells them. It is empty
            while no split is known.
        assumed: The choices that the user should be told of.
    """

    def __init__(self, wanted: str | None, path: Path, has_images: bool = False) -> None:
        self.wanted, self.path, self.has_images = wanted, path, has_images
        self.chosen = self._names_in_path()
        self.assumed = Tally()

    def choose(self, names: Iterable[str], source: Path) -> list[str]:
        """Return those of a source's splits that are to be read, or refuse the request.

        There are several only if they are of one kind, as `train2014` and `train2017` are.
        """
        names = list(dict.fromkeys(names))
        if matching := self._matching(names):
            if len(matching) < len(names) and self.wanted in _PREFERENCES:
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
        if self.wanted is not None or not self.has_images:
            return False
        if len(names := list(dict.fromkeys(names))) > 1:
            cause = f"choice of `images` was looked up in all the splits {', '.join(names)}"
            self.assumed.add(f"{cause}; `split` chooses", "")
        self.chosen = names if len(names) == 1 else []
        return True

    def choose_files(self, files: list[Path], folder: Path) -> list[Path]:
        """Keep the label files of the wanted split, if subfolders of `folder` divide them so."""
        name_of = {p: split_in_folders(p.relative_to(folder)) for p in {f.parent for f in files}}
        names = sorted({name for name in name_of.values() if name})
        # A single folder `train` among other folders is more likely a class than a split.
        if not names or (len(names) == 1 and not all(name_of.values())) or self.reads_all(names):
            return files
        chosen = self.choose(names, folder)
        return [file for file in files if name_of[file.parent] in chosen]

    def name_in_file(self, file: Path) -> str | None:
        """Return the split that the name of a label file mentions last, if any."""
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", file.stem).lower()
        if names := [match["name"] for match in _IN_FILE_NAME.finditer(words)]:
            return names[-1]
        # An unusual name such as `minival` counts only for the split that was asked for.
        return self.wanted if self.wanted and self.wanted.lower() in words else None

    def report_if_training(self, names: Iterable[str]) -> None:
        """Tell the user if held-out images were wanted, but these splits are for training."""
        if self.wanted == HELD_OUT and any(split_kind(name) in _TRAINING_KINDS for name in names):
            cause = "training split was read for evaluation, so a model may have seen its images"
            self.assumed[cause] = 1

    def finish(self) -> str | None:
        """Return the name of the split that was read, or None if the source was read whole."""
        matching = self._matching(self.chosen)
        if not matching and self.wanted not in _PREFERENCES:
            content = f"It holds only {self.chosen[0]!r}" if self.chosen else "It is not divided"
            raise ValueError(
                f"{self.path} has no split {self.wanted!r}. {content}, so leave `split` (--split) "
                "out, or give another path."
            )
        self.report_if_training(matching or self.chosen)
        return ", ".join(matching or self.chosen) or None

    def _matching(self, names: list[str]) -> list[str]:
        """Return the names that fit the request best, or none."""
        kinds: Iterable[str | None]
        if self.wanted is None or self.wanted == HELD_OUT:
            kinds = _PREFERENCES[self.wanted]
        elif exact := [name for name in names if name.lower() == self.wanted.lower()]:
            return exact
        else:  # A request with a year is not met by another year.
            kinds = [split_kind(self.wanted)] if self.wanted.isalpha() else []
        groups = ([name for name in names if kind and split_kind(name) == kind] for kind in kinds)
        return next(filter(None, groups), [])

    def _names_in_path(self) -> list[str]:
        folder, in_file = Path(os.path.normpath(self.path.absolute())), None
        if folder.is_file():
            folder, in_file = folder.parent, self.name_in_file(folder)
        while folder.name.lower() in _LABEL_FOLDERS:
            folder = folder.parent
        return list(dict.fromkeys(filter(None, (in_file, split_in_folders(Path(folder.name))))))


def split_kind(name: str) -> str | None:
    """Return "train", "val", "test" or "trainval" if the name is a usual spelling of that split.

    >>> split_kind("Validation"), split_kind("train2017"), split_kind("trains")
    ('val', 'train', None)
    """
    match = re.fullmatch(_SPLIT, name.lower())
    return next((kind for kind in _PREFERENCES[None] if match and match[kind]), None)


def split_in_folders(folders: Path) -> str | None:
    """Return the first split that one of the folders in a relative path is named after."""
    matches = (_IN_FOLDER_NAME.fullmatch(name.lower()) for name in folders.parts)
    return next((match["name"] for match in matches if match), None)
