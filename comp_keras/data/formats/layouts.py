"""The usual folders of data sets: where labels, images and the lists of each split are kept."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from comp_keras.core.class_names import canonical_name
from comp_keras.data.formats.annotations import ParsedLabels, Request, read_rows
from comp_keras.data.formats.finding import ANY_SUFFIX, IMAGE_FOLDERS
from comp_keras.data.formats.splits import split_in_folders, split_kind
from comp_keras.data.images import IMAGE_SUFFIXES, is_system_file, walk_files

LABEL_FOLDERS = ("annotations", "labels", "label_2", "label_02", "xml", "xmls", "json", "jsons")


def label_files(path: Path, suffix: str) -> list[Path]:
    """Return all files with a suffix under a folder. If `path` is a file, return only that."""
    return [p for p in walk_files(path) if p.suffix.lower() == suffix] if path.is_dir() else [path]


def child(folder: Path, *names: str) -> Path | None:
    """Return a folder's entry with the first of the lower-case names, in any letter case."""
    entries = (
        {path.name.lower(): path for path in sorted(folder.iterdir())} if folder.is_dir() else {}
    )
    return next((entries[name] for name in names if name in entries), None)


def existing(paths: Iterable[Path | None]) -> list[Path]:
    return [path for path in paths if path is not None and os.path.exists(path)]  # noqa: PTH110


def images_in(folder: Path) -> list[Path]:
    """List the images that lie directly in a folder, sorted by name."""
    paths = (path for path in folder.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(path for path in paths if not is_system_file(Path(path.name)))


def image_folders(path: Path) -> list[Path]:
    """List where the images of a file such as `annotations/instances_val2017.json` may be."""
    folder, stem = path.parent, path.stem.lower()
    split = stem.removesuffix("_labels").rpartition("_")[2]
    folders = [child(folder, stem, stem.removesuffix("_labels"), split), folder]
    folders.append(child(folder, "images"))
    if folder.absolute().name.lower() in ("annotations", "labels", "data"):
        above = folder.absolute().parent
        images = child(above, "images", "data", "jpegimages")
        splits = [p for p in sorted(above.iterdir()) if split_kind(p.name)]
        folders += [child(above, split), images and child(images, split), images]
        folders += [p for p in splits if split_kind(p.name) == split_kind(split)]
    return [folder for folder in existing(folders) if folder.is_dir()]


def image_names(files: Iterable[Path], folder: Path) -> dict[Path, str]:
    """Name the image of each label file that is called after it, relative to `folder`.

    A subfolder of labels stands for the images beside it, so `2012/Annotations/a.xml` names
    `2012/JPEGImages/a.*`, and no other image called `a`.
    """
    files = list(files)
    homes = {parent: _image_home(parent, folder) for parent in {file.parent for file in files}}
    return {file: str(homes[file.parent] / (file.stem + ANY_SUFFIX)) for file in files}


def _image_home(labels: Path, folder: Path) -> Path:
    relative = labels.relative_to(folder)
    for parent in (relative, *relative.parents):
        if parent.name.lower() in LABEL_FOLDERS and not images_in(labels):
            images = child(folder / parent.parent, *IMAGE_FOLDERS)
            return parent.parent / (images.name if images else "") / relative.relative_to(parent)
    return relative


class LabelFolder:
    """A folder with one label file per image, as VOC and labelme have it.

    Attributes:
        parsed: Its `files` are those of the wanted split, and its `roots` hold the images.
    """

    def __init__(self, request: Request, suffix: str) -> None:
        source = child(request.path, "annotations") or request.path
        folder = source if source.is_dir() else source.parent
        above = folder.absolute().parent if source == request.path else request.path
        roots = [folder]
        if folder.absolute().name.lower() in LABEL_FOLDERS:
            roots = existing([child(above, *IMAGE_FOLDERS) or above, folder])
        files = label_files(source, suffix)
        self.parsed, self._stems = ParsedLabels(roots, files), {file.stem for file in files}
        self.parsed.files = files_of_split(files, folder, above, request, self.parsed)
        self._folder, self._names = folder, image_names(self.parsed.files, folder)

    def names(self, file: Path, stated: str) -> list[str]:
        """List the possible names of a label file's image, given the name that the file states.

        The label file's own name counts most, because the stated one goes stale when files are
        renamed or copied. It may then be that of another label file's image.
        """
        own, image = self._names[file], Path(stated.strip().replace("\\", "/"))
        if image.stem == file.stem and image.suffix.lower() in IMAGE_SUFFIXES:
            if image.parts[0] == "..":  # labelme states the way from the label file to the image.
                return [str(file.parent.relative_to(self._folder) / image), own]
            return [str(Path(own).with_name(image.name)), own]
        is_taken = image.stem in self._stems or existing([file.parent / (image.stem + file.suffix)])
        return [own] if is_taken or not image.name else [own, stated]


def files_of_split(
    files: list[Path], folder: Path, above: Path, request: Request, parsed: ParsedLabels
) -> list[Path]:
    """Keep the label files of the wanted split, which lists of images or else subfolders show.

    Args:
        files: All label files.
        folder: The folder that holds them.
        above: The folder of the data set, which may hold `ImageSets`.
        request: Its `splits` make the choice.
        parsed: It counts what is skipped.
    """
    splits = request.splits
    # The lists do not apply to a single file, unless the user names one of them.
    uses_lists = request.path.is_dir() or splits.named
    lists = _image_sets(files, folder, above, request, parsed) if uses_lists else {}
    if not lists:
        return splits.choose_files(files, folder)
    if splits.reads_all(lists):
        return files
    listed = set().union(*(lists[name] for name in splits.choose(lists, request.path)))
    # `trainval` holds the validation images too, but is trained on only if there is no `train`.
    training = [name for name in lists if split_kind(name) == "train"] or lists
    splits.report_if_training(name for name in training if lists[name] & listed)
    if unlisted := sorted(set(files).difference(*lists.values())):
        cause = "label files are in no list of a split, and were left out"
        parsed.assumed.add(cause, unlisted[0], len(unlisted))
    return [file for file in files if file in listed]


def _image_sets(
    files: list[Path], folder: Path, above: Path, request: Request, parsed: ParsedLabels
) -> dict[str, set[Path]]:
    """Return the label files of each split that has a list, such as `ImageSets/Main/val.txt`.

    VOC also has a list for each class, which counts only if it is asked for. A list that names none
    of the files is left out.
    """
    # The folder may hold several data sets with their own lists, as `VOCdevkit` does.
    files_by_root = defaultdict(list, {root: list(files) for root in (above, folder, request.path)})
    for file in files:
        for parent in file.relative_to(folder).parents:
            if parent.name.lower() == "annotations" and parent.parent.name:
                files_by_root[folder / parent.parent].append(file)
    lists: dict[str, set[Path]] = defaultdict(set)
    named = (request.splits.named or "").lower()
    # Lists that lie loose in the given folder count only if no subfolders show the splits.
    in_folders = any(split_in_folders(p.relative_to(folder)) for p in {f.parent for f in files})
    for root, own_files in files_by_root.items():
        for listing in _listings(root, loose=root == request.path and not in_folders):
            name = listing.stem.lower()
            kind = name.removesuffix("_list")  # PaddleX writes `train_list.txt`.
            # KITTI's `test.txt` lists the images of `testing`, which are numbered like the others.
            if kind == "test" and child(root, "training") and child(root, "testing"):
                continue
            if (split_kind(kind) or name == named) and listing not in own_files:
                with parsed.skipping("unreadable lists of images"):
                    listed = _listed_files(listing, own_files, folder)
                    lists[name if name == named else kind] |= listed
    return {name: listed for name, listed in lists.items() if listed}


def _listings(root: Path, loose: bool) -> list[Path]:
    """Return the text files of the first of the usual places for lists that has any."""
    sets = child(root, "imagesets")
    places = [sets and child(sets, "main"), sets, sets and child(sets, "segmentation")]
    for place in existing([*places, root if loose else None]):
        if listings := sorted(place.glob("[!.]*.[tT][xX][tT]")):
            return listings
    return []


def _listed_files(listing: Path, files: list[Path], folder: Path) -> set[Path]:
    """Return the label files that a list names. It may give their images' paths instead."""
    by_name = defaultdict(list)
    for file in files:
        for name in _tails(file.relative_to(folder).with_suffix("")):
            by_name[name].append(file)
    listed: set[Path] = set()
    for _, words in read_rows(listing):
        # The whole line is the name, unless more columns follow it.
        paths = [Path(text.replace("\\", "/")) for text in (" ".join(words), words[0])]
        names = (name for p in paths for form in (p, p.parent / p.stem) for name in _tails(form))
        listed.update(next((by_name[name] for name in names if name in by_name), ()))
    return listed


def _tails(path: Path) -> list[str]:
    """List a path without more and more of its leading folders, and without those of the layout."""
    folders = [p for p in path.parent.parts if p.lower() not in (*LABEL_FOLDERS, *IMAGE_FOLDERS)]
    parts = [*folders[-3:], path.name]
    return [canonical_name("/".join(parts[start:])) for start in range(len(parts))]
