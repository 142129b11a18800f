"""A softmax between two products becomes an `Attention`.

Pattern: a product of two tensors (the queries and the keys), any scales, caps, biases and masks, a
softmax, and a product with a third tensor (the values). `scores.py` reads the steps in between.

Check: models lay out their heads in many ways, so no layout is assumed. Each axis of the first
product gets a label, which `labels.py` follows through every transpose and reshape. Which tensors
have a label then shows whether it is the batch, the heads, the positions or a head's features.

Build: the operands are arranged as `[batch, length, heads, size]`, and the result is arranged as
the second product had it. These transposes usually cancel the model's own.
"""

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
    depth: Group  # the features of a query or a key
    value_depth: Group  # the features of a value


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
    # The softmax is over the keys.
    keys_are_right = set(labels.flat(softmax_axes[-1:])) <= set(labels.flat(right.axes))
    query, key = (left, right) if keys_are_right else (right, left)
    if any(each.value.dtype not in FLOATS for each in (query, key, value, result)):
        raise NoMatch(f"it is in {result.value.dtype.name}")
    roles = _find_roles(labels, softmax_axes, query, key, value)
    if set(roles.keys) & set(labels.flat(result.axes)):
        raise NoMatch("its second product does not sum over the keys")
    return _with_arrangements(softmax, scores, roles, (query, key, value, result))


def _with_arrangements(
    softmax: Node, scores: Scores, roles: _Roles, tensors: tuple[_Operand, ...]
) -> _Found:
    """Works out how to bring each tensor to the axes that `Attention` has, and the result back."""
    labels = scores.labels
    query, key, value, result = tensors
    batch, heads, group, queries, keys, depth, value_depth = roles

    def arranged(operand: _Operand, *wanted: Group) -> tuple[Value, Arrangement]:
        return operand.value, labels.arrange(operand.value.axes, operand.axes, wanted, spread=True)

    of_scores = batch, heads + group, queries, keys
    terms = [
        (term, labels.arrange(term.value.axes, term.axes, of_scores, spread=False))
        for term in scores.terms
    ]
    of_result = [batch, queries, heads + group, value_depth]
    result_shape = tuple(map(labels.size, of_result))
    to_result = labels.arrange(result_shape, of_result, result.axes, spread=True)
    operands = [
        arranged(query, batch, queries, heads + group, depth),
        arranged(key, batch, keys, heads, depth),
        arranged(value, batch, keys, heads, value_depth),
    ]
    return _Found(softmax, scores.steps, operands, terms, result.value, to_result)


def _first_product(scores: Value, labels: Labels) -> tuple[_Operand, _Operand, Axes]:
    """Labels the axes of the first product. Returns its two operands and its result's axes."""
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
    """Labels the axes of the second product. Returns the values and the result."""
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
            labels.sizes[summed[0]] = size  # A summed axis has one size in both operands.
    value_axes, result_axes = ([named[a] for a in each] for each in (value_letters, letters.result))
    return _Operand(value, value_axes), _Operand(node.outputs[0], result_axes)


def _find_roles(
    labels: Labels, axes: Axes, query: _Operand, key: _Operand, value: _Operand
) -> _Roles:
    """Sorts the labels by the tensors that have them. `axes` are those of the softmax."""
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

    # The labels that the scores share with the keys are the batch, and then the heads.
    shared = tuple(label for label in rows if varies(label))
    heads = shared[-1:] if len(shared) > 1 and is_known(shared[-1:]) else ()
    batch = shared[: len(shared) - len(heads)]
    # The others are the query heads of one group, and then the queries' positions.
    others = tuple(a for a in rows if a not in shared and (a in of_query or labels.sizes[a] != 1))
    group = others[:-1] if is_known(others[:-1]) else ()
    queries = others[len(group) :]
    # The features of a head are those that the scores lack.
    depth = tuple(a for a in of_query if a in of_key and a not in rows + keys)
    value_depth = tuple(a for a in of_value if a not in rows + keys + of_query)
    widths = map(labels.size, (depth, value_depth))
    if not all(isinstance(width, int) and 0 < width <= MAX_HEAD_SIZE for width in widths):
        raise NoMatch(f"its heads are not known to be at most {MAX_HEAD_SIZE} wide")
    return _Roles(batch, heads, group, queries, keys, depth, value_depth)


def _build(found: _Found, context: Context) -> None:
    graph, steps = found.softmax.graph, list(found.steps)
    (query, to_query), *others = found.operands
    if unscaled := _without_scale(graph, query):
        query, scale = unscaled
        steps.insert(0, Step("scale", scale))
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


def _without_scale(graph: Graph, query: Value) -> tuple[Value, float] | None:
    """The queries before a constant scale, and that scale, which the kernel applies for free."""
    order = build.permutation(query.node) if query.sole_reader else None
    source = query.inputs[0] if order else query
    scaled = stock_ops.scaled(source)
    if not (scaled and source.sole_reader and query.dtype == tf.float32):
        return None
    x, scale = scaled
    return build.transpose(graph, x, order or range(source.rank)), scale


def _arranged_term(graph: Graph, step: Step, term: Term, arrangement: Arrangement) -> Value:
    value = build.elementwise(graph, "LogicalNot", term.value) if term.is_inverted else term.value
    value = arrangement.apply(graph, value)
    return build.cast(graph, value, tf.bool) if step.kind == "mask" else value


def _without_repeats(graph: Graph, x: Value) -> Value:
    """The keys or the values as they were before each head was repeated for its queries.

    Grouped-query models add an axis after the heads, broadcast or tile it, and merge the two by a
    reshape. The kernel shares heads by itself, so that copy is not needed.
    """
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
