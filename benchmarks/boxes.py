"""What a model learns from boxes alone: masks, hidden shares, order and classes, against baselines.

The model, all features and each finished measure are kept, so an interrupted command goes on.
"""

import argparse
import json
from pathlib import Path

import keras

import comp_keras as ck
from benchmarks import box_measures, runs
from benchmarks.box_baselines import BoxProbe
from benchmarks.feature_cache import FeatureCache
from benchmarks.occlusion import BACKBONES

MEASURES = ("voc-masks", "coco-masks", "kitti", "order", "accuracy", "time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that docs/results.md describes")
    parser.add_argument("--out", type=Path, default=Path("runs/boxes"))
    parser.add_argument("--backbone", choices=BACKBONES, default="dinov2")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    args = parser.parse_args()
    data, folder, read = args.data, args.out / args.backbone, ck.data.read_boxes
    folder.mkdir(parents=True, exist_ok=True)
    train = read(data / "voc_photos/train")
    base = ck.pretrained(BACKBONES[args.backbone], image_size=224)
    names = train.class_names
    model = ck.compositional_net(base, len(names), preprocess="raw", class_names=names, seed=0)
    cache = FeatureCache(model.backbone, folder / "boxes-224.sqlite", args.backbone == "dinov2")
    if not (saved := folder / "boxes.keras").exists():
        with cache.serving_adapt():
            model.adapt(train)
        model.save(saved)
    model = cache.serving(keras.saving.load_model(saved))

    def coco_photos() -> list[ck.data.Photos]:
        return [read(file) for file in sorted(data.glob("coco_tiny/annotations/*.json"))]

    measures = {
        "voc-masks": lambda: box_measures.masks(model, [read(data / "voc_instances/test.json")]),
        "coco-masks": lambda: box_measures.masks(model, coco_photos(), least_side=32),
        "kitti": lambda: box_measures.kitti(model, read(data / "kitti")),
        "order": lambda: box_measures.order(model, data, "test"),
        "accuracy": lambda: box_measures.accuracy(
            model, BoxProbe(cache, train), read(data / "voc_photos/test")
        ),
        "time": lambda: box_measures.time(
            keras.saving.load_model(saved), read(data / "voc_photos/test")[:12]
        ),
    }
    for name in args.measures:
        if not (path := folder / f"{name}.json").exists():
            runs.write_json(path, measures[name]())
        rows = ([key, str(value)] for key, value in json.loads(path.read_text()).items())
        print(runs.markdown_table([name, args.backbone], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
