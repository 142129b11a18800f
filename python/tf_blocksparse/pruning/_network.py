"""Runs a traced model with other weights: whole with its gradients, or a layer at a time.

The model goes through the compiler's first stage, which finds its layers, and through the skipping
of rows, so that padding counts for nothing. The graph is then written in stock ops, with each
matrix's kernel as an argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph import _pipeline
from tf_blocksparse.graph._context import Context, Store
from tf_blocksparse.graph._snapshots import Captured, Snapshots
from tf_blocksparse.graph.ir import sizes
from tf_blocksparse.graph.ir.graph import Graph, Node, Value
from tf_blocksparse.graph.ir.write import Writer
from tf_blocksparse.graph.lowering.hiding import hide_constants
from tf_blocksparse.graph.lowering.linear import apply_weight
from tf_blocksparse.graph.lowering.lower import lower
from tf_blocksparse.graph.rules.simplify import tidy
from tf_blocksparse.graph.rules.units import linear_of
from tf_blocksparse.pruning._examples import Examples
from tf_blocksparse.pruning._matrices import Matrix, find_matrices, last_layers
from tf_blocksparse.pruning._subjects import Arrays, Subject
from tf_blocksparse.pruning._unwrapping import drop_custom_gradients, inline_compiled
from tf_blocksparse.pruning._weights import Weights

State = dict[Value, tf.Tensor]  # of one batch: the values that later nodes read
_UNWRAP: dict[str, _pipeline.Pass] = {
    "inline": inline_compiled,
    "gradients": drop_custom_gradients,
    "tidy": tidy,
}


def apply_layer(node: Node, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """The node's product or convolution of `x`, with this kernel."""
    linear = linear_of(node)
    assert linear
    return apply_weight(linear, x, tf.cast(kernel, x.dtype))


def inputs_as_rows(matrix: Matrix, node: Node, x: tf.Tensor, chosen: Any) -> Any:
    """The `chosen` rows of a layer's input. A convolution's rows are the patches of its image."""
    if (linear := linear_of(node)) and (window := linear.window):
        x, padding = window.padded(x)
        # A convolution along one axis is one on an image of one line.
        front = [1] * (3 - window.rank)
        sizes = ([*front, *each, 1] for each in (window.taps, window.strides, window.dilations))
        x = tf.image.extract_patches(x[:, None] if window.rank == 1 else x, *sizes, padding)
    return as_rows(x)[chosen]


def as_rows(x: tf.Tensor) -> Any:
    return np.asarray(tf.cast(x, tf.float32)).reshape(-1, x.shape[-1])


def _random_direction(y: tf.Tensor, is_logits: bool, seed: tf.Tensor) -> tf.Tensor:
    """A random gradient for each row of an output, along which its sensitivity is measured.

    For logits it is mostly drawn from the Fisher information, which moves the likely classes apart.
    """
    y = tf.cast(y, tf.float32)
    noise = tf.random.stateless_normal(tf.shape(y), seed)
    if not is_logits:
        return tf.math.l2_normalize(noise, -1) * tf.math.rsqrt(tf.reduce_mean(y * y) + 1e-30)
    p = tf.nn.softmax(y) + 1e-6 / tf.cast(tf.shape(y)[-1], tf.float32)
    weighted = tf.sqrt(p) * noise
    fisher = weighted - p * tf.reduce_sum(weighted, -1, True) / tf.reduce_sum(p, -1, True)
    return tf.math.l2_normalize(fisher, -1) + tf.math.l2_normalize(noise, -1) / 4


def _floats_behind(results: list[Value]) -> list[Value]:
    """Each float result, and for a label or the like the floats that it is chosen from."""
    found, stack = {}, results[::-1]
    seen = set(stack)
    while stack:
        value = stack.pop()
        if value.dtype.is_floating:
            found[value] = value.rank > 0 and value.node is not None
        elif value.node and value.node.type != "Sizes":
            new = [x for x in value.inputs if x not in seen]
            seen.update(new)
            stack += new
    return [value for value, counts in found.items() if counts]


def _read_by_unseen_layers(widths: set[int], graph: Graph) -> list[Value]:
    """The features that a layer which inference never calls might read, judging by their width.

    Another method may call that layer, or training may, so those features must stay as they are.
    """
    inputs = [node.inputs[0] for node in graph.nodes if linear_of(node)]
    return [x for x in inputs if x.node and x.axes[-1] in widths]


def _compute_before(graph: Graph, value: Value | None, node: Node) -> None:
    """Moves the ops that make the value in front of the node, unless a layer is among them."""
    place = graph.nodes.index(node)
    later, needed = graph.nodes[place:], {value.node if value else None}
    for each in reversed(later):
        if each in needed:
            needed |= {x.node for x in each.inputs}
    moved = [each for each in later if each in needed]
    if not any(linear_of(each) or each.bodies for each in moved):
        graph.nodes[place:] = moved + [each for each in later if each not in needed]


def _input_specs(examples: Examples, fixed_batch: int | None) -> list[tf.TensorSpec]:
    """For each input, the most specific spec that all the examples fit."""
    found = []
    for arrays in zip(*examples.fitted_alone(), strict=True):
        specs = {tf.TensorSpec([fixed_batch, *x.shape[1:]], tf.as_dtype(x.dtype)) for x in arrays}
        found.append(functools.reduce(lambda a, b: a.most_specific_common_supertype([b]), specs))
    return found


class Network:
    """A model's graph with its `matrices`. `left` says, by name, why each other weight is left."""

    def __init__(
        self,
        subject: Subject,
        examples: Examples,
        block_size: int,
        may_change: Callable[[Any], bool] | None,
        narrows_any: bool,
    ) -> None:
        def outputs(*arrays: tf.Tensor) -> list[tf.Tensor]:
            return list(subject.call(subject.model, examples.pack(arrays)).values())

        self._examples, self._store = examples, Store()
        self._specs = _input_specs(examples, subject.fixed_batch)
        traced = tf.function(outputs).get_concrete_function(*self._specs)
        captured = Captured.of(traced, on_gpu=False)
        self.graph = graph = captured.graph
        self._live = captured.outer  # the variables and tables that are not frozen
        snapshots = Snapshots()
        seen = snapshots.freeze(captured, captured.written) | captured.written
        graph.refresh()
        weights = subject.weights(graph, snapshots)
        self._row_examples = self._compile(subject, seen).row_examples
        self.weights = Weights(weights, graph)
        self.matrices, self.left = find_matrices(
            graph, self.weights, block_size, may_change, narrows_any
        )
        self.matrix_of = {node: matrix for matrix in self.matrices for node in matrix.nodes}
        for matrix in self.matrices:
            _compute_before(graph, matrix.residual, matrix.nodes[0])
        self._traced_gradients = tf.function(
            self._with_gradients, autograph=False, reduce_retracing=True
        )

    def _compile(self, subject: Subject, seen: set[Hashable]) -> Context:
        """Runs the passes, and makes the graph's results the floats that must be preserved."""
        graph = self.graph
        for node in graph.nodes:  # Layers run one at a time here, so nothing can wait for a check.
            node.controls = []
        _pipeline.run(graph, Context(self._store, "cpu"), _pipeline.RECOGNISE, _UNWRAP)
        if not (results := _floats_behind(graph.results.inputs)):
            raise ValueError(f"prune: {subject.title} has no float output to preserve")
        results += _read_by_unseen_layers(subject.unseen_widths(seen), graph)
        graph.set_results(dict.fromkeys(results))
        context = Context(self._store, "stock")
        _pipeline.run(graph, context, _pipeline.ROWS)
        lower(graph, context)
        hide_constants(graph, context)
        return context

    def _part(self, nodes: list[Node], arguments: list[Value], results: list[Value]) -> Any:
        """A function that writes these nodes, from the arguments' tensors to the results'."""

        def run(*tensors: tf.Tensor) -> list[tf.Tensor]:
            writer = Writer(
                self._store.read, self._live | dict(zip(arguments, tensors, strict=True))
            )
            writer.write_nodes(nodes)
            return [writer.tensor(value) for value in results]

        return run

    def _with_gradients(self, batch: Any, kernels: Any, masks: Any, seed: tf.Tensor) -> Any:
        """The body of `gradients`, which is traced."""
        graph, nodes = self.graph, list(self.matrix_of)
        for matrix, kernel in zip(self.matrices, kernels, strict=True):
            for node in matrix.nodes:
                node.emit = lambda _, x, node=node, kernel=kernel: apply_layer(node, x, kernel)
        # The gradients start at the logits, where there are any.
        results = [
            y.inputs[0] if y.op in ("Softmax", "Sigmoid") else y for y in graph.results.inputs
        ]
        examples = {node: self._row_examples[node] for node in nodes if node in self._row_examples}
        wanted = [value for node in nodes for value in (node.inputs[0], node.outputs[0])]
        wanted += [*results, *examples.values()]
        # The node that gives each row's example may be missing from the graph, if nothing else
        # reads that column of the rows' index. So it is added here.
        written = dict.fromkeys([*graph.nodes[:-1], *(x.node for x in examples.values() if x.node)])
        run = self._part(list(written), graph.arguments, wanted)
        tensors = dict(zip(wanted, run(*batch), strict=True))

        ys, directions = [tensors[value] for value in results], []
        for index, (value, y, mask) in enumerate(zip(results, ys, masks, strict=True)):
            is_logits = bool(last_layers(graph, [value]))
            direction = _random_direction(y, is_logits, tf.stack([seed, index]))
            directions.append(tf.cast(direction if mask is None else direction * mask, y.dtype))
        outputs = [tensors[node.outputs[0]] for node in nodes]
        gradients = tf.gradients(ys, outputs, directions, unconnected_gradients="zero")
        return (
            [tensors[node.inputs[0]] for node in nodes],
            [tf.cast(tf.convert_to_tensor(each), tf.float32) for each in gradients],
            [tensors[examples[node]] if node in examples else None for node in nodes],
        )

    def gradients(self, batch: Arrays, kernels: list[tf.Tensor], seed: int) -> Any:
        """Runs a batch forwards with these kernels, and a random gradient backwards.

        Returns three lists, with an entry for each node in `matrix_of`: its input, the gradient of
        its result, and each row's example. The last is None where the node has all rows.
        """
        masks = [self._padding_mask(y, batch) for y in self.graph.results.inputs]
        specs = [None if mask is None else tf.TensorSpec([None, None, 1]) for mask in masks]
        traced = self._traced_gradients.get_concrete_function(
            self._specs, kernels, specs, tf.constant(0)
        )
        return traced([tf.constant(x) for x in batch], kernels, masks, tf.constant(seed))

    def _padding_mask(self, y: Value, batch: Arrays) -> tf.Tensor | None:
        """`[batch, length, 1]`, with zeros at the padding, if `y` has a row for each token."""
        shape = sizes.static(y.shape) or []
        token_shapes = {x.shape for x in batch if x.ndim == 2}
        if len(shape) != 3 or len(token_shapes) != 1:
            return None
        ((count, length),) = token_shapes
        if shape[1] not in (None, length):
            return None
        unpadded = self._examples.padding.unpadded(batch, (count, length, 1))
        return None if unpadded is ... else tf.constant(unpadded[..., None], tf.float32)

    def start(self, batch: Arrays) -> State:
        return dict(zip(self.graph.arguments, map(tf.constant, batch), strict=True))

    def stages(self) -> Iterator[tuple[Callable[[State], None], Node]]:
        """Yields each node of a matrix, with a function that advances a state up to that node.

        The caller computes the node itself, and puts its result into the state.
        """

        def reads(node: Node) -> list[Value]:
            return [x for x in node.values_read() if not x.constant and x not in self._live]

        nodes = self.graph.nodes
        last_read = {x: index for index, node in enumerate(nodes) for x in reads(node)}
        # A stage runs the nodes from `first` on. It takes `held`, and gives what is read later.
        held, first = list(self.graph.arguments), 0
        for index, node in enumerate(nodes):
            if node not in self.matrix_of:
                continue
            made = [y for each in nodes[first:index] for y in each.outputs]
            kept = [x for x in held + made if last_read.get(x, -1) >= index]
            specs = [tf.TensorSpec(sizes.static(x.shape), x.dtype) for x in held]
            part = self._part(nodes[first:index], held, kept)
            run = tf.function(lambda *x, part=part: part(*x), autograph=False)
            yield functools.partial(_advance, run.get_concrete_function(*specs), held, kept), node
            held, first = [*kept, node.outputs[0]], index + 1


def _advance(run: Any, held: list[Value], kept: list[Value], state: State) -> None:
    results = run(*(state[value] for value in held))
    state.clear()
    state.update(zip(kept, results, strict=True))
