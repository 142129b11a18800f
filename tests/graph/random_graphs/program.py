"""One seed's function, with its inputs and the way in which it is optimised."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from . import attention, control, norms, products
from .building import Draw, Run

_BLOCKS = control.PLAIN * 2 + control.WRAPPERS + control.CONTROL + control.GRADIENTS
_DIFFERENTIATED = control.PLAIN + control.WRAPPERS + control.GRADIENTS * 3
# Only a last block may give NaN or an infinity. A later product would multiply it by zeros, which
# the sparse ops are documented to skip.
_LAST = [
    products.logarithm,
    products.logarithm,
    norms.norm_without_epsilon,
    attention.attention_hidden_by_infinity,
]
_SCALES = {"large": 30, "huge": 1e4, "small": 1e-3, "tiny": 1e-9}


class Feed(NamedTuple):
    name: str
    x: np.ndarray
    keep: np.ndarray


def _gradient(function, x):
    """The function's results, and the gradient of a weighted sum of the first."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        results = function(x)
        y = results[0]
        total = tf.reduce_sum(y * tf.cast(np.cos(np.arange(x.shape[-1])), y.dtype))
    gradient = tape.gradient(total, x, unconnected_gradients="zero")
    return [*results, tf.convert_to_tensor(gradient)]


class Program:
    """A random function of `x`, `[batch, length, width]`, and `keep`, which is false at padding."""

    def __init__(self, seed):
        draw = Draw(seed)
        self.is_stock = draw.chance('target="stock"', 0.12)
        self.shapes = draw.pick("shapes", ["static", "static", "any batch", "any", "declared"])
        self.tape = draw.pick("tape", ["inside", "outside"]) if draw.is_taped else None
        makers = _DIFFERENTIATED if self.tape else _BLOCKS
        self.blocks = [draw.block(makers) for _ in range(draw.rng.integers(1, 4))]
        if not self.tape and draw.rng.random() < 0.25:
            self.blocks.append(draw.block(_LAST))
        self.description = "\n".join(draw.lines)

        self.written = draw.written
        self._initial = [variable.numpy() for variable in self.written]
        self._batch, self._length = draw.rng.integers(1, 4), draw.rng.choice([1, 5, 9, 16, 35])
        length = self._length if self.shapes == "any batch" else None
        self.signature = [
            tf.TensorSpec([None, length, draw.width]),
            tf.TensorSpec([None, length], tf.bool),
        ]
        self.feeds = [self._feed(draw, kind) for kind in self._kinds_of_input(draw)]

    def __call__(self, x, keep, noise=None):
        """The function that is optimised. With `noise`, it takes and gives float64."""

        def forward(x):
            run = Run(keep, noise)
            x = run.rounded(x)
            for block in self.blocks:
                x = block(x, run)
            return [x, *run.outputs]

        return _gradient(forward, x) if self.tape == "inside" else forward(x)

    def evaluate(self, function, x, keep):
        """All that can be seen of a call: its results, any gradient, and the written variables."""
        for variable, value in zip(self.written, self._initial, strict=True):
            variable.assign(value)
        x, keep = tf.constant(x), tf.constant(keep)
        if self.tape == "outside":
            results = _gradient(lambda x: function(x, keep), x)
        else:
            results = function(x, keep)
        return [variable.numpy() for variable in self.written] + [y.numpy() for y in results]

    def _kinds_of_input(self, draw):
        if self.tape:  # at the extremes, gradients are mostly rounding error
            return ["ordinary", "ordinary"]
        kinds = ["ordinary", "zero rows", "offset", *_SCALES]
        if self.shapes == "static":  # each new shape costs a trace
            return kinds + [["no examples"], ["no positions"], [], []][draw.rng.integers(4)]
        return [*kinds, "no examples"] + ["no positions"] * (self.shapes != "any batch")

    def _feed(self, draw, kind):
        batch, length = self._batch, self._length
        if self.shapes != "static":
            batch = draw.rng.integers(1, 4)
        if self.shapes in ("any", "declared"):
            length = draw.rng.choice([1, 2, 7, 16, 35])
        batch = 0 if kind == "no examples" else batch
        length = 0 if kind == "no positions" else length

        x = draw.normal(batch, length, draw.width) * np.float32(_SCALES.get(kind, 1))
        if kind == "zero rows":
            x[:, ::2] = 0
        elif kind == "offset":
            x += 20
        # An example is padded on the left or on the right, and may be all padding.
        keep = np.arange(length) < draw.rng.integers(0, length + 1, (batch, 1))
        keep = np.where(draw.rng.random((batch, 1)) < 0.5, keep, keep[:, ::-1])
        return Feed(f"{kind} {list(x.shape)}", x, keep)
