"""Fused attention under a block-sparse mask."""

from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.masks.mask import Mask, encode
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._signature import Attributes
from tf_blocksparse.reference import _attention as reference
from tf_blocksparse.reference._common import Tensors
from tf_blocksparse.reference._mask import check_offset


@public_op
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | None = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    segment_ids: Any = None,
    query_offset: Any = 0,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
) -> tf.Tensor:
    """`softmax(scale * query @ key.T + bias) @ value`, over the keys that each query sees.

    The scores are never stored. A query that sees no key gives zeros and zero gradients. The
    keys and values that a query does not see may hold anything, NaN included.

    Args:
        query: `[batch, query length, heads, size]`, with a size of at most 256.
        key: `[batch, key length, key heads, size]`. Consecutive query heads share a key head.
        value: `[batch, key length, key heads, value size]`.
        mask: a value from `bs.masks`, or None to keep every pair.
        scale: by default `1 / sqrt(size)`.
        key_mask: boolean `[batch, key length]`; false at padding.
        segment_ids: integer `[batch, key length]`. A query sees only keys with the id that stands
            at its own position.
        query_offset: an int or a scalar tensor; query `i` is at position `i + query_offset`.
        bias: floats that broadcast to `[batch, heads, query length, key length]`.
        dropout: the share of attention weights to zero; the rest are scaled up.
        seed: two integers, which alone decide which weights are dropped.

    Returns:
        `[batch, query length, heads, value size]`.
    """
    return attention_outputs(
        query, key, value, mask, scale, key_mask, segment_ids, query_offset, bias, dropout, seed
    )["output"]


@public_op
def attention_outputs(
    query: Any,
    key: Any,
    value: Any,
    mask: Mask | None,
    scale: float | None = None,
    key_mask: Any = None,
    segment_ids: Any = None,
    query_offset: Any = 0,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
) -> Tensors:
    """With "logsumexp", `[batch, heads, query length, 2]`: the largest score, and the rest."""
    arguments = Arguments("attention")
    query = arguments.data("query", query)
    inputs = {
        "query": query,
        "key": arguments.like(query, "key", key),
        "value": arguments.like(query, "value", value),
        **arguments.parameters(query, bias=arguments.addend("bias", bias)),
    }
    if key_mask is not None:
        inputs["key_mask"] = arguments.booleans("key_mask", key_mask)
    if segment_ids is not None:
        inputs["segment_ids"] = arguments.integers("segment_ids", segment_ids)
    if type(query_offset) is not int or query_offset:
        inputs["query_offset"] = arguments.integers("query_offset", query_offset, "an integer")
    attributes: dict[str, Any] = {"dropout": arguments.rate(dropout)}
    if 0 < attributes["dropout"] < 1:
        inputs["seed"] = arguments.seed(seed)
    if scale is not None:
        attributes |= {"scale": arguments.real("scale", scale), "scale_by_size": False}
    if isinstance(mask, Mask):
        attributes["mask"] = encode(mask)
        # The CPU kernel checks the offset too, but a GPU's cannot, and nor can XLA's stock ops.
        if mask._positions and "query_offset" in inputs and query.shape.rank == 4:
            _check_offset(mask, query_offset, query.shape[1])
    elif mask is not None:
        got = f"{type(mask).__name__}; pass an array as bs.masks.Blocks(array, 1), key_mask or bias"
        raise TypeError(arguments.message("mask", "a value from bs.masks", got))
    dtypes = {"output": query.dtype, "logsumexp": tf.float32}
    return _ATTENTION(inputs, dtypes, attributes)


def _check_offset(mask: Mask, offset: Any, length: int | None) -> None:
    if tf.is_symbolic_tensor(offset):
        offset = tf.get_static_value(offset)
    if isinstance(offset, (int, np.integer, np.ndarray)) and np.ndim(offset) == 0 and length:
        check_offset("attention", mask._positions, int(offset), length)


def _gradient(call: Call) -> Backward:
    saved = call.inputs | call.outputs
    bias_grad = "bias" in call.wanted
    attributes = {**call.attributes, "bias_grad": bias_grad}
    names = ["query", "key", "value", *["bias"] * bias_grad]

    def backward(gradients: Tensors) -> Tensors:
        dtypes = {f"d{name}": saved[name].dtype for name in names}
        outputs = _ATTENTION_GRAD({"doutput": gradients["output"], **saved}, dtypes, attributes)
        return {name: outputs[f"d{name}"] for name in names}

    return backward


def _examples(names: Collection[str], attributes: Attributes) -> Collection[str]:
    # Dropout follows the position in the batch, and a bias may be shared along it.
    if attributes["dropout"] or "bias" in names:
        return ()
    return set(names) - {"query_offset", "seed"}


_ATTENTION = Op("Attention", reference.attention, _gradient, _examples, fixed_rank=True)
_ATTENTION_GRAD = Op(
    "AttentionGrad", reference.attention_grad, row_inputs=_examples, fixed_rank=True
)
