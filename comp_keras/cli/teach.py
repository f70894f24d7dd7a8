"""`comp-keras teach`"""

import argparse

from comp_keras.backbones.graph import Graph
from comp_keras.backbones.tokens import refuse_transformer
from comp_keras.cli.console import progress_mode, progress_to_stderr
from comp_keras.cli.loading import load_backbone, load_coco, open_workspace
from comp_keras.workflows.outputs import check_model_path
from comp_keras.workflows.training import teach


def run(args: argparse.Namespace) -> None:
    check_model_path(args.out)
    if not args.learning_rate > 0:
        raise ValueError(f"--learning-rate must be positive, but is {args.learning_rate}.")
    coco = load_coco(args, args.classes)
    backbone = load_backbone(args)
    refuse_transformer(Graph(backbone.model))
    coco.check_images()
    files = [record.path for record in coco.records]
    with open_workspace(args, files) as workspace, progress_to_stderr():
        model = teach(
            backbone,
            coco,
            workspace,
            epochs=args.epochs,
            batch_size=args.batch_size,
            learning_rate=args.learning_rate,
            seed=args.seed,
            verbose=progress_mode(),
            layers=args.layers,
            variant=args.variant,
        )
        workspace.finish(model)
