"""`BlocksparseMatMul`. Pickles name this module, so it keeps its path."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tf_blocksparse import _internals
from tf_blocksparse.compat._projection import SparseProj
from tf_blocksparse.compat._tensors import flat, shaped, sizes, wide_dtype, with_features
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops._arguments import Arguments, public_op
from tf_blocksparse.ops._conv import conv, conv_transpose
from tf_blocksparse.ops._l2_normalize import l2_normalize
from tf_blocksparse.ops._matmul import matmul, sampled_matmul
from tf_blocksparse.reference._common import widen

__all__ = ["BlocksparseMatMul", "SparseProj", "group_param_grads"]

_OP = "BlocksparseMatMul"
Initializer = Callable[..., NDArray[Any]]


def _morton_keys(coords: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each block's place on the Z-order curve: the bits of its row and column, interleaved."""
    keys = np.zeros(len(coords), np.int64)
    for bit in range(int(coords.max(initial=0)).bit_length()):
        row_bit, column_bit = ((coords >> bit) & 1).T
        keys |= (row_bit << (2 * bit)) | (column_bit << (2 * bit + 1))
    return keys


def _orthonormal(rows: int, columns: int) -> NDArray[np.float64]:
    """Drawn from NumPy's global generator, which the old programs seed."""
    normal = np.random.standard_normal((max(rows, columns), min(rows, columns)))  # noqa: NPY002
    q, r = np.linalg.qr(normal)
    q *= np.sign(np.diag(r))
    return np.asarray(q if rows >= columns else q.T)


def _initializer(expected: tuple[int, ...], make: Callable[[], Any]) -> Initializer:
    def initialize(shape: Any, dtype: Any = None, partition_info: Any = None) -> NDArray[Any]:
        if tuple(shape) != expected:
            raise ValueError(f"{_OP}: this initialiser gives shape {expected}, not {tuple(shape)}")
        return np.asarray(make()).astype(tf.as_dtype(dtype or tf.float32).as_numpy_dtype)

    return initialize


class BlocksparseMatMul:
    """Multiplies data by a block-sparse matrix of `C` input and `K` output features.

    The object holds only the layout. Call it, or its `matmul` method, with the data and the
    weights.

    Args:
        layout: an array of `[input blocks, output blocks]`, in which any non-zero entry is a block.
        block_size: the side of a block.
        feature_axis: 0 maps `[C, ...]` to `[K, ...]`, and 1 maps `[..., C]` to `[..., K]`.
        z_order: if True, blocks are stored in Morton order. If False, they are sorted by output
            block and then by input block.
        name: the name scope of its ops.

    Attributes:
        w_shape: the shape of the weights, `(blocks, block_size, block_size)`.
        g_shape: the shape of a gate, `(blocks,)`.
        blocks: the number of blocks.
        layout: the layout as an array of booleans.
        C: the number of input features.
        K: the number of output features.
        CB: the number of input blocks.
        KB: the number of output blocks.
        sparsity: the share of the blocks that are present, rounded to three decimals.

    Raises:
        TypeError: if `layout` does not hold numbers, or `block_size` or `feature_axis` is not an
            integer.
        ValueError: if `layout` does not have two axes, `block_size` is below 1, or `feature_axis`
            is neither 0 nor 1.

    Examples:
        >>> bsmm = bs.compat.BlocksparseMatMul([[1, 0], [1, 1]], block_size=2, feature_axis=1)
        >>> [bsmm.block_coord(block) for block in range(bsmm.blocks)]
        [(0, 0), (1, 0), (1, 1)]
        >>> bsmm(tf.ones(bsmm.i_shape(1)), tf.ones(bsmm.w_shape)).numpy().tolist()
        [[4.0, 4.0, 2.0, 2.0]]
    """

    def __init__(
        self,
        layout: Any,
        block_size: int = 32,
        feature_axis: int = 0,
        z_order: bool = True,
        name: str | None = None,
    ) -> None:
        self.bsize = integer("block_size", block_size, 1, owner=_OP)
        self.axis = integer("feature_axis", feature_axis, 0, 1, _OP)
        self.z_order = z_order
        self.name = name or _OP
        native = self._native = BlockLayout(layout, self.bsize)
        self.layout = native.mask.copy()
        self.CB, self.KB = self.layout.shape
        self.C, self.K = native.shape
        self.blocks = native.num_blocks
        self.w_shape, self.g_shape = native.weight_shape, (self.blocks,)
        self.flops = 2 * self.blocks * self.bsize**2
        self.sparsity = round(native.density, 3)
        keys = _morton_keys(native.coords) if z_order else native.coords[:, 1]
        order = np.argsort(keys, kind="stable")
        self._coords, self._places = native.coords[order], np.argsort(order)
        self._stored = native._stored_at(self._places)

    def __getstate__(self) -> tuple[Any, ...]:
        return self.layout, self.bsize, self.axis, self.z_order, self.name

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        BlocksparseMatMul.__init__(self, *state)

    def i_shape(self, N: Any) -> tuple[Any, Any]:
        """Returns the shape of an input with a batch of `N`."""
        return (N, self.C) if self.axis else (self.C, N)

    def o_shape(self, N: Any) -> tuple[Any, Any]:
        """Returns the shape of the result for a batch of `N`."""
        return (N, self.K) if self.axis else (self.K, N)

    def block_coord(self, block: int) -> tuple[int, int]:
        """Returns the input block and the output block of `W[block]`."""
        return int(self._coords[block, 0]), int(self._coords[block, 1])

    @public_op
    def __call__(
        self,
        I: Any,
        W: Any,
        gate: Any = None,
        gate_grad: bool = False,
        dw_gated: bool = False,
        name: str | None = None,
        bench: int = 0,
    ) -> tf.Tensor:
        """Multiplies `I` by the matrix whose blocks are `W`.

        By default the gradient of `W` ignores the gate, so a block that is gated off goes on
        learning.

        Args:
            I: the data, with `C` features on the first or the last axis, as `feature_axis` says.
            W: the weights, of shape `w_shape`. They are cast to the dtype of `I`.
            gate: one factor for each block.
            gate_grad: if True, the gate gets a gradient, and it also scales the gradient of `W`.
            dw_gated: if True, the gate scales the gradient of `W`.
            name: the name scope of this call, by default the object's.
            bench: is accepted and ignored.

        Returns:
            A tensor like `I`, with `K` features in place of `C`.

        Raises:
            TypeError: if `I`, `W` or `gate` is not floating-point.
            ValueError: if a shape does not fit the layout.
        """
        with tf.name_scope(name or self.name):
            x = self._input(I)
            blocks = tf.cast(shaped(_OP, "W", W, self.w_shape), x.dtype)
            if gate is not None:
                gate = flat(_OP, "gate", gate, self.blocks, wide_dtype(x))
                gate = gate if gate_grad else tf.stop_gradient(gate)
            # By default blocks that are gated off go on learning, so pruning can bring them back.
            if gate is not None and not (gate_grad or dw_gated):
                return self._with_plain_gradient(x, blocks, gate)
            if gate is None and self._convolves(x):
                return self._with_plain_gradient(x, blocks, gate)
            return self._product(x, blocks, gate)

    matmul = __call__

    def _input(self, I: Any) -> tf.Tensor:
        """Checks `I`, with a message of its own if the features are at the wrong end."""
        x = Arguments(_OP).data("I", I)
        right_axis, wrong_axis = (-1, 0) if self.axis else (0, -1)
        if x.shape.rank:
            shape = sizes(x)
            if shape[right_axis] not in (None, self.C) and shape[wrong_axis] == self.C:
                here, there = ("last", "first") if self.axis else ("first", "last")
                raise ValueError(
                    f"{_OP}: with feature_axis={self.axis}, I must have its {self.C} features "
                    f"{here}, but its shape {shape} has them {there}. Pass "
                    f"feature_axis={1 - self.axis} to {_OP}, or transpose I."
                )
        return with_features(_OP, "I", x, right_axis, self.C)

    def _convolves(self, x: tf.Tensor) -> bool:
        """Whether to run the product as a convolution of one tap.

        On a CPU, that takes features on axis 0 without a transposed copy.
        """
        if self.axis or x.shape.rank != 2:
            return False
        # Under XLA an unknown batch size may depend on the data, which an image's width may not.
        wide = not _internals.is_tracing_for_xla() if sizes(x)[1] is None else sizes(x)[1] >= 8
        return wide and not tf.config.get_visible_devices("GPU")

    def _rows(self, x: tf.Tensor) -> tf.Tensor:
        """`x` with its features on the last axis."""
        return x if self.axis else tf.transpose(x, [*range(1, x.shape.rank), 0])

    def _product(self, x: tf.Tensor, blocks: tf.Tensor, gate: Any, back: bool = False) -> tf.Tensor:
        if gate is None and self._convolves(x):
            options: Any = {"padding": "same", "data_format": "channels_first"}
            y = (conv_transpose if back else conv)(x[None], blocks[None], self._stored, **options)
            return tf.squeeze(y, 0)
        y = matmul(self._rows(x), blocks, self._stored, gate=gate, transpose=back)
        return y if self.axis else tf.transpose(y, np.roll(range(x.shape.rank), 1))

    def _with_plain_gradient(self, x: tf.Tensor, blocks: tf.Tensor, gate: Any) -> tf.Tensor:
        """The product, whose blocks get the ungated gradient, from `sampled_matmul`."""

        def product(x: tf.Tensor, blocks: tf.Tensor) -> Any:
            y = self._product(x, blocks, gate)
            shape = y.shape

            def backward(dy: Any) -> Any:
                dy = tf.ensure_shape(dy, shape)
                dblocks = sampled_matmul(self._rows(x), self._rows(dy), self._stored)
                return self._product(dy, blocks, gate, back=True), dblocks

            return y, backward

        return tf.custom_gradient(product)(x, blocks)

    def l2_normalize(
        self, W: Any, gain: Any = None, epsilon: float = 1e-12, dtype: Any = tf.float32
    ) -> tf.Tensor:
        """Scales the weights of each output feature to a norm of `gain`.

        Args:
            W: the weights, of shape `w_shape`.
            gain: one value for each of the `K` output features; by default 1.
            epsilon: the least value of a feature's sum of squares.
            dtype: the dtype of the result.

        Returns:
            `gain * W / sqrt(max(sum(W**2), epsilon))`, of shape `w_shape`.

        Raises:
            TypeError: if `W` or `gain` is not floating-point.
            ValueError: if `W` or `gain` has the wrong size.
        """
        blocks = widen(shaped(_OP, "W", W, self.w_shape))
        gain = None if gain is None else flat(_OP, "gain", gain, self.K, blocks.dtype)
        return tf.cast(l2_normalize(blocks, self._stored, gain, epsilon=epsilon), dtype)

    def identity_init(self, scale: float = 1.0) -> Initializer:
        """Returns an initialiser of the weights that puts the identity on the diagonal.

        A block `(c, k)` is `scale` times the identity if `c % KB == k % CB`, and otherwise zero.
        """
        c, k = self._coords.T
        scales = np.where(c % self.KB == k % self.CB, scale, 0.0)
        return _initializer(self.w_shape, lambda: scales[:, None, None] * np.eye(self.bsize))

    def ortho_init(self) -> Initializer:
        """Returns an initialiser of orthonormal weights, drawn from NumPy's global generator.

        The stacked blocks of each output block have orthonormal columns. If every block is present,
        the matrix is orthonormal as a whole.
        """

        def make() -> NDArray[np.float64]:
            size, (c, k) = self.bsize, self._coords.T
            if self.blocks == self.CB * self.KB:
                return _orthonormal(self.C, self.K).reshape(self.CB, size, self.KB, size)[c, :, k]
            blocks = np.empty(self.w_shape)
            for column in np.unique(k):
                (members,) = np.nonzero(k == column)
                blocks[members] = _orthonormal(len(members) * size, size).reshape(-1, size, size)
            return blocks

        return _initializer(self.w_shape, make)

    def checker_init(self) -> Initializer:
        """Returns an initialiser of a gate in the pattern of a chessboard.

        The gate is 1 where the input block and the output block have equal parity, and 0 elsewhere.
        """
        return _initializer(self.g_shape, lambda: self._coords.sum(1) % 2 == 0)

    def prune(self, param: Any, gate: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        """Drops the blocks whose gate is zero, and clears them in `layout`.

        This object goes on taking the old weights. One that is made from `layout`, or that is
        pickled now and loaded again, takes the new ones.

        Args:
            param: the values of the weights, of shape `w_shape`.
            gate: the values of the gate, of shape `g_shape`.

        Returns:
            The blocks that remain and a gate of ones for them, as NumPy arrays.

        Raises:
            ValueError: if `param` or `gate` has the wrong shape.
        """
        param, gate = np.asarray(param), np.asarray(gate)
        if (param.shape, gate.shape) != (self.w_shape, self.g_shape):
            raise ValueError(
                f"{_OP}.prune: param and gate must have shapes {self.w_shape} and {self.g_shape}, "
                f"got {param.shape} and {gate.shape}"
            )
        kept = gate != 0
        self.layout[tuple(self._coords.T)] = kept
        return param[kept], np.ones(kept.sum(), gate.dtype)

    def to_native(self, W: Any) -> tuple[BlockLayout, tf.Tensor]:
        """Converts the weights for `bs.matmul`, which takes features on the last axis.

        Args:
            W: the weights. A gate may be given in their place, and is reordered in the same way.

        Returns:
            `(layout, blocks)` for `bs.matmul(x, blocks, layout)`, in the native order of blocks.

        Raises:
            TypeError: if `W` is not floating-point.
            ValueError: if the first axis of `W` does not have one entry for each block.
        """
        values = with_features(_OP, "W", W, 0, self.blocks)
        # On axis 0 the gradient of a gather would be sparse.
        return self._native, tf.gather(values[None], self._places, axis=1)[0]


def group_param_grads(grad: Any, group_size: int = 8) -> Any:
    """Returns its argument unchanged.

    In the old library this call rewrote the graph, and changed no value.

    Args:
        grad: the gradient of some weights.
        group_size: is accepted and ignored.

    Returns:
        `grad` itself.

    Examples:
        >>> grad = tf.ones([2])
        >>> bs.compat.group_param_grads(grad) is grad
        True
    """
    return grad
