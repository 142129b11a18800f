"""The product on packed weights. Its gradient goes through the weights as floats.

`x` may be int8 already, from `fused_norm`. The op's input for the scales of its rows is "steps".
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts._tiling import Tiling, tiling_of
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._epilogue import activation_backward, epilogue_backward
from tf_blocksparse.ops._norms import NormResult
from tf_blocksparse.ops._op import Op
from tf_blocksparse.ops._products import block_product, grouped_backward, grouped_product
from tf_blocksparse.reference import _packed as reference
from tf_blocksparse.reference._common import Tensors, present

MOST_PARTS = len(reference.PARTS)


def packed_product(
    arguments: Arguments,
    x: Any,
    tiling: Tiling,
    tiles: Any,
    scales: Any,
    bias: Any,
    activation: str,
    group_sizes: tf.Tensor | None = None,
) -> tf.Tensor:
    """`activation(x @ weights + bias)`, with a matrix for each group if there are `group_sizes`."""
    inputs, dtype = _inputs(arguments, x, tiles, scales, bias)
    inputs |= present(group_sizes=group_sizes)
    return _run(inputs, dtype, tiling.index._encoded, activation)["y"]


def packed_products(
    x: tf.Tensor,
    tiling: Tiling,
    tiles: Any,
    scales: Any,
    bias: Any,
    activation: str,
    widths: Sequence[int],
    plain_parts: int,
) -> list[tf.Tensor]:
    """Several products of one `x` in one call, with a result for each of `widths`.

    Their weights lie side by side in `tiles`. The last `plain_parts` results skip the activation.
    """
    inputs, dtype = _inputs(Arguments("matmul"), x, tiles, scales, bias)
    parts = {"parts": list(widths), "plain_parts": plain_parts}
    return list(_run(inputs, dtype, tiling.index._encoded, activation, **parts).values())


def _inputs(
    arguments: Arguments, x: Any, tiles: Any, scales: Any, bias: Any
) -> tuple[Tensors, tf.DType]:
    """The op's inputs, and the dtype of its result."""
    if isinstance(x, NormResult):
        inputs, like = _of_norm(arguments, x, scales is not None)
    else:
        like = arguments.data("x", x)
        inputs = {"x": like}
    inputs["tiles"] = tiles = arguments.tensor("weights", tiles)
    if scales is not None:
        inputs["scales"] = arguments.tensor("scales", scales)
    elif tiles.dtype != like.dtype and (tiles.dtype, like.dtype) != (tf.float32, tf.float64):
        expected = f"{tiles.dtype.name}, as the packed weights are"
        raise TypeError(arguments.message("x", expected, like.dtype.name))
    return inputs | arguments.parameters(like, bias=bias), like.dtype


def _of_norm(arguments: Arguments, norm: NormResult, is_int8: bool) -> tuple[Tensors, tf.Tensor]:
    """The op's inputs for an `x` that a norm quantised, and a tensor of the result's dtype."""
    if not is_int8 or norm.quantized is None or norm.quantized.dtype != tf.int8:
        expected = 'a tensor, unless both the norm and the weights have quantize="int8"'
        raise TypeError(arguments.message("x", expected, "a NormResult"))
    assert norm.scale is not None
    if not norm.scale.shape.is_compatible_with(norm.quantized.shape[:-1]):
        got = f"scales of shape {norm.scale.shape} for {norm.quantized.shape}"
        raise ValueError(arguments.message("x", "normalised over its last axis, as one group", got))
    like = next(tensor for tensor in (norm.y, norm.scale) if tensor is not None)
    return {"x": norm.quantized, "steps": tf.cast(norm.scale, tf.float32)}, like


def _run(inputs: Tensors, dtype: tf.DType, index: bytes, activation: str, **parts: Any) -> Tensors:
    result = "float32" if dtype == tf.float64 else dtype.name
    if dtype == tf.float64 and "steps" in inputs:
        raise TypeError("matmul: a NormResult must be of float32, float16 or bfloat16, got float64")
    attributes = {"layout": index, "activation": activation, "result": result}
    num_results = len(parts["parts"]) if parts else 1
    names = reference.PARTS[:num_results]
    return _PACKED_MATMUL(inputs, dict.fromkeys(names, dtype), attributes | parts)


def _parts_backward(call: Call, recompute: Callable[[], tf.Tensor]) -> Any:
    """As `epilogue_backward`, for the parts side by side."""
    widths, activation = call.attributes["parts"], call.attributes["activation"]
    activated = len(widths) - call.attributes["plain_parts"] if activation != "none" else 0

    def backward(gradients: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        parts = [gradients.get(name, tf.zeros_like(y)) for name, y in call.outputs.items()]
        if activated:
            preactivations = tf.split(recompute(), widths, -1)
            for index, z in enumerate(preactivations[:activated]):
                parts[index] = activation_backward(parts[index], z, None, activation, -1)[0]
        bias = call.inputs["bias"] if "bias" in call.wanted else None
        return activation_backward(tf.concat(parts, -1), None, bias, "none", -1)

    return backward


def _gradient(call: Call) -> Backward:
    inputs, index, dtype = call.inputs, call.attributes["layout"], call.outputs["y"].dtype
    sizes = inputs.get("group_sizes")

    def recompute() -> tf.Tensor:
        return _run(inputs, dtype, index, "none")["y"]

    if call.attributes["parts"]:
        epilogue = _parts_backward(call, recompute)
    elif sizes is None:
        epilogue = epilogue_backward(call, -1, recompute)
    else:
        epilogue = grouped_backward(call, -1, recompute)

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        if "x" not in call.wanted or "steps" in inputs:
            return present(bias=dbias)
        tiling, tiles = tiling_of(index), inputs["tiles"]
        if "scales" in inputs:
            tiles = tf.cast(tiling.dequantize(tiles, inputs["scales"]), dtype)
        tiles = tf.stop_gradient(tiles)
        if sizes is None:
            dx = block_product({"x": dz, "blocks": tiles}, tiling.as_layout()._encoded, True)
        else:
            dx = grouped_product(
                present(x=dz, weights=tiling.unpack(tiles), group_sizes=sizes), True
            )
        return present(x=dx, bias=dbias)

    return backward


_PACKED_MATMUL = Op(
    "PackedMatmul",
    reference.packed_matmul,
    _gradient,
    lambda names, _: () if "group_sizes" in names else ("x", "steps"),
)
