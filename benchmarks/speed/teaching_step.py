"""A teaching step against a plain one."""

import functools
from collections.abc import Callable
from pathlib import Path

import keras

import comp_keras as ck
from benchmarks.runs import Bench, Tables
from benchmarks.speed import timing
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


def _scenes(data: Path, count: int, side: int) -> ck.data.Scenes:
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


def report(bench: Bench) -> Tables:
    rows = {}
    for name, (network, batch_size) in NETWORKS.items():
        scenes = _scenes(bench.data, batch_size, network().input_shape[1])
        plain, taught = step_times(network, scenes).values()
        titles = "Teaching (ms)", "Plain (ms)"
        rows[f"{name}, batch of {batch_size}"] = timing.ratio_row(taught, plain, titles, TARGET)
    return {"teaching step": rows}
