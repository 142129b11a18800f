"""The `tf-blocksparse` command, which is also `python -m tf_blocksparse`."""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from tf_blocksparse._self_check import check
from tf_blocksparse.graph._context import TARGETS
from tf_blocksparse.graph._optimize import DEFAULT_TOLERANCE
from tf_blocksparse.graph.saved_model.command import optimize_folder
from tf_blocksparse.pruning._folder import prune_folder


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tf-blocksparse")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("check", help="print what is installed, and check each op (the default)")
    optimize = commands.add_parser("optimize", help="write a faster copy of a SavedModel")
    optimize.add_argument("source", type=Path, metavar="SAVED_MODEL")
    optimize.add_argument("destination", type=Path, metavar="NEW_FOLDER")
    optimize.add_argument("--quantize", choices=["int8"], help="of products and large embeddings")
    optimize.add_argument(
        "--target",
        choices=TARGETS,
        help="stock writes only TensorFlow's ops, for TensorFlow Serving (default: this machine)",
    )
    optimize.add_argument(
        "--examples",
        type=Path,
        metavar="FILE",
        help="inputs to compare and prune on: an .npz by input name, or a TensorFlow Serving "
        "request in JSON",
    )
    optimize.add_argument(
        "--tolerance",
        type=float,
        default=DEFAULT_TOLERANCE,
        metavar="E",
        help="with --quantize and --examples, the most error of any output (default: %(default)s)",
    )
    amount = optimize.add_mutually_exclusive_group()
    amount.add_argument(
        "--density", type=float, metavar="D", help="prune on the examples, to this share of weights"
    )
    amount.add_argument(
        "--speedup", type=float, metavar="S", help="prune on the examples, until S times faster"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    options = vars(_parser().parse_args(arguments))
    if options.pop("command") != "optimize":
        return check()
    density, speedup = options.pop("density"), options.pop("speedup")
    if density is not None or speedup is not None:
        options["prune"] = functools.partial(prune_folder, density, speedup)
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel("ERROR")  # Loading into a Session warns of TensorFlow 1's deprecated names.
    try:
        optimize_folder(**options)
    finally:
        logger.setLevel(level)
    return 0


if __name__ == "__main__":
    sys.exit(main())
