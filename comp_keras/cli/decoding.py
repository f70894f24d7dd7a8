"""`ImageDecoder`: how every command reads images, and gets past those that are damaged.

`predict` and `evaluate` decode each image as they come to it. Training cannot leave an image out
midway, so `train`, `teach` and `explain` first decode all of them once, with `check`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from comp_keras.cli.outputs import note
from comp_keras.core.aliases import Array
from comp_keras.core.progress import loop_bar
from comp_keras.data.folders import ImageFolder, take_rows
from comp_keras.data.images import read_image, read_small
from comp_keras.data.photos import Photo, Photos

Source = TypeVar("Source", Path, Photo)
Data = TypeVar("Data", bound=ImageFolder | Photos)


class ImageDecoder:
    """Decodes image files and photos. One that cannot be read is skipped, and named at once.

    Attributes:
        damaged: The files that have been skipped so far.
    """

    def __init__(self) -> None:
        self.damaged: set[Path] = set()

    def decode(
        self, sources: Iterable[Source], read_file: Callable[[Path], Any] = read_image
    ) -> Iterator[tuple[Source, Any]]:
        """Yield each file or photo that can be read, with its pixels or what `read_file` gives."""
        for source in sources:
            try:
                pixels = source.read() if isinstance(source, Photo) else read_file(source)
            except (ValueError, OSError) as error:
                self.skip(source.path if isinstance(source, Photo) else source, error)
            else:
                yield source, pixels

    def decode_with_bar(
        self, sources: Sequence[Source], title: str
    ) -> Iterator[tuple[Source, Array]]:
        """As `decode`, under a progress bar. It is an error if not one of them can be read."""
        count = 0
        for decoded in self.decode(loop_bar(sources, title, unit="image")):
            count += 1
            yield decoded
        if not count:
            raise ValueError("Not one of the images can be read. Check the files named above.")
        if count < len(sources):
            note(f"Using the {count:,} of {len(sources):,} images that can be read.")

    def skip(self, path: Path, error: Exception) -> None:
        self.damaged.add(path)
        note(f"comp-keras: skipped: {error}")

    def check(self, data: Data) -> Data:
        """Decode every image once, and return the data without the damaged ones."""
        sources: Sequence[Any] = data.paths if isinstance(data, ImageFolder) else data
        for _ in self.decode_with_bar(sources, "Checking the images"):
            pass
        return self.without_damaged(data)

    def without_damaged(self, data: Data) -> Data:
        """Return the data without the images that have been skipped so far."""
        if isinstance(data, Photos):
            photos = data.replace(photo for photo in data if photo.path not in self.damaged)
            if not any(len(photo.boxes) for photo in photos):
                raise ValueError(
                    f"No photo of {data.source} with a box can be read. Check the images."
                )
            return cast(Data, photos)
        rows = [row for row, path in enumerate(data.paths) if path not in self.damaged]
        return cast(Data, take_rows(data, rows))

    def read_shrunk(self, files: Sequence[Path], flag: str) -> list[Array]:
        """Read the backgrounds, textures or cut-outs of a flag, and say how many there are."""
        if not files:
            return []
        images = [pixels for _, pixels in self.decode(files, read_small)]
        if not images:
            raise ValueError(f"No image of {flag} can be read. Check them, or leave {flag} out.")
        cut_outs = sum(image.shape[-1] == 4 for image in images)
        note(f"{flag}: {len(images) - cut_outs:,} opaque images and {cut_outs:,} RGBA cut-outs")
        return images
