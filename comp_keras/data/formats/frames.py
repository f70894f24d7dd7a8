"""Finding the image of each frame, for the formats of videos, which give only frame numbers."""

import itertools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from comp_keras.data.formats.finding import ImageFinder
from comp_keras.data.photos import Tally

CVAT_FRAME = "frame_{:06d}"  # What CVAT calls the frames of a video, counting from 0.

_LAST_NUMBER = re.compile(r"(?<!\d)\d{1,18}$")


def sequence_images(*places: Sequence[Path]) -> list[Path]:
    """Return the images of the first place that has any, sorted, if they all lie in one folder."""
    files = next(filter(None, (ImageFinder(roots).files for roots in places)), [])
    return sorted(files) if len({file.parent for file in files}) == 1 else []


def frame_files(
    files: list[Path], frames: Collection[int], assumed: Tally, *, first: int, by_cvat: bool
) -> dict[int, Path]:
    """Return the frame that each image of a sequence shows.

    Args:
        files: The images, sorted by name.
        frames: The numbers of the frames that have labels.
        assumed: It counts the images whose names leave a doubt.
        first: The number that the labels give to the first frame.
        by_cvat: Whether CVAT wrote the labels.
    """
    if not files or not frames:
        return {}
    numbered = {int(match[0]): file for file in files if (match := _LAST_NUMBER.search(file.stem))}
    is_complete = len(files) > max(frames) - first
    if len(numbered) == len(files) and len({_LAST_NUMBER.sub("", f.stem) for f in files}) == 1:
        if by_cvat and all(file.stem == CVAT_FRAME.format(n) for n, file in numbered.items()):
            # A video's tracks name its own frames, but MOT counts only those of the task, which
            # may start later and skip frames at a fixed step.
            in_order = sorted(numbered)
            steps = {later - earlier for earlier, later in itertools.pairwise(in_order)}
            if first == 1 and is_complete and len(steps) == 1:
                return {count: numbered[n] for count, n in enumerate(in_order, start=1)}
            return {number + first: file for number, file in numbered.items()}
        starts_at_zero = 0 in numbered and 0 not in frames
        # CVAT counts the images of a task, whatever numbers their names have.
        is_decimal = files[0].stem.isdecimal() and not (
            by_cvat and numbered.keys().isdisjoint(frames)
        )
        names_frames = is_decimal or min(numbered) <= 1
        if first == 1 and not starts_at_zero and (names_frames or not is_complete):
            return numbered
        if not is_complete:
            assumed.add("images were matched to frames by their number", files[0], len(files))
            return {number + first * starts_at_zero: file for number, file in numbered.items()}
        if not by_cvat or min(numbered) <= 1:  # By name, `10.jpg` would come before `9.jpg`.
            files = [numbered[number] for number in sorted(numbered)]
    if not is_complete:
        return {}
    assumed.add(f"images were taken for the frames from {first} on, in order", files[0], len(files))
    return dict(enumerate(files, start=first))
