"""What blocks are made with.

A block is a function `block(x, run)` that keeps the shape `[batch, length, width]`. Its maker takes
a `Draw` and makes every random choice at once, so each run of the block computes the same thing.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

# The noise that stands for one rounding, in machine epsilons. Float32 has more, because sums
# accumulate in it and its functions are approximated.
_NOISE = {tf.float32: 8, tf.float16: 1}
# An option with this in its name is not drawn under a tape: TensorFlow has no gradient for it.
_NO_GRADIENT = "negative transpose"


class Draw:
    """The random choices of one graph, and a description of them."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.lines = [f"seed {seed}"]
        self.is_taped = self.chance("taped", 0.12)
        self.width = self.pick("width", [16, 24, 32, 48, 64])
        self.precision = tf.float32  # of the block that is being made
        self.written = []  # the variables that the graph assigns to
        self._depth = 0

    def pick(self, name, options):
        """One item of a list, or one value of a dict, whose key is then its description."""
        allowed = [each for each in options if not (self.is_taped and _NO_GRADIENT in str(each))]
        choice = allowed[self.rng.integers(len(allowed))]
        self.lines[-1] += f", {name}: {choice}"
        return options[choice] if isinstance(options, dict) else choice

    def chance(self, name, probability):
        happens = self.rng.random() < probability
        if happens:
            self.lines[-1] += f", {name}"
        return happens

    def block(self, makers):
        """A block from one of these makers, described on a line of its own."""
        maker = makers[self.rng.integers(len(makers))]
        self._depth += 1
        self.lines.append("  " * self._depth + maker.__name__)
        block = maker(self)
        self._depth -= 1
        return lambda x, run: run.rounded(block(x, run))

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def matrix(self, *shape):
        """Weights `[..., inputs, outputs]` that keep the size of what they multiply."""
        return self.normal(*shape) / np.float32(np.sqrt(shape[-2]))


@dataclasses.dataclass
class Run:
    """One evaluation of a graph: as it is, or in float64 with noise where it would round."""

    keep: tf.Tensor  # `[batch, length]`, false at padding
    noise: Callable | None = None  # gives an array of a shape; None runs the graph as it is
    precision: tf.DType = tf.float32
    outputs: list = dataclasses.field(default_factory=list)  # returned beside the last result

    @property
    def dtype(self):
        return tf.float64 if self.noise else self.precision

    def nested(self):
        """For a branch or a loop's body, whose values cannot be returned from the graph."""
        return dataclasses.replace(self, outputs=[])

    def cast(self, x):
        return self.rounded(tf.cast(tf.convert_to_tensor(x), self.dtype))

    def rounded(self, x, size=0.0):
        """Marks a value that has a rounding error, relative to itself and to `size`."""
        if not self.noise:
            return x
        limits = np.finfo(self.precision.as_numpy_dtype)
        epsilon = float(limits.eps)
        underflow = (x.numpy() != 0) * float(limits.smallest_normal)
        error = _NOISE[self.precision] * epsilon * self.noise(x.shape)
        return x * (1 + error) + error * (np.abs(size) + underflow)

    def absorbed(self, x):
        """Marks a sum with a term such as -1e9. That it swallows the other is part of its value."""
        if not self.noise:
            return x
        is_huge = tf.abs(x) * float(np.finfo(self.precision.as_numpy_dtype).eps) > 1
        return tf.where(is_huge, tf.cast(tf.cast(x, self.precision), x.dtype), self.rounded(x))
