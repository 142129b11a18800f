"""The products on weights that may train. Each one's gradient is made of these same products."""

import functools
from collections.abc import Callable

import tensorflow as tf

from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.ops._autodiff import Backward, Call
from tf_blocksparse.ops._epilogue import epilogue_backward, keeps_preactivation
from tf_blocksparse.ops._op import Op
from tf_blocksparse.reference import _matmul as reference
from tf_blocksparse.reference import _packed as grouped_reference
from tf_blocksparse.reference._blocks import sides
from tf_blocksparse.reference._common import Tensors, ensure_shape, present, widen


def block_product(
    inputs: Tensors, layout: bytes, transpose: bool, activation: str = "none"
) -> tf.Tensor:
    return _run(_MATMUL, inputs, layout, transpose, activation)


def grouped_product(inputs: Tensors, transpose: bool, activation: str = "none") -> tf.Tensor:
    layout = _one_block(*inputs["weights"].shape[1:])
    return _run(_GROUPED_MATMUL, inputs, layout, transpose, activation)


@functools.lru_cache(256)
def _one_block(inputs: int, outputs: int) -> bytes:
    return BlockLayout([[1]], (inputs, outputs))._encoded


def _run(op: Op, inputs: Tensors, layout: bytes, transpose: bool, activation: str) -> tf.Tensor:
    keep = keeps_preactivation(activation)
    dtypes = dict.fromkeys(("y", "preactivation") if keep else ("y",), inputs["x"].dtype)
    attributes = {
        "layout": layout,
        "transpose": transpose,
        "activation": activation,
        "keep_preactivation": keep,
    }
    return op(inputs, dtypes, attributes)["y"]


def sampled_product(a: tf.Tensor, b: tf.Tensor, layout: bytes) -> tf.Tensor:
    return _SAMPLED_MATMUL({"a": a, "b": b}, {"blocks": a.dtype}, {"layout": layout})["blocks"]


def _matmul_gradient(call: Call) -> Backward:
    inputs, wanted = call.inputs, call.wanted
    x, blocks, gate = inputs["x"], inputs["blocks"], inputs.get("gate")
    layout, transpose = call.attributes["layout"], call.attributes["transpose"]
    epilogue = epilogue_backward(
        call, -1, functools.partial(block_product, inputs, layout, transpose)
    )

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        results = present(bias=dbias)
        if "x" in wanted:
            results["x"] = block_product(
                present(x=dz, blocks=blocks, gate=gate), layout, not transpose
            )
        if "blocks" in wanted or "gate" in wanted:
            a, b = (dz, x) if transpose else (x, dz)
            dblocks = sampled_product(a, b, layout)
            if gate is None:
                results["blocks"] = dblocks
            else:
                results |= _split_gated_gradient(dblocks, blocks, gate)
        return results

    return backward


def _split_gated_gradient(gradient: tf.Tensor, blocks: tf.Tensor, gate: tf.Tensor) -> Tensors:
    """The gradients of the blocks and the gate, from that of their product."""
    gradient = widen(gradient)
    # The gradient is zero on the overhang, where the blocks may hold NaN.
    dgate = tf.reduce_sum(tf.math.multiply_no_nan(widen(blocks), gradient), [1, 2])
    dblocks = gradient * widen(gate)[:, None, None]
    return {"blocks": tf.cast(dblocks, blocks.dtype), "gate": tf.cast(dgate, gate.dtype)}


def _sampled_matmul_gradient(call: Call) -> Backward:
    inputs, wanted, layout = call.inputs, call.wanted, call.attributes["layout"]

    def backward(gradients: Tensors) -> Tensors:
        a, b, dblocks = inputs["a"], inputs["b"], gradients["blocks"]
        results = {}
        if "a" in wanted:
            results["a"] = block_product({"x": b, "blocks": dblocks}, layout, transpose=True)
        if "b" in wanted:
            results["b"] = block_product({"x": a, "blocks": dblocks}, layout, transpose=False)
        return results

    return backward


def _grouped_outer(a: tf.Tensor, b: tf.Tensor, sizes: tf.Tensor) -> tf.Tensor:
    """`aᵀ·b` for each group."""
    attributes = {"layout": _one_block(a.shape[1], b.shape[1])}
    inputs = {"a": a, "b": b, "group_sizes": sizes}
    return _GROUPED_MATMUL_GRAD(inputs, {"weights": a.dtype}, attributes)["weights"]


def grouped_backward(
    call: Call, axis: int, recompute: Callable[[], tf.Tensor]
) -> Callable[[Tensors], tuple[tf.Tensor, tf.Tensor | None]]:
    """As `epilogue_backward`, where each group has a bias of its own."""
    epilogue = epilogue_backward(call._replace(wanted=call.wanted - {"bias"}), axis, recompute)
    bias = call.inputs["bias"] if "bias" in call.wanted else None
    sizes, attributes = call.inputs["group_sizes"], call.attributes
    rows, columns = sides(attributes["layout"])
    outputs = rows.features if attributes.get("transpose") else columns.features

    def backward(gradients: Tensors) -> tuple[tf.Tensor, tf.Tensor | None]:
        dz = ensure_shape(epilogue(gradients)[0], [None, outputs])
        if bias is None:
            return dz, None
        # A product with a column of ones sums each group's rows.
        terms = tf.cast(dz, bias.dtype)
        return dz, _grouped_outer(tf.ones_like(terms[:, :1]), terms, sizes)[:, 0]

    return backward


def _grouped_matmul_gradient(call: Call) -> Backward:
    inputs, wanted, transpose = call.inputs, call.wanted, call.attributes["transpose"]
    weights, sizes = inputs["weights"], inputs["group_sizes"]
    epilogue = grouped_backward(call, -1, functools.partial(grouped_product, inputs, transpose))

    def backward(gradients: Tensors) -> Tensors:
        dz, dbias = epilogue(gradients)
        results = present(bias=dbias)
        if "x" in wanted:
            results["x"] = grouped_product(
                present(x=dz, weights=weights, group_sizes=sizes), not transpose
            )
        if "weights" in wanted:
            features = weights.shape[2] if transpose else weights.shape[1]
            x = ensure_shape(inputs["x"], [None, features])
            a, b = (dz, x) if transpose else (x, dz)
            results["weights"] = _grouped_outer(a, b, sizes)
        return results

    return backward


def _grouped_outer_gradient(call: Call) -> Backward:
    inputs, wanted = call.inputs, call.wanted

    def backward(gradients: Tensors) -> Tensors:
        shared = {"weights": gradients["weights"], "group_sizes": inputs["group_sizes"]}
        results = {}
        if "a" in wanted:
            results["a"] = grouped_product({"x": inputs["b"], **shared}, transpose=True)
        if "b" in wanted:
            results["b"] = grouped_product({"x": inputs["a"], **shared}, transpose=False)
        return results

    return backward


_GROUPED_MATMUL = Op("GroupedMatmul", grouped_reference.grouped_matmul, _grouped_matmul_gradient)
_GROUPED_MATMUL_GRAD = Op(
    "GroupedMatmulGrad", grouped_reference.grouped_matmul_grad, _grouped_outer_gradient
)
_MATMUL = Op("Matmul", reference.matmul, _matmul_gradient, lambda *_: ("x",))
_SAMPLED_MATMUL = Op("SampledMatmul", reference.sampled_matmul, _sampled_matmul_gradient)
