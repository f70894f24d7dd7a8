"""`comp-keras train`"""

import argparse

from comp_keras.cli.console import note, progress_mode, progress_to_stderr
from comp_keras.cli.loading import files_of, load_backbone, load_data, open_workspace
from comp_keras.compnet.net import compositional_net
from comp_keras.core.photos import Photos
from comp_keras.pixels.files import list_files, read_images
from comp_keras.workflows.outputs import check_model_path
from comp_keras.workflows.training import train


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    data = load_data(args, None)
    if isinstance(data, Photos):
        data = _trainable(data)
    if len(data.class_names) < 2:
        raise ValueError(f"{args.data} has only the class {data.class_names[0]!r}. Add another.")
    backgrounds = read_images(*args.backgrounds)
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

    files = [
        *files_of(data),
        *(path for folder in args.backgrounds for path in list_files(folder)[0]),
    ]
    workspace = open_workspace(args, files)
    with progress_to_stderr():
        model = train(
            model, data, backgrounds, workspace, epochs=args.epochs, verbose=progress_mode()
        )
    for layer, settings in model.fitted_settings.items():
        values = (
            f"{k} {v:.3g}" if isinstance(v, float) else f"{k} {v}" for k, v in settings.items()
        )
        note(f"{layer}: {', '.join(values)}")
    workspace.finish(model)


def _trainable(photos: Photos) -> Photos:
    """Leave out the photos that cannot be decoded, and then the classes without a box."""
    readable = []
    for photo in photos:
        try:
            photo.read()
            readable.append(photo)
        except (ValueError, OSError) as error:
            note(f"  skipped a photo: {error}")
    counts = photos.replace(readable).counts()
    if not any(counts.values()):
        raise ValueError(f"No photo of {photos.source} with a box can be read. Check the images.")
    if empty := [name for name, count in counts.items() if not count]:
        note(f"  left out {len(empty)} classes without a box, such as {empty[0]!r}")
    return photos.replace(readable).with_classes([name for name in counts if counts[name]])
