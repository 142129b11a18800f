"""The typed operations that rules recognise. They are data: only lowering turns them into ops.

`axes.py` says what each does to the axes of its inputs, and `tokens.py` which of them work on each
token by itself.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.sizes import AxisOf, Size
from tf_blocksparse.reference._elementwise import Instruction
from tf_blocksparse.reference._windows import Window as Window

# With "either", both forms are written and a switch chooses between them when the graph runs.
# That is how `tolerance` finds the layers whose int8 form harms the outputs most.
Precision = Literal["float", "int8", "either"]


@dataclasses.dataclass(frozen=True)
class Linear:
    """`activation(x @ weight + bias)` on the last axis of its first input, `x`.

    There are three kinds:

    - A product has a weight of `[inputs, outputs]`. If several products were merged into it, it has
      a result for each of its `parts`, and the last `plain_parts` of those skip the activation.
    - A convolution has a `window`, and a weight of `[*taps, inputs of one group, outputs]`. With
      `has_gains`, its next input is `[batch, channels]` and multiplies `x`. With `has_residual`,
      its last input is added before the activation. A depthwise one may have an `expansion`, a
      1 x 1 convolution that `x` goes through first.
    - Experts have a weight of `[experts, inputs, outputs]`. A second input says how many rows of
      `x` each expert takes.
    """

    weight: Constant
    bias: Constant | None = None  # float32, one for each output
    activation: str | None = None
    window: Window | None = None
    precision: Precision = "float"
    parts: tuple[int, ...] = ()  # their widths
    plain_parts: int = 0  # how many of the last parts have no activation
    groups: int = 1
    has_gains: bool = False
    has_residual: bool = False
    slopes: Constant | None = None  # float32, for each output of "leaky_relu" and "prelu"
    expansion: Linear | None = None
    # The part of the bias that came with a folded scale, as a batch norm's does. `rules/int8/`
    # reads from it how large each output's mean is, compared with its spread.
    standardising_offset: Constant | None = None
    # The mean and the spread that a folded batch norm gives each output, as `[2, outputs]`. A
    # spread may have either sign. They only guide the rounding to int8 (`lowering/moments.py`).
    statistics: Constant | None = None

    @property
    def kind(self) -> str:
        if self.window:
            return "convolution"
        return "experts" if len(self.weight.shape) == 3 else "product"

    @property
    def description(self) -> str:
        """Its name in the report, such as "convolution with its bias and relu"."""
        kind = "depthwise convolution" if self.is_depthwise else self.kind
        if self.is_depthwise and math.prod(self.weight.shape[:-1]) == 1:
            kind = "scale for each channel"
        extras = []
        if self.expansion:
            extras.append("an expansion")
        if self.has_gains:
            extras.append("gains")
        if self.bias:
            extras.append("its bias")
        if self.has_residual:
            extras.append("a residual")
        if self.activation:
            extras.append(self.activation)
        if len(extras) > 1:
            return f"{kind} with {', '.join(extras[:-1])} and {extras[-1]}"
        return f"{kind} with {extras[0]}" if extras else kind

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[-2] == 1


@dataclasses.dataclass(frozen=True)
class Pool:
    """A pooling. Explicit padding counts as zeros, while "same" padding does not count at all."""

    kind: str  # "max", "mean", or "image_mean", which is over all positions
    window: Window


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """An elementwise program on its inputs, as core/elementwise_args.h describes it."""

    program: tuple[Instruction, ...]
    constants: Constant | None  # float32, `[any, channels]`


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A recurrent layer over a whole sequence, as core/recurrence_args.h describes it.

    Its inputs are `[steps, batch, columns]`, any mask `[steps, batch, 1]`, and each initial state.
    Its outputs are `[steps, batch, units]`, or only the last step of that, and each final state.
    """

    weight: Constant  # multiplies the first state
    cell: tuple[Instruction, ...]
    results: tuple[int, ...]  # the instructions that give each new state, and then the output
    constants: Constant
    has_mask: bool
    keeps_all_steps: bool
    precision: Precision = "float"


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Takes the rows of an embedding table at the indices in its input."""

    table: Constant
    precision: Precision = "float"


@dataclasses.dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm over the last axis.

    With two inputs it normalises their sum, and gives that sum as a second output.
    """

    kind: str  # "layer" or "rms"
    epsilon: float
    gain: Constant
    offset: Constant | None


@dataclasses.dataclass(frozen=True)
class GroupNorm:
    """Normalises each group of neighbouring channels over all positions of each image."""

    groups: int
    epsilon: float
    gain: Constant
    offset: Constant
    activation: str | None


@dataclasses.dataclass(frozen=True)
class Positions:
    """A mask that depends only on positions.

    It keeps key `j` for query `i` if `i - left <= j <= i + right` and both lie in one chunk. None
    sets no limit. A query always keeps the key at its own position.
    """

    left: int | None = None
    right: int | None = None
    chunk: int | None = None


EVERYWHERE, CAUSAL = Positions(), Positions(right=0)


@dataclasses.dataclass(frozen=True)
class Step:
    """One thing that attention does to its scores `s`, or after the softmax to its weights.

    | Kind | Gives |
    |---|---|
    | scale | `s * number` |
    | tanh | `tanh(s)` |
    | bias | `s + number * term` |
    | mask | `where(kept, s, number)` |
    | penalty | `s + where(kept, 0, number)` |
    | cast | `s` as `dtype` |
    | softmax | the weights |

    A term is a tensor that the step takes: a bias, or a boolean mask. A pair of a query and a key
    is `kept` if `positions` and each of the step's terms keep it.
    """

    kind: Literal["scale", "tanh", "bias", "mask", "penalty", "cast", "softmax"]
    number: float = 0.0
    dtype: tf.DType | None = None
    terms: int = 0  # how many inputs it takes
    positions: Positions = EVERYWHERE

    @property
    def hides(self) -> bool:
        """Whether it is one of the two kinds of mask."""
        return self.kind in ("mask", "penalty")


class Operands(NamedTuple):
    """The inputs of an `Attention`, as values or as tensors."""

    query: Any
    key: Any
    value: Any
    terms: tuple[tuple[Any, ...], ...]  # for each step
    offset: Any = None  # the position of the first query: an integer, or one for each example
    # Each is empty if all tokens have a row. Otherwise it has two tensors: booleans
    # `[batch, length]` that mark the tokens with a row, and the `[rows, 2]` indices of those.
    query_rows: tuple[Any, ...] = ()
    key_rows: tuple[Any, ...] = ()

    def flat(self) -> list[Any]:
        terms = [term for of_step in self.terms for term in of_step]
        offset = [] if self.offset is None else [self.offset]
        return [self.query, self.key, self.value, *terms, *offset, *self.query_rows, *self.key_rows]


@dataclasses.dataclass(frozen=True)
class Attention:
    """`steps(query @ key) @ value`. The node's inputs are its `Operands`, flattened.

    The queries, keys, values and result are `[batch, length, heads, size]`, or
    `[1, rows, heads, size]` if only some rows are there. Terms have four axes, and broadcast to
    `[batch, heads, query length, key length]`.
    """

    steps: tuple[Step, ...]
    largest_product: float = math.inf  # a proved bound on `abs(query @ key)`
    has_offset: bool = False
    has_query_rows: bool = False
    has_key_rows: bool = False

    def operands(self, inputs: Sequence[Any]) -> Operands:
        """Sorts the node's inputs, or their tensors, into `Operands`."""
        remaining = iter(inputs)

        def take(count: int) -> tuple[Any, ...]:
            return tuple(next(remaining) for _ in range(count))

        query, key, value = take(3)
        terms = tuple(take(step.terms) for step in self.steps)
        offset = next(remaining) if self.has_offset else None
        query_rows = take(2) if self.has_query_rows else ()
        key_rows = take(2) if self.has_key_rows else ()
        return Operands(query, key, value, terms, offset, query_rows, key_rows)

    def taking(self, operands: Operands) -> Attention:
        """The same attention, with the flags that say which of these operands are present."""
        return dataclasses.replace(
            self,
            has_offset=operands.offset is not None,
            has_query_rows=bool(operands.query_rows),
            has_key_rows=bool(operands.key_rows),
        )

    @property
    def score_steps(self) -> tuple[Step, ...]:
        """The steps before the softmax."""
        return self.steps[: self.steps.index(Step("softmax"))]

    @property
    def gives_zeros_without_keys(self) -> bool:
        """Whether a query that can see no key gives zeros.

        It does if there is one mask, which also zeroes the weights after the softmax. Otherwise
        such a query gives weight to the hidden keys.
        """
        before, after = self.score_steps, self.steps[len(self.score_steps) :]
        return sum(step.hides for step in before) == sum(step.hides for step in after) == 1


@dataclasses.dataclass(frozen=True)
class Indexing:
    """A few of TensorFlow's ops that work out masks or indices. No rule looks inside."""

    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Route:
    """Sends each token to its `top` experts, as rows that are sorted by expert.

    Its input is each token's shares of the experts, `[tokens, experts]`. Its five outputs are each
    row's token, each row's expert, each expert's number of rows, each token's rows as
    `[tokens, top]`, and their shares in the same shape.
    """

    top: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    """An integer scalar or vector of sizes. Its inputs are the values that have the `origins`."""

    elements: tuple[Size, ...]
    origins: tuple[AxisOf, ...]


Operation = (
    Linear
    | Pool
    | Elementwise
    | Recurrence
    | Lookup
    | Norm
    | GroupNorm
    | Attention
    | Indexing
    | Route
    | Sizes
)
