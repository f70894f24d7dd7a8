"""`comp-keras train`"""

import argparse
from pathlib import Path

from comp_keras.cli.console import note, progress_mode, progress_to_stderr
from comp_keras.cli.loading import files_of, load_backbone, load_data, open_workspace, readable
from comp_keras.compnet.batches import MAX_BACKGROUNDS, at_most
from comp_keras.compnet.model import CompositionalNet
from comp_keras.compnet.net import compositional_net
from comp_keras.core.aliases import Array
from comp_keras.core.photos import Photos
from comp_keras.core.progress import Progress
from comp_keras.data.folders import ImageFolder
from comp_keras.pixels.files import image_files, read_small
from comp_keras.workflows.outputs import check_model_path
from comp_keras.workflows.training import claimed_cache, train


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    progress = Progress(verbose=True)
    with claimed_cache(args.cache) as cache:
        with progress.timed("reading"):
            model, data, backgrounds, files = _read(args)
        with open_workspace(args, files) as workspace, progress_to_stderr():
            with progress.timed("training"):
                options = {"epochs": args.epochs, "verbose": progress_mode(), "cache": cache}
                model = train(model, data, backgrounds, workspace, **options)
            with progress.timed("saving"):
                workspace.finish(model)
    for layer, settings in model.fitted_settings.items():
        values = (
            f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in settings.items()
        )
        note(f"{layer}: {', '.join(values)}")
    progress.show_seconds("The run")


def _read(
    args: argparse.Namespace,
) -> tuple[CompositionalNet, ImageFolder | Photos, list[Array], list[Path]]:
    """Return a new model, its data and backgrounds, and the files that those are in."""
    data = load_data(args, None)
    if isinstance(data, Photos):
        data = _with_used_classes(readable(data))
    if len(data.class_names) < 2:
        raise ValueError(f"{args.data} has only the class {data.class_names[0]!r}. Add another.")
    all_backgrounds = image_files(args.backgrounds)
    backgrounds = [read_small(path) for path in at_most(MAX_BACKGROUNDS, all_backgrounds)]
    if len(backgrounds) < len(all_backgrounds):
        note(f"Using {len(backgrounds):,} of the {len(all_backgrounds):,} backgrounds.")
    base, preprocess, size = load_backbone(args)
    model = compositional_net(
        base,
        len(data.class_names),
        layers=args.layers,
        recipe=args.recipe,
        preprocess=preprocess,
        image_size=size,
        class_names=data.class_names,
        seed=args.seed,
    )
    if not isinstance(data, Photos):
        data.check_images()
    return model, data, backgrounds, [*files_of(data), *all_backgrounds]


def _with_used_classes(photos: Photos) -> Photos:
    """Leave out the classes without a box."""
    counts = photos.counts()
    if empty := [name for name, count in counts.items() if not count]:
        note(f"  left out {len(empty)} classes without a box, such as {empty[0]!r}")
    return photos.with_classes([name for name in counts if counts[name]])
