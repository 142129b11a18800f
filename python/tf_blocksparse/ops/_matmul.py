"""The public matrix products. They check their arguments, and choose the plain or the packed op."""

from typing import Any

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._epilogue import ACTIVATIONS
from tf_blocksparse.ops._packed import PackedWeights
from tf_blocksparse.ops._packed_matmul import packed_product
from tf_blocksparse.ops._products import block_product, grouped_product, sampled_product


@public_op
def matmul(
    x: Any,
    blocks: Any,
    layout: BlockLayout | None = None,
    *,
    bias: Any = None,
    activation: str | None = None,
    gate: Any = None,
    transpose: bool = False,
) -> tf.Tensor:
    """`activation(x @ layout.unpack(blocks) + bias)`, on the last axis of `x`.

    Args:
        x: `[..., inputs]`, or `[..., outputs]` with `transpose`. For int8 weights it may be the
            result of `fused_norm(quantize="int8")`.
        blocks: the weights, of `layout.weight_shape` and the dtype of `x`; or what `prepack`
            gave, which takes no `layout`, `gate` or `transpose`.
        layout: which blocks exist.
        bias: one value for each feature of the result.
        activation: None, "relu", "gelu" (the erf form), "gelu_tanh", "silu", "relu6" or
            "hard_swish".
        gate: `[num_blocks]`; scales each block. A block gated to zero is skipped.
        transpose: multiplies by the transposed matrix.

    Returns:
        `[..., outputs]`, or `[..., inputs]` with `transpose`, in the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape does not fit the layout, or the activation is unknown.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> layout = bs.BlockLayout([[1, 0], [1, 1]], block_size=2)
        >>> bs.matmul(tf.ones((1, 4)), tf.ones(layout.weight_shape), layout).numpy()
        array([[4., 4., 2., 2.]], dtype=float32)
    """
    arguments = Arguments("matmul")
    activation = arguments.choice("activation", activation, ACTIVATIONS)
    if isinstance(blocks, PackedWeights):
        if layout is not None or gate is not None or transpose:
            raise ValueError("matmul: packed weights take no layout, gate or transpose")
        _refuse_convolution_weights(arguments, blocks)
        if len(blocks.shape) > 2:
            raise ValueError(
                f"matmul: these weights were packed as groups, of shape {blocks.shape}. Give them "
                "to grouped_matmul, or give prepack the layout that they are the blocks of."
            )
        if tiling := blocks._tiling:
            return packed_product(
                arguments, x, tiling, blocks.values, blocks.scales, bias, activation
            )
    x = arguments.data("x", x)
    if isinstance(blocks, PackedWeights):  # `prepack` kept them as blocks.
        values = tf.cast(blocks.values, x.dtype) if x.dtype == tf.float64 else blocks.values
        blocks, layout = tf.stop_gradient(values), blocks.layout
    inputs = {"x": x, "blocks": arguments.like(x, "blocks", blocks)}
    inputs |= arguments.parameters(x, bias=bias, gate=gate)
    return block_product(
        inputs, arguments.layout(layout), arguments.flag("transpose", transpose), activation
    )


@public_op
def grouped_matmul(
    x: Any, weights: Any, group_sizes: Any, *, bias: Any = None, activation: str | None = None
) -> tf.Tensor:
    """Multiplies each group of rows by its own matrix, as a mixture of experts does.

    Args:
        x: `[rows, inputs]`, sorted by group.
        weights: `[groups, inputs, outputs]`, or what `prepack` gave for that.
        group_sizes: integers, `[groups]`. Groups may be empty, and rows past the sum give zeros.
        bias: `[groups, outputs]`.
        activation: as in `matmul`.

    Returns:
        `[rows, outputs]`, in the dtype of `x`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if the shapes disagree, or, on the CPU, the sizes are negative or too large.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> weights = tf.constant([[[2.0]], [[10.0]]])
        >>> bs.grouped_matmul(tf.ones((4, 1)), weights, [1, 2])[:, 0].numpy()
        array([ 2., 10., 10.,  0.], dtype=float32)
    """
    arguments = Arguments("grouped_matmul")
    activation = arguments.choice("activation", activation, ACTIVATIONS)
    sizes = arguments.integers("group_sizes", group_sizes)
    if isinstance(weights, PackedWeights):
        _refuse_convolution_weights(arguments, weights)
        _check_matrices(arguments, tf.TensorShape(weights.shape))
        assert weights._tiling is not None
        packed = weights._tiling, weights.values, weights.scales
        return packed_product(arguments, x, *packed, bias, activation, sizes)
    x = arguments.data("x", x)
    inputs = {"x": x, "weights": arguments.like(x, "weights", weights), "group_sizes": sizes}
    _check_matrices(arguments, inputs["weights"].shape)
    return grouped_product(inputs | arguments.parameters(x, bias=bias), False, activation)


def _refuse_convolution_weights(arguments: Arguments, weights: PackedWeights) -> None:
    if weights._taps:
        got = f"a convolution's, of shape {weights.shape}. Give them to conv"
        raise ValueError(arguments.message("the packed weights", "those of a product", got))


def _check_matrices(arguments: Arguments, shape: tf.TensorShape) -> None:
    if shape.rank != 3 or not all(shape[1:].as_list()):
        expected = "[groups, inputs, outputs], with the last two known and positive"
        raise ValueError(arguments.message("weights", expected, f"shape {shape}"))


@public_op
def sampled_matmul(a: Any, b: Any, layout: BlockLayout) -> tf.Tensor:
    """Computes only the layout's blocks of `aᵀ·b`, summed over all leading axes.

    This is the product behind the gradient of `matmul`'s blocks.

    Args:
        a: `[..., inputs]`.
        b: `[..., outputs]`, with the leading axes and the dtype of `a`.
        layout: which blocks to compute.

    Returns:
        The blocks, of `layout.weight_shape`.

    Raises:
        TypeError: if an argument has the wrong type or dtype.
        ValueError: if a shape does not fit the layout.
            Where the op itself finds this, the error is `tf.errors.InvalidArgumentError`.

    Examples:
        >>> layout = bs.BlockLayout([[1, 0], [0, 1]], block_size=1)
        >>> bs.sampled_matmul([[1.0, 2.0]], [[3.0, 4.0]], layout)[:, 0, 0].numpy()
        array([3., 8.], dtype=float32)
    """
    arguments = Arguments("sampled_matmul")
    a = arguments.data("a", a)
    return sampled_product(a, arguments.like(a, "b", b), arguments.layout(layout))
