"""`tf-blocksparse optimize`."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._context import Int8Choices
from tf_blocksparse.graph._optimize import DEFAULT_TOLERANCE, check_options
from tf_blocksparse.graph._tolerance import within_tolerance
from tf_blocksparse.graph.saved_model import edit, protos
from tf_blocksparse.graph.saved_model.check import Check, Reference, cause_of
from tf_blocksparse.graph.saved_model.examples_file import ExamplesFile
from tf_blocksparse.graph.saved_model.serving import Served

# Writes a pruned copy of a folder, given the tags and the examples of each signature.
Prune = Callable[[Path, Path, list[str], dict[str, Any]], None]


def optimize_folder(
    source: Path,
    destination: Path,
    quantize: str | None = None,
    target: str | None = None,
    examples: Path | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    prune: Prune | None = None,
) -> None:
    """Writes an optimised copy of a SavedModel, and prints the report.

    The new folder appears whole and checked, or not at all. On any failure the process exits with
    one line that tells the cause.
    """
    with _or_exit(""):
        target, tolerance = check_options(quantize, target, tolerance, examples is not None)
    _check_folders(source, destination)
    with _or_exit(f"cannot load {source}: "):
        meta_graphs = [
            each for each in edit.read(source).meta_graphs if protos.is_for_serving(each)
        ]
    if not meta_graphs:
        sys.exit(f"{source} has no signatures, so there is nothing to optimise")
    with _or_exit(f"cannot use {examples}: "):
        given = ExamplesFile.read(examples) if examples else None
    if prune and not given:
        sys.exit("pruning needs --examples: a few hundred inputs like those that the model serves")
    if prune and len(meta_graphs) > 1:
        sys.exit(f"cannot prune {source}: it has several meta graphs for serving")
    original, references = source, _references(source, meta_graphs, given, examples)
    with _or_exit(f"cannot write {destination}: "), _scratch_beside(destination) as scratch:
        if prune:
            source = scratch / "pruned"
            with _or_exit(f"cannot prune {original}: "):
                prune(original, source, references[0].tags, references[0].examples)
            references = _references(source, meta_graphs, given, examples)
        folder, chosen = scratch / "model", Int8Choices()

        def build(int8: Int8Choices | None) -> Check:
            nonlocal chosen
            chosen = int8 or chosen
            shutil.rmtree(folder, ignore_errors=True)
            return Check(folder, edit.edit(source, folder, target, int8), references)

        if quantize and examples:
            check = within_tolerance(build, tolerance)
        else:
            check = build(chosen if quantize else None)
        with _or_exit("the optimised model does not match the source, so nothing was written: "):
            lines = check.lines(original, chosen.has_int8)
            if any(each.HasField("object_graph_def") for each in meta_graphs):
                _check_python_loader(source, folder)
        destination.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(destination)
    if prune:
        note = "Below, errors are those that optimising adds to pruning, and speed-ups are of both."
        lines.insert(0, note)
    print("\n".join([*check.edited.report, *lines]))


def _references(
    source: Path, meta_graphs: list[Any], given: ExamplesFile | None, file: Path | None
) -> list[Reference]:
    """Runs each meta graph of the source. The examples must fit a signature of the first."""
    references: list[Reference] = []
    for meta_graph in meta_graphs:
        with _or_exit(f"cannot load {source}: "):
            served = Served(source, list(meta_graph.meta_info_def.tags))
        with _or_exit(f"cannot use {file}: " if given else ""), contextlib.closing(served):
            inputs = given.for_signatures(served.specs, must_fit=not references) if given else {}
            references.append(Reference(source, served, inputs))
    return references


@contextlib.contextmanager
def _or_exit(prefix: str) -> Iterator[None]:
    """Turns any error into an exit with one line, which starts with the prefix."""
    try:
        yield
    except Exception as error:  # Damaged files raise errors of many kinds.
        sys.exit(prefix + cause_of(error))


def _check_folders(source: Path, destination: Path) -> None:
    if not tf.saved_model.contains_saved_model(str(source)):
        inner = sorted(path.parent for path in source.glob("*/saved_model.pb"))
        hint = f"give one version, such as {inner[-1]}" if inner else "a folder with saved_model.pb"
        sys.exit(f"{source} is not a SavedModel: {hint}")
    if destination.exists() or destination.is_symlink():
        sys.exit(f"{destination} exists already; give a new folder")
    if source.resolve() in destination.resolve().parents:
        sys.exit(f"{destination} is inside the source; give a folder elsewhere")


@contextlib.contextmanager
def _scratch_beside(destination: Path) -> Iterator[Path]:
    """A temporary folder on the destination's file system, so that the last step is a rename.

    Missing parents of the destination are made only then, so a failure leaves nothing behind.
    """
    existing = next(parent for parent in destination.absolute().parents if parent.exists())
    with tempfile.TemporaryDirectory(prefix=".tf-blocksparse-", dir=existing) as folder:
        yield Path(folder)


def _check_python_loader(source: Path, folder: Path) -> None:
    """`tf.saved_model.load` must load the new model, if it loads the source."""
    try:
        tf.saved_model.load(str(folder))
    except Exception:
        try:
            tf.saved_model.load(str(source))
        except Exception:
            return
        raise
