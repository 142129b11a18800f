"""The variable of a sparse layer, which takes only values of its own layout.

Two layouts with as many blocks have weights of one shape, so nothing else would notice. Each way
of copying weights carries the layout as it can. Pickled weights name this module.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layers._product import Product
from tf_blocksparse.layouts import BlockLayout, ChannelGroups

Layout = BlockLayout | ChannelGroups


@dataclasses.dataclass(frozen=True)
class Packing:
    """Goes between a dense kernel, in the shape of Keras's layer, and its blocks."""

    layout: Layout
    kernel_shape: tuple[int, ...]
    product: Product | None  # of an einsum

    @property
    def taps(self) -> tuple[int, ...]:
        return () if self.product else self.kernel_shape[:-2]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.taps + self.layout.weight_shape

    def pack(self, kernel: Any) -> tf.Tensor:
        matrix = self.product.to_matrix(kernel) if self.product else kernel
        layout = self.layout
        return layout._pack(matrix) if isinstance(layout, ChannelGroups) else layout.pack(matrix)

    def unpack(self, blocks: Any) -> tf.Tensor:
        matrix = self.layout.unpack(blocks)
        return self.product.to_kernel(matrix, self.kernel_shape) if self.product else matrix


def read_layout(text: bytes) -> Layout:
    config = json.loads(text)
    return (ChannelGroups if "groups" in config else BlockLayout).from_config(config)


class LayoutRecord(_internals.CheckedText):
    """Is saved beside the blocks in weight files, checkpoints and SavedModels."""

    def __init__(self, layout: Layout) -> None:
        self.path = "kernel"
        self._layout = layout
        self.digest = "layout " + hashlib.sha256(layout._encoded).hexdigest()[:16]

    def text(self) -> str:
        return json.dumps(self._layout.get_config())

    def check(self, text: bytes) -> None:
        if (saved := read_layout(text)) != self._layout:
            raise self.mismatch(f", {saved}")

    def mismatch(self, other: str = "") -> ValueError:
        return ValueError(
            f"'{self.path}' has {self._layout}, but these weights were saved with a different "
            f"layout{other}. Build the layer with the layout, or the density, block_size and seed, "
            "that they were saved with."
        )


class BlocksArray(np.ndarray[Any, Any]):
    """What `get_weights` gives: an array that knows its layout, as do those made from it."""

    digest: str | None

    def __array_finalize__(self, source: Any) -> None:
        self.digest = getattr(source, "digest", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if array.ndim == 0 else super().__array_wrap__(array, context)

    def __reduce__(self) -> tuple[Any, ...]:
        return _labelled, (np.asarray(self), self.digest)


def _labelled(values: NDArray[Any], digest: str | None) -> BlocksArray:
    array = values.view(BlocksArray)
    array.digest = digest
    return array


class Blocks(_internals.RecordedVariable):
    """`[*taps, *layout.weight_shape]`. It is named as the kernel that it stands for."""

    def __init__(self, initializer: Any, packing: Packing, dtype: str) -> None:
        self.packing = packing
        self.record = LayoutRecord(packing.layout)
        super().__init__(initializer, packing.shape, dtype, name="kernel")
        self.record.path = self.path

    def numpy(self) -> BlocksArray:
        return _labelled(super().numpy(), self.record.digest)

    def __array__(self, dtype: Any = None, *, copy: bool | None = None) -> Any:
        values = np.array(super().numpy(), dtype, copy=copy)
        # A legacy .h5 file keeps nothing of an array but its values and its dtype.
        is_legacy = _internals.is_saving_legacy_file()
        return values.view([(self.record.digest, values.dtype)]) if is_legacy else values

    def assign(self, value: Any) -> Any:
        digest = getattr(value.record if isinstance(value, Blocks) else value, "digest", None)
        if isinstance(value, np.ndarray) and value.dtype.names:
            digest, value = value.dtype.names[0], value[value.dtype.names[0]]
        if digest not in (None, self.record.digest):
            raise self.record.mismatch()
        return super().assign(value)
