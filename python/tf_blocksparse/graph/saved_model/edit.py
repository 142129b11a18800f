"""Writes a copy of a SavedModel with its graphs rewritten, and all else as it was."""

from __future__ import annotations

import dataclasses
import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import saved_model_pb2

from tf_blocksparse.graph._context import Context, Int8Choices, Store
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.lowering.switches import SWITCHES
from tf_blocksparse.graph.saved_model import protos
from tf_blocksparse.graph.saved_model.checkpoint import Checkpoint, Entry
from tf_blocksparse.graph.saved_model.functions import Functions
from tf_blocksparse.graph.saved_model.top_level import TopLevel
from tf_blocksparse.ops._signature import NATIVE

_BINARY, _TEXT = "saved_model.pb", "saved_model.pbtxt"
# These describe the old graph. With keras_metadata.pb, Keras 2 would look for its layers.
_OUTDATED = (_BINARY, _TEXT, "variables", "fingerprint.pb", "keras_metadata.pb", "debug")


@dataclasses.dataclass
class Edited:
    """What `edit` did, and what the check of its folder needs to know."""

    report: list[str]
    least_precise: tf.DType = tf.float32
    switches: str | None = None  # in a trial for `tolerance`, the name of their variable


def read(folder: Path) -> Any:
    if (folder / _BINARY).exists():
        return saved_model_pb2.SavedModel.FromString((folder / _BINARY).read_bytes())
    return text_format.Parse((folder / _TEXT).read_text("utf-8"), saved_model_pb2.SavedModel())


def edit(source: Path, folder: Path, target: str, int8: Int8Choices | None) -> Edited:
    saved_model, checkpoint, store = read(source), Checkpoint(source), Store()
    edited, is_changed = Edited([]), False
    for meta_graph in saved_model.meta_graphs:
        if len(saved_model.meta_graphs) > 1:
            tags = ", ".join(meta_graph.meta_info_def.tags)
            edited.report.append(f"The meta graph with the tags {tags}:")
        if _rewrite(meta_graph, checkpoint, lambda: Context(store, target, int8), target, edited):
            is_changed = True
        else:
            checkpoint.kept |= checkpoint.dtypes.keys()
    for meta_graph in saved_model.meta_graphs:
        if target == "stock" and (op := _native_op(meta_graph)):
            raise ValueError(
                f"it holds {op}, which has no stock form here; export it inside bs.portable()"
            )
    if not is_changed:
        _copy(source, folder, left_out=())
        return edited
    if (source / "keras_metadata.pb").exists():
        edited.report.append("Keras's load_model cannot open the new folder, as it has no layers.")
    _copy(source, folder, left_out=_OUTDATED)
    edited.switches = checkpoint.add(SWITCHES) if int8 and int8.is_trial else None
    checkpoint.write(folder)
    (folder / _BINARY).write_bytes(saved_model.SerializeToString(deterministic=True))
    return edited


def _rewrite(
    meta_graph: Any,
    checkpoint: Checkpoint,
    new_context: Callable[[], Context],
    target: str,
    edited: Edited,
) -> bool:
    """Rewrites one meta graph in place and adds to `edited`. Returns whether it changed."""
    try:
        if not protos.is_for_serving(meta_graph):
            raise protos.Unsupported("it is not for serving")
        kind = Functions if meta_graph.HasField("object_graph_def") else TopLevel
        rewrite = kind(meta_graph, checkpoint, new_context)
    except protos.Unsupported as reason:
        edited.report.append(f"optimize: copied as it is, as {reason}")
        return False
    contexts = [context for _, context in rewrite.contexts]
    edited.report += _tables(rewrite.contexts)
    dtypes = {edited.least_precise, *(context.least_precise for context in contexts)}
    if tf.bfloat16 in dtypes:
        edited.least_precise = tf.bfloat16
    elif tf.float16 in dtypes:
        edited.least_precise = tf.float16
    must_change = target == "stock" and _native_op(meta_graph)
    if not must_change and not any(context.notes.has_improvements for context in contexts):
        edited.report.append("Nothing would get faster, so the graph is copied as it is.")
        return False
    rewrite.apply()
    meta_graph.meta_info_def.ClearField("stripped_op_list")  # It lists the old graph's ops.
    edited.report += rewrite.remarks
    return True


def copy_with_weights(
    source: Path, folder: Path, weights: Mapping[Hashable, Constant], without_functions: list[str]
) -> None:
    """Copies a SavedModel with other weights, as pruning needs.

    A variable or a constant is replaced if `weights` has the key of its values.
    `without_functions` names functions of the root object, which the copy will not offer.
    """
    saved_model, checkpoint = read(source), Checkpoint(source)

    def replacement(values: Any) -> Constant | None:
        return weights.get(Constant.of(values).key)

    for key, dtype in checkpoint.dtypes.items():
        if dtype.is_floating and (new := replacement(checkpoint.read(Entry(key, dtype)).numpy())):
            checkpoint.added[key] = new.tensor()
        else:
            checkpoint.kept.add(key)
    for meta_graph in saved_model.meta_graphs:
        for tensor in protos.float_constants(meta_graph.graph_def):
            if new := replacement(tf.make_ndarray(tensor)):
                tensor.CopyFrom(tf.make_tensor_proto(new.array()))
        if meta_graph.HasField("object_graph_def"):
            root = meta_graph.object_graph_def.nodes[0]
            kept = [each for each in root.children if each.local_name not in without_functions]
            protos.keep_only(root.children, kept)
    _copy(source, folder, (_BINARY, _TEXT, "variables", "fingerprint.pb"))
    checkpoint.write(folder)
    (folder / _BINARY).write_bytes(saved_model.SerializeToString(deterministic=True))


def _tables(contexts: Iterable[tuple[str, Context]]) -> list[str]:
    """The report's tables. Functions that were rewritten alike share one."""
    alike: dict[str, tuple[Context, dict[str, None]]] = {}
    for title, context in contexts:
        _, titles = alike.setdefault(context.notes.table(""), (context, {}))
        titles[title] = None
    return [context.notes.table(", ".join(titles)) for context, titles in alike.values()]


def _native_op(meta_graph: Any) -> str | None:
    """The first of this package's ops in the meta graph, if it has one."""
    ops = (node.op for node in protos.all_nodes(meta_graph.graph_def))
    return next((op for op in ops if op.startswith(NATIVE)), None)


def _copy(source: Path, folder: Path, left_out: Iterable[str]) -> None:
    """Copies the contents of the files, also behind links, but not their permissions.

    So a read-only source gives a copy that can be moved.
    """
    for parent, folders, files in os.walk(source, followlinks=True):
        if Path(parent) == source:
            folders[:] = set(folders) - set(left_out)
            files = list(set(files) - set(left_out))
        (copy := folder / Path(parent).relative_to(source)).mkdir()
        for name in files:
            shutil.copyfile(Path(parent, name), copy / name)
