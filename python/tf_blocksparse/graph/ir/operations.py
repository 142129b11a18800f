"""The operations that rules recognise. They are data: only lowering turns them into ops.

`axes.py` says what each does to the axes of its inputs.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Literal

import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Constant
from tf_blocksparse.graph.ir.sizes import AxisOf, Size

# With "either", a switch chooses when the graph runs. That is how `tolerance` finds what harms.
Precision = Literal["float", "int8", "either"]


@dataclasses.dataclass(frozen=True)
class Window:
    """How a convolution moves over the axes between the batch and the channels."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: str  # "SAME" or "VALID"


@dataclasses.dataclass(frozen=True)
class Linear:
    """`activation(x @ weight + bias)` on the last axis of its first input.

    A product's weight is `[inputs, outputs]`, and a convolution's has its taps in front. That of
    experts has an axis of groups in front, and a second input gives each group's number of rows.
    """

    weight: Constant
    bias: Constant | None = None  # float32, one for each output
    activation: str | None = None
    window: Window | None = None
    precision: Precision = "float"

    @property
    def kind(self) -> str:
        if self.window:
            return "convolution"
        return "experts" if len(self.weight.shape) == 3 else "product"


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
class Step:
    """Something that happens to attention's scores or weights.

    | Kind | Gives |
    |---|---|
    | scale | `s * number` |
    | tanh | `tanh(s)` |
    | bias | `s + number * term` |
    | mask | `where(term, s, number)` |
    | cast | `s` as `dtype` |
    | softmax | the weights |
    """

    kind: Literal["scale", "tanh", "bias", "mask", "cast", "softmax"]
    number: float = 0.0
    dtype: tf.DType | None = None

    @property
    def has_term(self) -> bool:
        return self.kind in ("bias", "mask")


@dataclasses.dataclass(frozen=True)
class Attention:
    """Its inputs are the queries, keys and values, and then the term of each step that has one.

    The first three and the result are `[batch, length, heads, size]`. Terms have four axes, and
    broadcast to `[batch, heads, query length, key length]`.
    """

    steps: tuple[Step, ...]
    largest_product: float = math.inf  # in size, of a query and a key, as far as that is proved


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


Operation = Linear | Lookup | Norm | Attention | Route | Sizes
