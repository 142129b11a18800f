"""What the rules share: the windows of TensorFlow's ops and of ours, and the sizes they give."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Linear, Operation, Pool, Window
from tf_blocksparse.graph.ir.sizes import Size

# Besides elementwise ops, these give an image if they read one.
_KEEP_IMAGES = ("ConcatV2", "Elementwise", "GroupNorm", "Pad", "BiasAdd", *stock_ops.BATCH_NORMS)


def window_of(node: Node | None) -> Window | None:
    operation = node.operation if node and node.op else None
    return operation.window if isinstance(operation, Linear | Pool) else None


def convolution_of(node: Node | None) -> Linear | None:
    operation = node.operation if node and window_of(node) else None
    return operation if isinstance(operation, Linear) else None


def channels_to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def channels_to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def has_channels_first(node: Node) -> bool:
    return "data_format" in node.attributes and node.attribute("data_format").startswith(
        ("NC", "channels_first")
    )


def spatial(node: Node, values: Sequence[int]) -> tuple[int, ...] | None:
    """The spatial entries of an attribute, if those for the batch and the channels are 1."""
    first, *others = values
    channels = others.pop(0 if has_channels_first(node) else -1)
    return tuple(others) if first == channels == 1 and min(others) > 0 else None


def stock_window(node: Node, taps: Sequence[int], dilations: Sequence[int]) -> Window | None:
    """The window of a stock convolution or pooling whose input has a known rank, if valid."""
    rank, padding = len(taps), node.attribute("padding")
    if (strides := spatial(node, node.attribute("strides"))) is None or 0 in taps:
        return None
    pads = [(0, 0)] * rank
    if padding == "EXPLICIT":
        flat = node.attribute("explicit_paddings")
        first = 2 if has_channels_first(node) else 1
        pads = list(zip(flat[::2], flat[1::2], strict=True))[first : first + rank]
    return Window(
        tuple(taps), strides, tuple(dilations), None if padding == "SAME" else tuple(pads)
    )


def apply(graph: Graph, operation: Operation, inputs: Sequence[Value], name: str) -> Value:
    """Makes a convolution or a pooling, and returns its result."""
    assert isinstance(operation, Linear | Pool) and operation.window
    batch, *given, channels = inputs[0].axes
    made: list[Size | None] = []
    for size, (offset, stride) in zip(given, operation.window.size_terms(), strict=True):
        if isinstance(operation, Pool) and operation.kind == "image_mean":
            made.append(1)
        elif isinstance(size, int):
            made.append(max(size + offset, 0) // stride)
        else:
            made.append(size if (offset, stride) == (0, 1) else None)
    channels = operation.weight.shape[-1] if isinstance(operation, Linear) else channels
    node = build.typed(graph, operation, inputs, name)
    return node.add_output(inputs[0].dtype, (batch, *made, channels))


def have_one_shape(first: Value, second: Value) -> bool:
    return first.rank == second.rank and all(map(are_one_size, first.axes, second.axes))


def are_one_size(first: Size, second: Size) -> bool:
    """Whether the two are proved to be equal.

    Two unknown sizes count as equal if windows compute both from the same size by the same formula,
    as on a residual block's branch and its shortcut.
    """
    return _formula(first) == _formula(second)


def _formula(size: Size) -> Hashable:
    """A key that says how windows computed the size from an earlier one."""
    symbol = sizes.lone_symbol(size)
    if isinstance(symbol, sizes.Broadcast):
        parts = {_formula(part) for part in symbol.parts}
        return parts.pop() if len(parts) == 1 else size
    if not isinstance(symbol, sizes.AxisOf):
        return size
    value = symbol.value.current()
    if value.rank != symbol.value.rank:
        return size
    if value.axes[symbol.axis] != size:  # The value that stands in its place knows more.
        return _formula(value.axes[symbol.axis])
    window = window_of(value.node)
    if window is None or not 1 <= symbol.axis <= window.rank:
        return size
    given, terms = _formula(value.inputs[0].axes[symbol.axis]), window.size_terms()[symbol.axis - 1]
    return given if terms == (0, 1) else (given, terms)


def images_in(graph: Graph) -> set[Value]:
    """The values on the way from or to a convolution. Other tensors of that rank may be text."""
    nodes = list(graph.walk())
    images: set[Value] = set()

    def passes_on(node: Node) -> bool:
        return node.op in _KEEP_IMAGES or stock_ops.is_elementwise(node)

    for node in nodes:
        is_transposed = node.op in stock_ops.TRANSPOSED_CONVOLUTIONS
        is_made = window_of(node) or (is_transposed and not has_channels_first(node))
        if is_made or (passes_on(node) and not images.isdisjoint(node.inputs)):
            images.add(node.outputs[0])
    read: set[Value] = set()
    for node in reversed(nodes):
        if window_of(node) or (passes_on(node) and node.outputs[0] in read):
            read.update(x for x in node.inputs if not x.constant)
    return {x for x in images | read if 3 <= x.rank <= 5}
