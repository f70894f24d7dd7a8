"""Scenes whose backgrounds give the class away, in the manner of Waterbirds."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import KMeans
from sklearn.preprocessing import normalize

from benchmarks.pictures import npz_cutouts
from comp_keras.backbones.resnet import pretrained_resnet
from comp_keras.core.aliases import Array
from comp_keras.data.images import read_images
from comp_keras.data.resizing import resize_array
from comp_keras.data.scenes import Cutouts, Scenes, compose_scenes, split_backgrounds

USUAL_SHARE = 0.95  # Of the training scenes.


class Stage(NamedTuple):
    """All that scenes are composed of."""

    cutouts: Cutouts
    backgrounds: Sequence[Sequence[Array]]  # Each class's own.
    side: int
    object_scale: tuple[float, float]

    def scenes(self, count: int, usual_share: float, seed: int) -> Scenes:
        """Compose as many scenes of each class. An unusual one has another class's background."""
        parts, per_class = [], count // len(self.backgrounds)
        usual_count = round(usual_share * per_class)
        for label, own in enumerate(self.backgrounds):
            objects = self.cutouts.take(np.flatnonzero(self.cutouts.labels == label))
            others = [image for group in self.backgrounds if group is not own for image in group]
            for kind, drawn in enumerate(((own, usual_count), (others, per_class - usual_count))):
                state = int(np.random.default_rng([seed, label, kind]).integers(2**31))
                layout = {"image_size": self.side, "object_scale": self.object_scale}
                parts.append(compose_scenes(objects, *drawn, **layout, seed=state))
        arrays = (np.concatenate([part.inputs[key] for part in parts]) for key in parts[0].inputs)
        return Scenes(*arrays, self.cutouts.class_names)


def on_textures(data: Path, seed: int) -> list[Stage]:
    """Return the training, validation and test stages: 32 px, and eight textures per class."""
    textures = read_images(data / "textures" / "train")
    rows = np.random.default_rng(seed).permutation(len(textures))[:64].reshape(8, 8)
    groups = [[textures[row] for row in own] for own in rows]
    return [Stage(cutouts, groups, 32, (0.7, 0.88)) for cutouts in _objects(data)]


def on_landscapes(data: Path, seed: int) -> list[Stage]:
    """As `on_textures`, at 96 px. Each class has a kind of landscape, and each part its own photos.

    The kinds are clusters of ResNet-18's features, evened out to one size.
    """
    parts = (
        *split_backgrounds(read_images(data / "backgrounds" / "train")),
        read_images(data / "backgrounds" / "test"),
    )
    network = pretrained_resnet()
    maps = (
        network.predict(np.stack([resize_array(x, (128, 128)) for x in p]), verbose=0)
        for p in parts
    )
    features = [normalize(x.mean(axis=(1, 2))) for x in maps]
    kinds = KMeans(8, n_init=10, random_state=0).fit(features[0])
    kind_of_class, stages = np.random.default_rng(seed).permutation(8), []
    for cutouts, photos, rows in zip(_objects(data), parts, features, strict=True):
        seats = np.arange(len(photos)) % 8
        kind_of = seats[linear_sum_assignment(kinds.transform(rows)[:, seats] ** 2)[1]]
        groups = [[photos[i] for i in np.flatnonzero(kind_of == kind)] for kind in kind_of_class]
        stages.append(Stage(cutouts, groups, 96, (0.35, 0.6)))
    return stages


def _objects(data: Path) -> tuple[Cutouts, Cutouts, Cutouts]:
    rest, test = npz_cutouts(data / "eth80.npz").split(0.2)
    return (*rest.split(0.25), test)
