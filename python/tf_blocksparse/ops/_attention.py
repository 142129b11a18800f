"""Fused attention under a block-sparse mask."""

from collections.abc import Collection
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.masks._dynamic import Dynamic, split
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
    mask: Any = None,
    *,
    scale: float | None = None,
    key_mask: Any = None,
    segment_ids: Any = None,
    query_offset: Any = 0,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    soft_cap: float | None = None,
    return_lse: bool = False,
) -> Any:
    """`softmax(scale * query @ key.T + bias) @ value`, over the keys that each query sees.

    The scores are never stored. A query that sees no key gives zeros and zero gradients. The
    keys and values that a query does not see may hold anything, NaN included.

    Args:
        query: `[batch, query length, heads, size]`, with a size of at most 256.
        key: `[batch, key length, key heads, size]`. Consecutive query heads share a key head.
        value: `[batch, key length, key heads, value size]`.
        mask: a value from `bs.masks`, a boolean tensor for `Dynamic` of it, or None for every pair.
        scale: by default `1 / sqrt(size)`.
        key_mask: boolean `[batch, key length]`; false at padding.
        segment_ids: integer `[batch, key length]`. A query sees only keys with the id that stands
            at its own position.
        query_offset: an int, or integers of shape `[]` or `[batch]`. Query `i` is at position
            `i + query_offset`.
        bias: floats that broadcast to `[batch, heads, query length, key length]`.
        dropout: the share of attention weights to zero; the rest are scaled up.
        seed: two integers, which alone decide which weights are dropped.
        soft_cap: turns each scaled score `s` into `soft_cap * tanh(s / soft_cap)`, before the bias.
        return_lse: also gives the log of each query's sum of `exp(score)`, by which results over
            separate keys merge. It is float32 `[batch, query length, heads]`, and -inf for no key.

    Returns:
        `[batch, query length, heads, value size]`, or that and the log-sum-exp.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if the shapes disagree, or a position lies outside the mask's table.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        With equal scores and a causal mask, each query gets the mean of the values so far.

        >>> zeros, value = tf.zeros((1, 3, 1, 1)), tf.reshape([2.0, 4.0, 6.0], (1, 3, 1, 1))
        >>> bs.attention(zeros, zeros, value, bs.masks.Causal())[0, :, 0, 0].numpy()
        array([2., 3., 4.], dtype=float32)
    """
    outputs = attention_outputs(
        query,
        key,
        value,
        mask,
        scale,
        key_mask,
        segment_ids,
        query_offset,
        bias,
        dropout,
        seed,
        soft_cap,
    )
    if not Arguments("attention").flag("return_lse", return_lse):
        return outputs["output"]
    lse = tf.transpose(tf.reduce_sum(outputs["logsumexp"], -1), [0, 2, 1])
    return outputs["output"], tf.where(sees_a_key(outputs), lse, tf.constant(-np.inf, lse.dtype))


def sees_a_key(outputs: Tensors) -> tf.Tensor:
    """Whether each query sees any key, as `[batch, query length, heads]`."""
    return tf.transpose(tf.not_equal(outputs["logsumexp"][..., 1], reference.BLIND), [0, 2, 1])


@public_op
def attention_outputs(
    query: Any,
    key: Any,
    value: Any,
    mask: Any,
    scale: float | None = None,
    key_mask: Any = None,
    segment_ids: Any = None,
    query_offset: Any = 0,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    soft_cap: float | None = None,
) -> Tensors:
    """Checks the arguments of `attention`, runs the op, and returns both of its outputs by name.

    "logsumexp" is `[batch, heads, query length, 2]`: each query's largest score, and the log of its
    sum of `exp(score - largest)`.
    """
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
    if soft_cap is not None:
        attributes["soft_cap"] = arguments.real("soft_cap", soft_cap)
        if not attributes["soft_cap"] >= 1e-30:
            raise ValueError(arguments.message("soft_cap", "positive, or None", soft_cap))
    if mask is not None:
        mask = _as_mask(arguments, mask)
        if mask._dynamics:
            mask, inputs["keep"] = split(mask, query, inputs["key"])
        attributes["mask"] = encode(mask)
        # The CPU kernel checks the offset too, but a GPU's cannot, and nor can XLA's stock ops.
        if mask._positions and "query_offset" in inputs and query.shape.rank == 4:
            _check_offset(mask, query_offset, query.shape[1])
    dtypes = {
        "output": query.dtype,
        "logsumexp": tf.float64 if query.dtype is tf.float64 else tf.float32,
    }
    return _ATTENTION(inputs, dtypes, attributes)


def _as_mask(arguments: Arguments, mask: Any) -> Mask:
    """A boolean tensor becomes a `Dynamic` mask."""
    if isinstance(mask, Mask):
        return mask
    if not (tf.is_tensor(mask) or isinstance(mask, np.ndarray | list | keras.Variable)):
        expected = "a value from bs.masks or a boolean tensor"
        raise TypeError(arguments.message("mask", expected, type(mask).__name__))
    return Dynamic(mask)


def _check_offset(mask: Mask, offset: Any, length: int | None) -> None:
    """Refuses an offset that puts a query outside the mask's table, if its value is known."""
    if tf.is_symbolic_tensor(offset):
        offset = tf.get_static_value(offset)
    if isinstance(offset, (int, np.integer, np.ndarray)) and length:
        for each in np.ravel(offset):
            check_offset("attention", mask._positions, int(each), length)


def _gradient(call: Call) -> Backward:
    saved = call.inputs | call.outputs
    bias_grad = "bias" in call.wanted
    attributes = {**call.attributes, "bias_grad": bias_grad}
    names = ["query", "key", "value"]
    if bias_grad:
        names.append("bias")

    def backward(gradients: Tensors) -> Tensors:
        dtypes = {f"d{name}": saved[name].dtype for name in names}
        inputs = {"doutput": gradients["output"], **saved}
        if "logsumexp" in gradients:  # only the sum of its two terms is ever used
            inputs["dlogsumexp"] = gradients["logsumexp"][..., 1]
        outputs = _ATTENTION_GRAD(inputs, dtypes, attributes)
        return {name: outputs[f"d{name}"] for name in names}

    return backward


def _batched_inputs(inputs: Tensors, attributes: Attributes) -> Collection[str]:
    """The inputs whose batch `vectorized_map` may fold its iterations into."""
    # Dropout follows the position in the batch, and a bias or a tensor mask may be shared along it.
    if attributes["dropout"] or {"bias", "keep"} & set(inputs):
        return ()
    return [name for name in set(inputs) - {"seed"} if inputs[name].shape.rank != 0]


_ATTENTION = Op("Attention", reference.attention, _gradient, _batched_inputs, fixed_rank=True)
_ATTENTION_GRAD = Op(
    "AttentionGrad", reference.attention_grad, row_inputs=_batched_inputs, fixed_rank=True
)
