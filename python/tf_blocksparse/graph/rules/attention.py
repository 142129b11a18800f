"""A softmax between two products becomes an `Attention`."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow as tf

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir import build, sizes, stock_ops
from tf_blocksparse.graph.ir.graph import FLOATS, Graph, Node, Value
from tf_blocksparse.graph.ir.operations import Attention, Step
from tf_blocksparse.graph.ir.stock_ops import Contraction
from tf_blocksparse.graph.rules.labels import Arrangement, Axes, Group, Labels
from tf_blocksparse.graph.rules.rule import NoMatch, Rule
from tf_blocksparse.graph.rules.scores import Scores, Term, path_to
from tf_blocksparse.layers._attend import MAX_HEAD_SIZE


class _Operand(NamedTuple):
    value: Value
    axes: Axes


class _Roles(NamedTuple):
    """Which labels are which of attention's axes."""

    batch: Group
    heads: Group  # of the keys
    group: Group  # the query heads that share a key head
    queries: Group
    keys: Group
    depth: Group
    value_depth: Group


class _Found(NamedTuple):
    softmax: Node
    steps: list[Step]
    operands: list[tuple[Value, Arrangement]]  # the queries, keys and values
    terms: list[tuple[Term, Arrangement]]
    result: Value
    to_result: Arrangement


def _match(softmax: Node, context: Context) -> _Found | None:
    if not (path := path_to(softmax.inputs[0])):
        return None
    labels = Labels()
    left, right, axes = _first_product(path[0], labels)
    scores = Scores(labels, axes)
    scores.read_to_softmax(path)
    softmax_axes = scores.axes
    value, result = _second_product(*scores.read_to_product(softmax.outputs[0]), scores)
    has_keys = set(labels.flat(softmax_axes[-1:])) <= set(labels.flat(right.axes))
    query, key = (left, right) if has_keys else (right, left)
    if any(each.value.dtype not in FLOATS for each in (query, key, value, result)):
        raise NoMatch(f"it is in {result.value.dtype.name}")
    roles = _roles(labels, softmax_axes, query, key, value)
    batch, heads, group, queries, keys, depth, value_depth = roles
    if set(keys) & set(labels.flat(result.axes)):
        raise NoMatch("its second product does not sum over the keys")

    def arranged(operand: _Operand, *wanted: Group) -> tuple[Value, Arrangement]:
        return operand.value, labels.arrange(operand.value.axes, operand.axes, wanted, spread=True)

    of_scores = batch, heads + group, queries, keys
    terms = [(t, labels.arrange(t.value.axes, t.axes, of_scores, False)) for t in scores.terms]
    of_result = [batch, queries, heads + group, value_depth]
    to_result = labels.arrange(tuple(map(labels.size, of_result)), of_result, result.axes, True)
    operands = [
        arranged(query, batch, queries, heads + group, depth),
        arranged(key, batch, keys, heads, depth),
        arranged(value, batch, keys, heads, value_depth),
    ]
    return _Found(softmax, scores.steps, operands, terms, result.value, to_result)


def _first_product(scores: Value, labels: Labels) -> tuple[_Operand, _Operand, Axes]:
    if not (letters := Contraction.of(scores.node)):
        raise NoMatch("the ranks of its inputs are not known")
    left, right = scores.inputs
    pairs = list(zip(letters.left + letters.right, left.axes + right.axes, strict=True))
    named: dict[str, Group] = {
        letter: (labels.new(sizes.broadcast(size for a, size in pairs if a == letter)),)
        for letter in dict(pairs)
    }
    left_axes, right_axes, axes = ([named[letter] for letter in each] for each in letters)
    return _Operand(left, left_axes), _Operand(right, right_axes), axes


def _second_product(node: Node, weights: Value, scores: Scores) -> tuple[_Operand, _Operand]:
    """The values and the result."""
    letters, value, labels = Contraction.of(node), node.other_input(weights), scores.labels
    assert letters
    if node.inputs[0] is weights:
        weight_letters, value_letters = letters.left, letters.right
    else:
        weight_letters, value_letters = letters.right, letters.left
    named = dict(zip(weight_letters, scores.axes, strict=True))
    for letter, size in zip(value_letters, value.axes, strict=True):
        if letter not in named:
            named[letter] = (labels.new(size),)
        elif letter in letters.result:
            labels.grow([named[letter]], (size,))
        elif len(summed := labels.flat([named[letter]])) == 1 and size != 1:
            labels.sizes[summed[0]] = size  # or the product would fail
    value_axes, result_axes = ([named[a] for a in each] for each in (value_letters, letters.result))
    return _Operand(value, value_axes), _Operand(node.outputs[0], result_axes)


def _roles(labels: Labels, axes: Axes, query: _Operand, key: _Operand, value: _Operand) -> _Roles:
    of_query, of_key, of_value = (labels.flat(each.axes) for each in (query, key, value))
    rows, keys = labels.flat(axes[:-1]), labels.flat(axes[-1:])

    def varies(label: int) -> bool:
        """Whether the keys or the values differ along it."""
        return any(
            label in labels.flat([group]) and (size != 1 or labels.sizes[label] == 1)
            for each in (key, value)
            for group, size in zip(each.axes, each.value.axes, strict=True)
        )

    def is_known(group: Group) -> bool:
        size = labels.size(group)
        return isinstance(size, int) and size > 0

    shared = tuple(label for label in rows if varies(label))
    own = tuple(a for a in rows if a not in shared and (a in of_query or labels.sizes[a] != 1))
    heads = shared[-1:] if len(shared) > 1 and is_known(shared[-1:]) else ()
    group = own[:-1] if is_known(own[:-1]) else ()
    depth = tuple(a for a in of_query if a in of_key and a not in rows + keys)
    value_depth = tuple(a for a in of_value if a not in rows + keys + of_query)
    widths = map(labels.size, (depth, value_depth))
    if not all(isinstance(width, int) and 0 < width <= MAX_HEAD_SIZE for width in widths):
        raise NoMatch(f"its heads are not known to be at most {MAX_HEAD_SIZE} wide")
    batch = shared[: len(shared) - len(heads)]
    return _Roles(batch, heads, group, own[len(group) :], keys, depth, value_depth)


def _build(found: _Found, context: Context) -> None:
    graph, steps = found.softmax.graph, list(found.steps)
    (query, to_query), *others = found.operands
    order = build.permutation(query.node) if query.sole_reader else None
    source = query.inputs[0] if order else query
    if (step := stock_ops.scaled(source)) and source.sole_reader and query.dtype == tf.float32:
        query = build.transpose(graph, step[0], order or range(source.rank))
        steps.insert(0, Step("scale", step[1]))
    query = to_query.apply(graph, query)
    key, value = (arrangement.apply(graph, x) for x, arrangement in others)
    plain_key, plain_value = _without_repeats(graph, key), _without_repeats(graph, value)
    if plain_key.axes[2] == plain_value.axes[2]:
        key, value = plain_key, plain_value
    with_terms = zip([step for step in steps if step.terms], found.terms, strict=True)
    terms = [_arranged_term(graph, step, *term) for step, term in with_terms]
    inputs = [query, key, value, *terms]
    node = build.typed(graph, Attention(tuple(steps)), inputs, found.softmax.name)
    y = node.add_output(found.result.dtype, (*query.axes[:3], value.axes[3]))
    found.result.replace(found.to_result.apply(graph, y))
    if context.target != "stock":
        context.notes.gained("attention: fused")


def _arranged_term(graph: Graph, step: Step, term: Term, arrangement: Arrangement) -> Value:
    value = build.elementwise(graph, "LogicalNot", term.value) if term.is_inverted else term.value
    value = arrangement.apply(graph, value)
    return build.cast(graph, value, tf.bool) if step.kind == "mask" else value


def _without_repeats(graph: Graph, x: Value) -> Value:
    """Keys or values before each head was repeated for its group of queries."""
    if x.op == "BroadcastTo" and x.inputs[0].rank == 4 and x.inputs[0].axes[2] == x.axes[2]:
        plain = _without_repeats(graph, x.inputs[0])
        return build.broadcast_to(graph, plain, (*x.axes[:2], *plain.axes[2:3], x.axes[3]))
    order = build.permutation(x.node)
    merged, axis = (x.inputs[0], order[2]) if order else (x, 2)
    if merged.op != "Reshape" or merged.inputs[0].op not in ("BroadcastTo", "Tile"):
        return x
    repeated = merged.inputs[0]
    source = repeated.inputs[0]
    if source.rank != 5 or repeated.rank != 5:
        return x
    before, after = merged.axes[:axis], merged.axes[axis + 1 :]
    heads, repeats = repeated.axes[axis : axis + 2]
    expected = (*before, heads, 1, *after), (*before, heads, repeats, *after)
    if (source.shape, repeated.shape) != expected or not isinstance(heads, int):
        return x
    while stock_ops.is_reshape(source.node) and source.op != "Reshape":
        source = source.inputs[0]
    plain = build.reshape(graph, source, (*before, heads, *after))
    return build.transpose(graph, plain, order or range(4))


RULE = Rule(["Softmax"], _match, _build)
