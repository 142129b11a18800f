"""Weights that are packed once, for inference."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.layouts import BlockLayout, ChannelGroups
from tf_blocksparse.layouts._rounding import round_to_int8_grid
from tf_blocksparse.layouts._tiling import TILE, Tiling, tile_matrix
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.reference._common import present

# Blocks that are not whole tiles are padded with zeros. If that would make the weights more than
# this many times as large, they are faster unpacked.
_MOST_FILL = 1.2


class _Record(_internals.CheckedText):
    """Saves a digest of the layout in checkpoints, and checks it when they are restored.

    Two layouts with equally many tiles have weights of one shape, so nothing else would notice.
    """

    def __init__(self, index: BlockLayout | ChannelGroups, taps: tuple[int, ...]) -> None:
        super().__init__()
        self._digest = hashlib.sha256(index._encoded).hexdigest()
        self._taps = taps

    def text(self) -> str:
        return " ".join([self._digest, *map(str, self._taps)])

    def check(self, text: bytes) -> None:
        if not self.agree(self.text().encode(), text):
            raise ValueError(
                "These packed weights were saved with a different layout. Pack weights of the "
                "same shape and the same zero blocks before restoring them."
            )

    @staticmethod
    def agree(ours: bytes, theirs: bytes) -> bool:
        return theirs in (ours, ours.split()[0])  # Older files do not give the taps.


_internals.check_in_loaded_models(_Record, "tf_blocksparse.packed_layout")


class PackedWeights(_internals.HoldsCheckedText, _internals.SavedByKeras, tf.Module):  # type: ignore[misc]
    """Weights in the form that the kernels are fastest on. `prepack` makes them.

    They hold variables, which are saved with the `tf.Module` that holds them, or in Keras's files
    with its layer, in one form for every processor. They have no gradient.

    Examples:
        >>> packed = bs.prepack(np.eye(64, dtype=np.float32))
        >>> packed.shape, packed.layout.density, packed.nbytes
        ((64, 64), 0.25, 4096)
    """

    def __init__(
        self,
        layout: BlockLayout | ChannelGroups | None,
        tiling: Tiling | None,
        values: NDArray[Any],
        scales: NDArray[np.float32] | None = None,
        taps: tuple[int, ...] = (),
    ) -> None:
        """`values` are tiles or, without a tiling, the layout's own weights.

        A convolution has `taps`, and its tiles are those of `[taps * inputs, outputs]`.
        """
        super().__init__("packed_weights")
        self._layout, self._tiling, self._taps = layout, tiling, taps
        self.values = tf.Variable(values, trainable=False, name="packed")
        self.scales = (
            None if scales is None else tf.Variable(scales, trainable=False, name="scales")
        )
        self.record = _Record(tiling.index if tiling else self.layout, taps)
        _internals.attach_record(self.values, self.record)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A variable that is pickled or copied keeps only its value."""
        self.__dict__.update(state)
        _internals.attach_record(self.values, self.record)

    @property
    def layout(self) -> BlockLayout | ChannelGroups:
        """The layout that was given, or else that of the blocks of 16 that are not all zeros."""
        if self._layout is None and self._taps:
            self._layout = BlockLayout.from_dense(self.unpack().numpy(), TILE)
        elif self._layout is None:
            assert self._tiling is not None
            self._layout = BlockLayout._of(self._tiling.grid, self._tiling.as_layout()._cells)
        return self._layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense matrix or kernel, or `[groups, inputs, outputs]`."""
        if self._tiling is None:
            return (*self._taps, *self.layout.shape)
        rows, outputs = self._tiling.grid.shape
        return (*self.values.shape[:-3], *self._taps, rows // math.prod(self._taps), outputs)

    @property
    def dtype(self) -> tf.DType:
        """The dtype of the stored weights: a float, or int8."""
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that the weights and their scales take."""
        return sum(math.prod(each.shape) * each.dtype.size for each in self._by_name().values())

    def unpack(self) -> tf.Tensor:
        """The dense matrix or kernel that it stands for, which for int8 is float32."""
        if self._tiling is None:
            return self.layout.unpack(self.values)
        tiles = self.values
        if self.scales is not None:
            tiles = self._tiling.dequantize(tiles, self.scales)
        return tf.reshape(self._tiling.unpack(tiles), self.shape)

    def save_own_variables(self, store: Any) -> None:
        """Keras calls this when it saves a layer that holds these weights."""
        store["layout"] = np.frombuffer(self.record.text().encode(), np.uint8)
        for name, variable in self._by_name().items():
            store[name] = variable.numpy()

    def load_own_variables(self, store: Any) -> None:
        """Keras calls this when it loads a layer that holds these weights."""
        if "layout" not in store.keys():  # noqa: SIM118 (older files lack them)
            return
        self.record.check(np.asarray(store["layout"]).tobytes())
        saved = np.asarray(store["values"])
        if (saved.shape, saved.dtype) != (self.values.shape, self.dtype.as_numpy_dtype):
            raise ValueError(f"{self} cannot take tiles of {saved.dtype} and shape {saved.shape}")
        for name, variable in self._by_name().items():
            variable.assign(np.asarray(store[name]))

    def _by_name(self) -> dict[str, tf.Variable]:
        return present(values=self.values, scales=self.scales)

    def __repr__(self) -> str:
        return f"PackedWeights(shape={self.shape}, dtype={self.dtype.name}, nbytes={self.nbytes})"


@public_op
def prepack(
    weights: Any,
    layout: BlockLayout | ChannelGroups | None = None,
    *,
    quantize: str | None = None,
    convolution: bool = False,
) -> PackedWeights:
    """Copies weights into the form that `matmul`, `grouped_matmul` and `conv` are fastest on.

    Args:
        weights: the blocks or the filters of `layout`. Without one, a dense `[inputs, outputs]`
            matrix, `[groups, inputs, outputs]` or a kernel `[*taps, inputs, outputs]`, whose zero
            blocks are dropped. float64 becomes float32.
        layout: which blocks exist.
        quantize: None, or "int8" for symmetric int8 weights with a scale for each output. The
            product then quantises `x` as it comes.
        convolution: says that three axes without a layout are `[taps, inputs, outputs]`. `conv`
            also takes them packed as groups, but then unpacks them in each call.

    Returns:
        `PackedWeights`, which those three ops take in the place of weights and a layout.

    Raises:
        TypeError: if the weights are not floats.
        ValueError: if their shape is wrong, if int8 weights are not finite, or if it is called
            inside `tf.function`.

    Examples:
        >>> packed = bs.prepack(2 * np.eye(32, dtype=np.float32), quantize="int8")
        >>> y = bs.matmul(tf.ones((1, 32)), packed)
        >>> bool(np.allclose(y, 2, rtol=0.02))
        True
    """
    arguments = Arguments("prepack")
    quantize = arguments.choice("quantize", quantize, (None, "int8"))
    if not tf.executing_eagerly():
        raise ValueError(
            "prepack: call it once, outside tf.function, and use its result inside. Weights that "
            "change go to matmul as they are."
        )
    values = _values(arguments, weights)
    is_int8 = quantize == "int8"
    taps = _taps(arguments, values, layout, arguments.flag("convolution", convolution))
    tiling = None if layout is None else _tiling_of(layout, taps)
    if tiling and not is_int8 and tiling.count * TILE * TILE > _MOST_FILL * values.size:
        return PackedWeights(layout, None, values, None, taps)
    if taps:
        kernel = values if layout is None else np.asarray(layout.unpack(values))
        if is_int8:
            kernel = round_to_int8_grid(kernel)
        tiling, tiles = tile_matrix(_as_matrix(kernel), tiling)
    elif tiling and isinstance(layout, BlockLayout):
        tiles = tiling.pack(layout, values)
    else:
        tiling, tiles = tile_matrix(values)
    if not is_int8:
        return PackedWeights(layout, tiling, tiles, None, taps)
    try:
        codes, scales = tiling.quantize(tiles)
    except ValueError as error:
        raise ValueError(f"prepack: {error}") from None
    return PackedWeights(layout, tiling, codes, scales, taps)


def _taps(
    arguments: Arguments, values: NDArray[Any], layout: Any, is_convolution: bool
) -> tuple[int, ...]:
    """Checks the shape of the weights, and returns their taps, of which a product has none."""
    shape = values.shape
    if layout is None:
        is_convolution = is_convolution or len(shape) > 3
        taps = shape[:-2] if is_convolution else ()
        fits = len(shape) >= 2
        expected = (
            "[inputs, outputs], [groups, inputs, outputs] or [*taps, inputs, outputs] with one to "
            "three axes of taps, or come with a layout"
        )
    else:
        arguments.connections(layout)
        is_convolution = is_convolution or isinstance(layout, ChannelGroups)
        count = len(layout.weight_shape)
        taps, fits = shape[:-count], shape[-count:] == layout.weight_shape
        expected = (
            f"of the layout's weight_shape, {layout.weight_shape}, which for a convolution follows "
            "one to three axes of taps"
        )
    if not fits or len(taps) > 3 or 0 in taps or (is_convolution and not taps):
        raise ValueError(arguments.message("weights", expected, f"shape {shape}"))
    return taps


def _tiling_of(layout: BlockLayout | ChannelGroups, taps: tuple[int, ...]) -> Tiling:
    """The tiles that a layout covers.

    They do not depend on the weights' values, so that a checkpoint fits whatever was packed before.
    """
    if isinstance(layout, BlockLayout) and not taps:
        return Tiling.of(layout)
    ones = np.ones((*taps, *layout.weight_shape), np.float32)
    return tile_matrix(_as_matrix(np.asarray(layout.unpack(ones))))[0]


def _as_matrix(kernel: NDArray[Any]) -> NDArray[Any]:
    return kernel.reshape(math.prod(kernel.shape[:-1]), kernel.shape[-1])


def _values(arguments: Arguments, weights: Any) -> NDArray[Any]:
    if not isinstance(weights, np.ndarray) or weights.dtype.kind != "f":
        with _internals.without_autocast():
            weights = arguments.data("weights", weights)
        if tf.is_symbolic_tensor(weights):
            raise TypeError(arguments.message("weights", "an array or an eager tensor", weights))
    values = np.asarray(weights)
    return values.astype(np.float32) if values.itemsize > 4 else values
