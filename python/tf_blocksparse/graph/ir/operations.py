"""The operations that rules recognise. They are data: only lowering turns them into ops.

`axes.py` says what each does to the axes of its inputs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.sizes import AxisOf, Size
from tf_blocksparse.reference._windows import Window as Window

# With "either", a switch chooses when the graph runs. That is how `tolerance` finds what harms.
Precision = Literal["float", "int8", "either"]


@dataclasses.dataclass(frozen=True)
class Linear:
    """`activation(x @ weight + bias)` on the last axis of its first input.

    A product's weight is `[inputs, outputs]`, and a convolution's has its taps in front. That of
    experts has an axis of groups in front, and a second input gives each group's number of rows.
    A merged product has a result for each of its `parts`, and the last `plain_parts` of them skip
    the activation.

    A convolution's weight has the inputs of one of its `groups`. Its further inputs are, if it has
    them, gains `[batch, channels]` for `x`, and then a residual to add before the activation.
    """

    weight: Constant
    bias: Constant | None = None  # float32, one for each output
    activation: str | None = None
    window: Window | None = None
    precision: Precision = "float"
    parts: tuple[int, ...] = ()  # their widths
    plain_parts: int = 0
    groups: int = 1
    has_gains: bool = False
    has_residual: bool = False
    # The part of the bias that came with a folded scale, as a batch norm's does.
    standardising_offset: Constant | None = None

    @property
    def kind(self) -> str:
        if self.window:
            return "convolution"
        return "experts" if len(self.weight.shape) == 3 else "product"

    @property
    def description(self) -> str:
        """For the report."""
        kind = "depthwise convolution" if self.is_depthwise else self.kind
        extras = {
            "gains": self.has_gains,
            "its bias": self.bias,
            "a residual": self.has_residual,
            self.activation or "": self.activation,
        }
        *others, last = [name for name, is_there in extras.items() if is_there] or [""]
        listed = f"{', '.join(others)} and {last}" if others else last
        return f"{kind} with {listed}" if listed else kind

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.weight.shape[-2] == 1


@dataclasses.dataclass(frozen=True)
class Pool:
    """Explicit pads count as zeros, and those of "same" do not count."""

    kind: str  # "max", "mean", or "image_mean", which is over all positions
    window: Window


@dataclasses.dataclass(frozen=True)
class Lookup:
    """The rows of an embedding table that its input names."""

    table: Constant
    precision: Precision = "float"


@dataclasses.dataclass(frozen=True)
class Norm:
    """Over the last axis. With two inputs it normalises their sum, which is its second output."""

    kind: str  # "layer" or "rms"
    epsilon: float
    gain: Constant
    offset: Constant | None


@dataclasses.dataclass(frozen=True)
class Positions:
    """Keeps key `j` for query `i` if `i - left <= j <= i + right` and they lie in one chunk.

    None sets no limit. A query always keeps the key at its own position.
    """

    left: int | None = None
    right: int | None = None
    chunk: int | None = None


EVERYWHERE, CAUSAL = Positions(), Positions(right=0)


@dataclasses.dataclass(frozen=True)
class Step:
    """Something that happens to attention's scores or weights.

    | Kind | Gives |
    |---|---|
    | scale | `s * number` |
    | tanh | `tanh(s)` |
    | bias | `s + number * term` |
    | mask | `where(kept, s, number)` |
    | penalty | `s + where(kept, 0, number)` |
    | cast | `s` as `dtype` |
    | softmax | the weights |

    A pair is kept if `positions` and each of the step's terms keep it.
    """

    kind: Literal["scale", "tanh", "bias", "mask", "penalty", "cast", "softmax"]
    number: float = 0.0
    dtype: tf.DType | None = None
    terms: int = 0  # how many inputs it takes
    positions: Positions = EVERYWHERE

    @property
    def hides(self) -> bool:
        return self.kind in ("mask", "penalty")


class Operands(NamedTuple):
    """The inputs of an `Attention`, as values or as tensors."""

    query: Any
    key: Any
    value: Any
    terms: tuple[tuple[Any, ...], ...]  # for each step
    offset: Any = None  # the position of the first query: an integer, or one for each example
    # If only some rows are there: booleans `[batch, length]`, and where those are true.
    query_rows: tuple[Any, ...] = ()
    key_rows: tuple[Any, ...] = ()

    def flat(self) -> list[Any]:
        terms = [term for of_step in self.terms for term in of_step]
        offset = [] if self.offset is None else [self.offset]
        return [self.query, self.key, self.value, *terms, *offset, *self.query_rows, *self.key_rows]


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its inputs are the `Operands`, flattened.

    The queries, keys, values and result are `[batch, length, heads, size]`, or
    `[1, rows, heads, size]` if only some rows are there. Terms have four axes, and broadcast to
    `[batch, heads, query length, key length]`.
    """

    steps: tuple[Step, ...]
    largest_product: float = math.inf  # in size, of a query and a key, as far as that is proved
    has_offset: bool = False
    has_query_rows: bool = False
    has_key_rows: bool = False

    def operands(self, inputs: Sequence[Any]) -> Operands:
        remaining = iter(inputs)

        def take(count: int) -> tuple[Any, ...]:
            return tuple(next(remaining) for _ in range(count))

        query, key, value = take(3)
        terms = tuple(take(step.terms) for step in self.steps)
        offset = next(remaining) if self.has_offset else None
        rows = take(2 * self.has_query_rows), take(2 * self.has_key_rows)
        return Operands(query, key, value, terms, offset, *rows)

    def taking(self, operands: Operands) -> Attention:
        return dataclasses.replace(
            self,
            has_offset=operands.offset is not None,
            has_query_rows=bool(operands.query_rows),
            has_key_rows=bool(operands.key_rows),
        )

    @property
    def score_steps(self) -> tuple[Step, ...]:
        """Those before the softmax."""
        return self.steps[: self.steps.index(Step("softmax"))]

    @property
    def gives_zeros_without_keys(self) -> bool:
        """Whether its only mask also zeroes the weights. Else such a query weighs hidden keys."""
        after = self.steps[len(self.score_steps) :]
        return sum(step.hides for step in self.score_steps) == sum(s.hides for s in after) == 1


@dataclasses.dataclass(frozen=True)
class Indexing:
    """A few of TensorFlow's ops that work out masks or indices. No rule looks inside."""

    function: Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Route:
    """From each token's shares of the experts, `[tokens, experts]`, to rows sorted by expert.

    Its outputs are each row's token, each row's expert, each expert's number of rows, and as
    `[tokens, top]` each token's rows and their shares.
    """

    top: int


@dataclasses.dataclass(frozen=True)
class Sizes:
    """An integer scalar or vector of sizes. Its inputs are the values that have the `origins`."""

    elements: tuple[Size, ...]
    origins: tuple[AxisOf, ...]


Operation = Linear | Pool | Lookup | Norm | Attention | Indexing | Route | Sizes
