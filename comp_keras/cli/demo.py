"""`comp-keras demo`"""

import argparse

from comp_keras.cli.console import note
from comp_keras.workflows.demo import show_compositional_net, show_photos, show_teaching, small_cnn
from comp_keras.workflows.outputs import require_writable


def run(args: argparse.Namespace) -> None:
    require_writable(args.out)
    cnn = small_cnn(note)
    for tables in (
        show_photos(cnn, args.out, note),
        show_compositional_net(cnn, args.out, note),
        show_teaching(args.out, note),
    ):
        for text in tables:
            print(text, flush=True)
    print(f"\nPictures, models and exports are in {args.out}. Start with boxes.png.")
