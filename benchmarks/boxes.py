"""What a model learns from boxes alone: masks, hidden shares, order and classes, against baselines.

The models, all features and each finished measure are kept, so an interrupted command goes on.
"""

import argparse
import functools
import json
from pathlib import Path

import keras

import comp_keras as ck
from benchmarks import box_measures, runs
from benchmarks.box_baselines import BoxProbe
from benchmarks.feature_cache import FeatureCache
from benchmarks.occlusion import BACKBONES

MEASURES = ("desk", "kitti-order", "order", "kitti", "voc-masks", "coco-masks", "accuracy", "time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("--out", type=Path, default=Path("runs/boxes"))
    parser.add_argument("--backbone", choices=BACKBONES, default="dinov2")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    args = parser.parse_args()
    data, folder, read = args.data, args.out / args.backbone, ck.data.read_boxes
    folder.mkdir(parents=True, exist_ok=True)
    base = ck.pretrained(BACKBONES[args.backbone], image_size=224)
    cache = FeatureCache(ck.compositional_net(base, 2).backbone, folder / "boxes-224.sqlite")

    @functools.cache
    def model(name: str = "voc_photos") -> ck.CompositionalNet:
        """Return the default model of a data set's training photos."""
        if not (saved := folder / f"{name}.keras").exists():
            photos = read(data / name / "train")
            names = photos.class_names
            new = ck.compositional_net(
                base, len(names), preprocess="raw", class_names=names, seed=0
            )
            with cache.serving_adapt():
                new.adapt(photos)
            new.save(saved)
        return cache.serving(keras.saving.load_model(saved))

    def coco_photos() -> list[ck.data.Photos]:
        return [read(file) for file in sorted(data.glob("coco_tiny/annotations/*.json"))]

    def time() -> box_measures.Rows:
        model()  # The timing needs a copy that does not use the cache.
        uncached = keras.saving.load_model(folder / "voc_photos.keras")
        return box_measures.time(uncached, read(data / "voc_photos/test")[:12])

    measures = {
        "desk": lambda: box_measures.desk(model("desk"), data / "desk/test"),
        "kitti-order": lambda: box_measures.kitti_order(model(), read(data / "kitti")),
        "order": lambda: box_measures.pasted_order(model(), data, "test"),
        "kitti": lambda: box_measures.kitti(model(), read(data / "kitti")),
        "voc-masks": lambda: box_measures.masks(model(), [read(data / "voc_instances/test.json")]),
        "coco-masks": lambda: box_measures.masks(model(), coco_photos(), least_side=32),
        "accuracy": lambda: box_measures.accuracy(
            model(),
            BoxProbe(cache, read(data / "voc_photos/train")),
            read(data / "voc_photos/test"),
        ),
        "time": time,
    }
    for name in args.measures:
        if not (path := folder / f"{name}.json").exists():
            runs.write_json(path, measures[name]())
        rows = ([key, str(value)] for key, value in json.loads(path.read_text()).items())
        print(runs.markdown_table([name, args.backbone], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
