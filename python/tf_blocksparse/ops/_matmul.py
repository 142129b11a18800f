"""The block-sparse products. Each one's gradient is made of these same products."""

import functools
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._epilogue import ACTIVATIONS, epilogue_backward, keeps_preactivation
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _matmul as reference
from tf_blocksparse.reference._common import Tensors, present, widen


@public_op
def matmul(
    x: Any,
    blocks: Any,
    layout: BlockLayout,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: Any = None,
    transpose: bool = False,
) -> tf.Tensor:
    """`activation(x @ layout.unpack(blocks) + bias)`, on the last axis of `x`.

    Args:
        x: `[..., inputs]`, or `[..., outputs]` with `transpose`.
        blocks: the weights, of `layout.weight_shape` and the dtype of `x`.
        layout: which blocks exist.
        bias: one value for each feature of the result.
        activation: None, "relu", "gelu" (the erf form) or "silu".
        gate: `[num_blocks]`; scales each block. A block gated to zero is skipped.
        transpose: multiplies by the transposed matrix.
    """
    arguments = Arguments("matmul")
    x = arguments.data("x", x)
    inputs = {"x": x, "blocks": arguments.like(x, "blocks", blocks)}
    inputs |= arguments.parameters(x, bias=bias, gate=gate)
    return _product(
        inputs,
        arguments.layout(layout),
        arguments.flag("transpose", transpose),
        arguments.choice("activation", activation, ACTIVATIONS),
    )


@public_op
def sampled_matmul(a: Any, b: Any, layout: BlockLayout) -> tf.Tensor:
    """The layout's blocks of `aᵀ·b`, summed over all leading axes.

    `a` is `[..., inputs]`, `b` is `[..., outputs]`, and the result has `layout.weight_shape`.
    """
    arguments = Arguments("sampled_matmul")
    a = arguments.data("a", a)
    return _sample(a, arguments.like(a, "b", b), arguments.layout(layout))


def _product(
    inputs: Tensors, layout: bytes, transpose: bool, activation: str = "none"
) -> tf.Tensor:
    keep = keeps_preactivation(activation)
    dtypes = dict.fromkeys(("y", "preactivation") if keep else ("y",), inputs["x"].dtype)
    attributes = {
        "layout": layout,
        "transpose": transpose,
        "activation": activation,
        "keep_preactivation": keep,
    }
    return _MATMUL(inputs, dtypes, attributes)["y"]


def _sample(a: tf.Tensor, b: tf.Tensor, layout: bytes) -> tf.Tensor:
    return _SAMPLED_MATMUL({"a": a, "b": b}, {"blocks": a.dtype}, {"layout": layout})["blocks"]


def _matmul_gradient(call: Call) -> Backward:
    inputs, wanted = call.inputs, call.wanted
    x, blocks, gate = inputs["x"], inputs["blocks"], inputs.get("gate")
    layout, transpose = call.attributes["layout"], call.attributes["transpose"]
    epilogue = epilogue_backward(call, -1, functools.partial(_product, inputs, layout, transpose))

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        results = present(bias=dbias)
        if "x" in wanted:
            results["x"] = _product(present(x=dz, blocks=blocks, gate=gate), layout, not transpose)
        if "blocks" in wanted or "gate" in wanted:
            ungated = _sample(dz, x, layout) if transpose else _sample(x, dz, layout)
            results |= {"blocks": ungated} if gate is None else _split(ungated, blocks, gate)
        return results

    return backward


def _split(gradient: tf.Tensor, blocks: tf.Tensor, gate: tf.Tensor) -> Tensors:
    """The gradients of the blocks and the gate, from that of their product."""
    gradient = widen(gradient)
    # The gradient is zero on the overhang, where the blocks may hold NaN.
    dgate = tf.reduce_sum(tf.math.multiply_no_nan(widen(blocks), gradient), [1, 2])
    dblocks = gradient * widen(gate)[:, None, None]
    return {"blocks": tf.cast(dblocks, blocks.dtype), "gate": tf.cast(dgate, gate.dtype)}


def _sampled_matmul_gradient(call: Call) -> Backward:
    inputs, wanted, layout = call.inputs, call.wanted, call.attributes["layout"]

    def backward(gradients: Tensors) -> Tensors:
        return {
            name: _product({"x": inputs[other], "blocks": gradients["blocks"]}, layout, name == "a")
            for name, other in (("a", "b"), ("b", "a"))
            if name in wanted
        }

    return backward


_MATMUL = Op("Matmul", reference.matmul, _matmul_gradient, lambda *_: ("x",))
_SAMPLED_MATMUL = Op("SampledMatmul", reference.sampled_matmul, _sampled_matmul_gradient)
