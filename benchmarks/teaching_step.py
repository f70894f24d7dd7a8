"""A teaching step against a plain one, and what skipping black pixels could save."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np

import comp_keras as ck
from benchmarks import runs, timing
from comp_keras.backbones.graph import Graph
from comp_keras.core.labels import Crossentropy

TARGET, CLASSES = 2.1, 20


def _resnet() -> keras.Model:
    base = ck.pretrained_resnet(image_size=(128, 128))
    return keras.Sequential(
        [base, keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(CLASSES)]
    )


NETWORKS: dict[str, tuple[Callable[[], keras.Model], int]] = {
    "MNIST network, 120 px": (lambda: ck.paper_cnn("mnist", CLASSES), 16),
    "Small network, 48 px": (lambda: ck.paper_cnn("mnist", CLASSES, scale=0.5, image_size=48), 32),
    "ResNet-18, 128 px": (_resnet, 16),
}


def _scenes(data: Path | None, count: int, side: int) -> ck.data.Scenes:
    if not data:
        return ck.data.toy_scenes(count, image_size=side, objects=2)
    folder = data / "voc_instances"
    coco = ck.data.CocoInstances(folder / "train.json", folder / "train", keep_empty=False)
    coco.records = coco.records[:count]
    return coco.scenes((side, side))


def step_times(network: Callable[[], keras.Model], scenes: ck.data.Scenes) -> dict[str, float]:
    plain, taught = network(), ck.teach_compositionality(network())
    plain.compile("adam", Crossentropy(from_logits=True))
    labels = scenes.labels.argmax(axis=1)
    work = {
        "plain": functools.partial(plain.train_on_batch, scenes.images.astype("float32"), labels),
        "taught": functools.partial(taught.train_on_batch, scenes.inputs, labels),
    }
    return timing.median_milliseconds(work, 12)


def needed_shares(model: keras.Model, scenes: ck.data.Scenes) -> tuple[float, float]:
    """Return the shares of the masked stream's arithmetic that an exact shortcut must still do.

    A position may be skipped where it has the value that it has for a wholly black image. The
    first share skips each such position. The second crops each batch to its objects' largest box,
    which is what dense convolutions could use.
    """
    rng = np.random.default_rng(0)
    drawn = np.array([rng.choice(np.flatnonzero(row >= 0)) + 1 for row in scenes.object_labels])
    objects = scenes.images * (scenes.masks == drawn[:, None, None])[..., None]
    graph = Graph(model)
    batch = np.concatenate([objects, 0 * objects[:1]]).astype("float32")
    values, costs, shares = graph.run(batch, graph.outputs), [], []
    for step in graph.steps:
        if isinstance(step.operation, keras.layers.Conv2D):
            maps = np.asarray(values[step.outputs[0]])
            differs = ~np.isclose(maps[:-1], maps[-1], rtol=1e-5, atol=1e-6).all(axis=-1)
            box = math.prod(differs.any(axis).mean(axis=1).max() for axis in (1, 2))
            costs.append(differs[0].size * math.prod(step.operation.kernel.shape))
            shares.append((differs.mean(), box))
    return tuple(np.average(shares, axis=0, weights=costs))


def report(data: Path | None) -> str:
    rows = []
    for name, (network, batch_size) in NETWORKS.items():
        scenes = _scenes(data, batch_size, network().input_shape[1])
        plain, taught = step_times(network, scenes).values()
        figures = f"{plain:.0f}", f"{taught:.0f}", f"{taught / plain:.2f}"
        shares = (f"{share:.0%}" for share in needed_shares(network(), scenes))
        met = timing.verdict(taught <= TARGET * plain, TARGET)
        rows.append([name, str(batch_size), *figures, met, *shares])
    header = ["Network", "Batch", "Plain (ms)", "Teaching (ms)", "Ratio", "Target"]
    return runs.markdown_table([*header, "Needed positions", "Needed box"], rows)
