"""Writes a recurrent layer."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.operations import Recurrence
from tf_blocksparse.graph.ir.write import ReadConstant
from tf_blocksparse.graph.lowering import switches
from tf_blocksparse.graph.lowering.packing import Tiles, pack_in_tiles
from tf_blocksparse.ops._recurrence import recurrence
from tf_blocksparse.reference._common import present


def lower_recurrence(layer: Recurrence, context: Context) -> switches.Emit:
    if layer.precision == "either":
        as_int8, as_float = (
            lower_recurrence(dataclasses.replace(layer, precision=each), context)
            for each in ("int8", "float")
        )
        return switches.either(layer.weight, as_int8, as_float, context)
    tiles = pack_in_tiles(layer.weight, layer.precision == "int8", context)
    context.notes.gained(f"recurrent layer: fused, and {tiles.description}")
    return functools.partial(_emit, layer, tiles)


def _emit(layer: Recurrence, tiles: Tiles, read: ReadConstant, x: Any, *others: Any) -> list[Any]:
    mask, initial = (others[0][:, :, 0], others[1:]) if layer.has_mask else (None, others)
    if not layer.keeps_all_steps:  # The last output is then one more state.
        initial = (*initial, tf.zeros_like(initial[0]))
    inputs = present(
        x=x,
        initial=tf.stack(initial),
        tiles=read(tiles.values),
        constants=read(layer.constants),
        scales=tiles.scales and read(tiles.scales),
        mask=mask,
    )
    outputs = recurrence(inputs, tiles.tiling, layer.cell, layer.results)
    last = tf.unstack(outputs["last"], len(initial))
    return [outputs["y"], *last] if layer.keeps_all_steps else [last[-1][None], *last[:-1]]
