"""A weighted mean whose weights are all ones becomes a plain one, so that its norm can be found.

Pattern: `divide_no_nan(sum(weights * x), sum(weights))`, as Keras 2's group norm has it without a
mask. Check: the weights are ones in the shape of `x`, and the sums are not empty. Build: a `Mean`.
"""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.rules.rule import Rule


def _match(node: Node, context: Context) -> tuple[Node, Value, Value] | None:
    total, count = node.inputs
    if total.op != "Sum" or total.inputs[0].op != "Mul" or total.shape != count.shape:
        return None
    product, axes = total.inputs
    weights, x = product.inputs
    if not (reduced := stock_ops.axes_of(axes, x.rank)) or x.shape != product.shape:
        return None
    elements = sizes.product(x.axes[axis] for axis in reduced)
    if count.op == "Sum":
        ones, own_axes = count.inputs
        is_alike = ones.shape == x.shape and stock_ops.axes_of(own_axes, x.rank) == reduced
        is_count = is_alike and stock_ops.uniform(ones) == 1
    else:
        is_count = stock_ops.uniform(count) == elements
    is_mean = (
        is_count and isinstance(elements, int) and elements > 0 and stock_ops.uniform(weights) == 1
    )
    return (node, x, axes) if is_mean and total.rank == x.rank else None


def _build(found: tuple[Node, Value, Value], context: Context) -> None:
    node, x, axes = found
    (y,) = node.outputs
    y.replace(build.stock(node.graph, "Mean", [x, axes], y.shape, keep_dims=True))


RULE = Rule(["DivNoNan"], _match, _build)
