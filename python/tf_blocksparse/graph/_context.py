"""What the passes share: the target, the packed weights, the int8 choices and the report."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.ir.constants import SMALL, Constant, is_held_in_variable
from tf_blocksparse.graph.ir.graph import Node, Value
from tf_blocksparse.graph.ir.operations import Precision

_T = TypeVar("_T")
TARGETS = ("cpu", "gpu", "stock")
_MOST_NAMES = 3  # on a line of the report


class Store:
    """What all graphs of one result share, so that each weight is packed and held once."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self.variables: dict[Hashable, tf.Variable] = {}  # by the key of the constant
        self.constants: dict[Hashable, Constant] = {}  # what those variables hold, by the same key

    def has_made(self, key: Hashable) -> bool:
        return key in self._made

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """The result of `make`, which is called only the first time that this key is asked for."""
        if key not in self._made:
            self._made[key] = make()
        result: _T = self._made[key]
        return result

    def read(self, constant: Constant) -> tf.Tensor:
        """The constant as a tensor of the function that is being traced.

        A graph can hold at most 2 GB, so weights go into variables.
        """
        if not is_held_in_variable(constant):
            return tf.constant(constant.array(), constant.dtype)
        return tf.convert_to_tensor(self._variable(constant))

    def capture(self, constant: Constant) -> tf.Tensor:
        """As `read`, for a function that is never saved, which can capture a weight as a tensor.

        Passing and reading a variable takes microseconds in each call. The tensor shares the
        variable's memory. A small one would become a `Const` op, so it stays a variable.
        """
        if constant.size <= SMALL or constant.is_hidden:
            return self.read(constant)
        with tf.init_scope():
            value = self.once(("value", constant.key), self._variable(constant).value)
        return tf.convert_to_tensor(value)

    def _variable(self, constant: Constant) -> tf.Variable:
        if constant.key not in self.variables:
            self.constants[constant.key] = constant
            with tf.init_scope(), tf.variable_creator_scope(_internals.plain_variable):
                self.variables[constant.key] = tf.Variable(constant.tensor(), trainable=False)
        return self.variables[constant.key]


@dataclasses.dataclass
class Int8Choices:
    """Which weights `tolerance` keeps in float, by their keys."""

    floats: frozenset[Hashable] = frozenset()
    is_trial: bool = False  # each candidate gets both precisions, and a switch
    # The weights that could be int8, with their names. The passes fill this in.
    candidates: dict[Hashable, str] = dataclasses.field(default_factory=dict)
    # For each weight that was rescaled for int8, the candidate that it comes from.
    sources: dict[Hashable, Hashable] = dataclasses.field(default_factory=dict)

    @property
    def has_int8(self) -> bool:
        return bool(self.candidates.keys() - self.floats)

    def precision(self, weight: Constant, name: str) -> Precision:
        """Notes the weight as a candidate for int8, and returns the precision that it gets."""
        self.candidates.setdefault(weight.key, name)
        if self.is_trial:
            return "either"
        return "float" if weight.key in self.floats else "int8"


class Notes:
    """The lines of a report, each with a count and the names of what it is about."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()
        self._names: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self.has_improvements = False  # whether anything was made faster or smaller

    def gained(self, text: str, count: int = 1) -> None:
        """Notes something that was made faster or smaller."""
        self._counts[text] += count
        self.has_improvements = True

    def left(self, text: str, name: str) -> None:
        """Notes that the node of this name was left as it is, and why."""
        self._counts[text] += 1
        self._names[text][name] = None

    def table(self, title: str) -> str:
        verdict = "" if self.has_improvements else " has nothing to rewrite"
        lines = [f"optimize: {title}{verdict}"]
        for text, count in sorted(self._counts.items()):
            names = [name for name in self._names.get(text, ()) if name]
            # The layers that the tolerance keeps in float are all named.
            if len(names) > _MOST_NAMES and "tolerance" not in text:
                names[_MOST_NAMES:] = ["..."]
            lines.append(f"  {count:4}  {text}" + (f" ({', '.join(names)})" if names else ""))
        return "\n".join(lines)


@dataclasses.dataclass
class Context:
    """What all passes over one graph share."""

    store: Store
    target: str
    int8: Int8Choices | None = None  # None without `quantize`
    notes: Notes = dataclasses.field(default_factory=Notes)
    reasons: dict[Any, str] = dataclasses.field(default_factory=dict)  # why a rule left a node
    # For each product that skips rows: the example of each row that it computes.
    row_examples: dict[Node, Value] = dataclasses.field(default_factory=dict)
    least_precise: tf.DType = tf.float32  # of the graph's float types
