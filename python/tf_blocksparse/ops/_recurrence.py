"""The op that `optimize` makes of an RNN's loop. Its gradient is that of its plain form."""

from collections.abc import Sequence

from tf_blocksparse.layouts._tiling import Tiling
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _recurrence as reference
from tf_blocksparse.reference._common import Tensors
from tf_blocksparse.reference._elementwise import Instruction, encode


def recurrence(
    inputs: Tensors, tiling: Tiling, cell: Sequence[Instruction], results: Sequence[int]
) -> Tensors:
    """Gives `last`, the final states, and `y` if there is one more result than states.

    `inputs` has `x`, `initial`, `tiles` and `constants`, and may have `scales` and `mask`.
    """
    states = inputs["initial"].shape[0]
    attributes = {
        "layout": tiling.index._encoded,
        "states": states,
        "cell": encode(cell),
        "results": list(results),
    }
    names = ("last", "y") if len(results) > states else ("last",)
    return _RECURRENCE(inputs, dict.fromkeys(names, inputs["x"].dtype), attributes)


_RECURRENCE = Op("Recurrence", reference.recurrence)
