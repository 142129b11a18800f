"""Both precisions of a layer in one graph, so that `tolerance` can try each without a rewrite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.write import ReadConstant

Emit = Callable[..., Any]
_MOST_LAYERS = 1 << 16
# A switch for each of `Int8Choices.candidates`, in their order: 1 for int8, and 0 for float.
# It is hidden so that it is always a variable, which the trial assigns.
SWITCHES = Constant(
    "switches", tf.int32, (_MOST_LAYERS,), lambda: np.zeros(_MOST_LAYERS, np.int32), is_hidden=True
)


def either(weight: Constant, as_int8: Emit, as_float: Emit, context: Context) -> Emit:
    """Writes both forms of a layer, under a conditional on the weight's switch."""
    assert context.int8
    index = list(context.int8.candidates).index(context.int8.sources.get(weight.key, weight.key))

    def emit(read: ReadConstant, *inputs: tf.Tensor) -> Any:
        is_int8 = read(SWITCHES)[index] > 0
        return tf.cond(is_int8, lambda: as_int8(read, *inputs), lambda: as_float(read, *inputs))

    return emit
