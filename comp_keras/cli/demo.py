"""`comp-keras demo`"""

import argparse

from comp_keras.cli.console import note
from comp_keras.workflows.demo import show_compositional_net, show_teaching
from comp_keras.workflows.outputs import require_writable


def run(args: argparse.Namespace) -> None:
    require_writable(args.out)
    for show in (show_compositional_net, show_teaching):
        for text in show(args.out, note):
            print(text, flush=True)
    print(f"\nPictures, models and exports are in {args.out}.")
