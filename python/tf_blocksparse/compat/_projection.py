"""`SparseProj`. Pickles name this module, so it keeps its path."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.compat._tensors import with_features
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.layouts.channel_groups import _ids

_OP = "SparseProj"


class SparseProj:
    """Moves `nproj` of `nhidden` features, on axis 0, out of a tensor and back into one.

    They are `gather_lut`; or `nproj` drawn ones; or every `proj_stride`-th, in whole blocks.
    """

    def __init__(
        self,
        nhidden: int,
        nproj: int | None = None,
        proj_stride: int | None = None,
        block_size: int = 32,
        gather_lut: Any = None,
        name: str | None = None,
    ) -> None:
        self.nhidden = integer("nhidden", nhidden, 1, owner=_OP)
        if gather_lut is None and nproj is not None:
            # The global generator, so that a program with a fixed seed keeps its features.
            drawn = np.random.permutation(nhidden)  # noqa: NPY002
            gather_lut = np.sort(drawn[: integer("nproj", nproj, 0, nhidden, _OP)])
        elif gather_lut is None and proj_stride is not None:
            count = nhidden // integer("proj_stride", proj_stride, 1, nhidden, _OP)
            count -= count % integer("block_size", block_size, 1, owner=_OP)
            gather_lut = np.arange(count) * proj_stride
        elif gather_lut is None:
            raise ValueError(f"{_OP} needs one of nproj, proj_stride and gather_lut")
        self.gather_lut = _ids(f"{_OP}: gather_lut", gather_lut, nhidden)
        self.nproj = len(self.gather_lut)
        self.name = name or _OP

    def gather(self, x: Any) -> tf.Tensor:
        """`[nhidden, ...]` to `[nproj, ...]`."""
        x = with_features(_OP, "x", x, 0, self.nhidden)
        return tf.gather(x[None], self.gather_lut, axis=1)[0]  # on axis 0 the gradient is sparse

    def scatter(self, x: Any) -> tf.Tensor:
        """`[nproj, ...]` to `[nhidden, ...]`, with zeros in the other features."""
        x = with_features(_OP, "x", x, 0, self.nproj)
        return tf.math.unsorted_segment_sum(x, self.gather_lut, self.nhidden)

    def scatter_add(self, x: Any, y: Any) -> tf.Tensor:
        """`x`, with `y` added to the chosen features."""
        return with_features(_OP, "x", x, 0, self.nhidden) + self.scatter(y)

    def scatter_mul(self, x: Any, y: Any) -> tf.Tensor:
        """`x`, with the chosen features multiplied by `y`."""
        x, factors = with_features(_OP, "x", x, 0, self.nhidden), self.scatter(y)
        chosen = np.isin(np.arange(self.nhidden), self.gather_lut)
        return tf.where(chosen.reshape(-1, *[1] * (x.shape.rank - 1)), x * factors, x)
