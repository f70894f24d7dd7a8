"""`comp-keras train`"""

import argparse
from pathlib import Path

from comp_keras.cli.console import note, progress_mode, progress_to_stderr
from comp_keras.cli.loading import is_coco, load_backbone, load_coco, open_workspace
from comp_keras.compnet.net import compositional_net
from comp_keras.data.crops import CocoCrops
from comp_keras.data.folders import ImageFolder, LabelledImages
from comp_keras.pixels.files import list_files, read_images
from comp_keras.workflows.outputs import check_model_path
from comp_keras.workflows.training import train


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    data, files = _training_images(args)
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
    data.check_images()

    files = [*files, *(path for folder in args.backgrounds for path in list_files(folder)[0])]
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


def _training_images(args: argparse.Namespace) -> tuple[LabelledImages, list[Path]]:
    if is_coco(args.data):
        coco = load_coco(args, args.classes)
        return CocoCrops(coco, all_classes=False), [record.path for record in coco.records]
    if args.classes or args.coco_sub or args.images or args.min_area:
        raise ValueError("--classes, --coco-sub, --images and --min-area are for a COCO file only.")
    folder = ImageFolder(args.data)
    note(folder.summary())
    return folder, folder.paths
