"""Removes what is wrapped round a model's layers only for the sake of speed or memory."""

from __future__ import annotations

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build
from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.graph import Graph, Node
from tf_blocksparse.graph.ir.operations import Linear


def inline_compiled(graph: Graph, context: Context) -> None:
    """Takes the layers out of the functions that XLA compiles, so that they can run one by one."""
    while calls := [node for node in graph.nodes if node.type == "Compiled" and _runs_plain(node)]:
        for call in calls:
            build.inline(call)
        graph.refresh()
        for node in graph.nodes:
            node.controls = []


def _runs_plain(call: Node) -> bool:
    """On the CPU, a grouped convolution has a gradient only under XLA."""
    layers = (node.operation for node in call.bodies[0].walk())
    return not any(isinstance(layer, Linear) and layer.groups > 1 for layer in layers)


def drop_custom_gradients(graph: Graph, context: Context) -> None:
    """Lets the forward ops give the gradient where a custom one is missing, or reads a kernel.

    One that reads a kernel, as that of `tf.recompute_grad` does, would not see its new values.
    """
    layers = (node.operation for node in graph.nodes)
    kernels = _variables([layer.weight for layer in layers if isinstance(layer, Linear)])

    def reads_kernel(node: Node) -> bool:
        constants = [x for inner in node.bodies[0].walk() for x in inner.constants()]
        return not kernels.isdisjoint(_variables(constants))

    for node in graph.nodes:
        if node.type == "NoGradient" or (node.type == "CustomGradient" and reads_kernel(node)):
            for x, y in zip(node.inputs, node.outputs, strict=True):
                y.replace(x)


def _variables(constants: list[Constant]) -> set[object]:
    """The float weights of the model that these constants are computed from."""
    parts = (part for constant in constants for part in constant.parts())
    return {part.variable for part in parts if part.variable and part.dtype.is_floating}
