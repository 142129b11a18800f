"""Dense float64 convolution, and channel groups, written apart from the package's own."""

import dataclasses
import itertools

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st


@dataclasses.dataclass
class Groups:
    """Has the methods of layouts.Layout that convolution needs."""

    lists: list
    shape: tuple[int, int]

    @property
    def weight_shape(self):
        return (sum(len(inputs) * len(outputs) for inputs, outputs in self.lists),)

    def words(self):
        words = [int.from_bytes(b"BSCG", "little"), 1, *self.shape, len(self.lists)]
        for inputs, outputs in self.lists:
            words += [len(inputs), len(outputs), *inputs, *outputs]
        return np.array(words, "<i4")

    def encode(self):
        return self.words().tobytes()

    def _cells(self):
        cells = [cell for lists in self.lists for cell in itertools.product(*lists)]
        return (..., *np.array(cells, int).reshape(-1, 2).T)

    def unpack(self, weights):
        dense = np.zeros((*weights.shape[:-1], *self.shape), weights.dtype)
        np.add.at(dense, self._cells(), weights)
        return dense

    def pack(self, dense):
        return dense[self._cells()]

    def apart(self):
        """With inputs of its own for each group, so that no two weights share a cell."""
        size = self.shape[0]
        lists = [([g * size + i for i in ids], outs) for g, (ids, outs) in enumerate(self.lists)]
        return Groups(lists, (len(lists) * size, self.shape[1]))

    def weights(self, rng, dtype, taps=()):
        fan_in = max(1, self.weight_shape[0] / self.shape[1])
        return (rng.standard_normal((*taps, *self.weight_shape)) / fan_in**0.5).astype(dtype)


@dataclasses.dataclass
class Geometry:
    """All arrays are channels-last. `padding` is "same" or a (before, after) pair for each axis."""

    sizes: tuple
    taps: tuple
    strides: tuple
    dilations: tuple
    padding: object

    def _extents(self):
        return (np.array(self.taps) - 1) * self.dilations + 1

    def pads(self):
        if self.padding != "same":
            return np.array(self.padding)
        outputs = -(-np.array(self.sizes) // self.strides)
        total = np.maximum((outputs - 1) * self.strides + self._extents() - self.sizes, 0)
        return np.stack([total // 2, total - total // 2], axis=1)

    def outputs(self):
        padded = self.pads().sum(axis=1) + self.sizes
        return tuple(map(int, (padded - self._extents()) // self.strides + 1))

    def _windows(self):
        """Each tap, with the part of the padded image that it reads."""
        outputs = self.outputs()
        for tap in np.ndindex(*self.taps):
            axes = zip(tap, self.dilations, self.strides, outputs, strict=True)
            yield tap, (slice(None), *(slice(t * d, t * d + n * s, s) for t, d, s, n in axes))

    def _padded(self, x):
        return np.pad(x, [(0, 0), *self.pads(), (0, 0)])

    def conv(self, x, kernel):
        padded = self._padded(x)
        return sum(padded[window] @ kernel[tap] for tap, window in self._windows())

    def adjoint(self, dy, kernel):
        padded = self._padded(np.zeros((len(dy), *self.sizes, kernel.shape[-2])))
        for tap, window in self._windows():
            padded[window] += dy @ kernel[tap].T
        inside = (slice(pad, pad + n) for (pad, _), n in zip(self.pads(), self.sizes, strict=True))
        return padded[(slice(None), *inside)]

    def kernel_grad(self, x, dy):
        padded, leading = self._padded(x), list(range(x.ndim - 1))
        sums = [
            np.tensordot(padded[window], dy, (leading, leading)) for _, window in self._windows()
        ]
        return np.reshape(sums, (*self.taps, x.shape[-1], dy.shape[-1]))


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(values):
        return draw(st.tuples(*[values] * rank))

    pair = st.tuples(st.integers(0, 3), st.integers(0, 3))
    geometry = Geometry(
        each_axis(st.integers(1, (40, 9, 5)[rank - 1])),
        each_axis(st.integers(1, (7, 4, 3)[rank - 1])),
        each_axis(st.integers(1, 4)),
        each_axis(st.integers(1, 4)),
        "same" if draw(st.booleans()) else each_axis(pair),
    )
    assume(min(geometry.outputs()) > 0)
    return geometry
