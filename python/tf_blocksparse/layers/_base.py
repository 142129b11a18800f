"""What every layer with a block-sparse kernel shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.layers._kernel import Layout, sparse_constraint, sparse_initializer
from tf_blocksparse.layers._saving import LayoutRecord
from tf_blocksparse.layers._weight_options import WeightOptions
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize, Pair, block_pair, fraction

_FUSED_ACTIVATIONS = {
    keras.activations.linear: None,
    keras.activations.relu: "relu",
    keras.activations.gelu: "gelu",
    keras.activations.silu: "silu",
}
_LAYOUT_KEY = "layout"  # in weight files


class BlockSparseLayer(WeightOptions):
    """A kernel of blocks, a bias and an activation.

    A subclass calls `_build_weights` from `build` and `_apply` from `call`.
    """

    _LAYOUTS: ClassVar[tuple[type, ...]] = (BlockLayout,)
    _TRANSPOSED: ClassVar[bool] = False  # whether the data enters by the layout's outputs

    def __init__(
        self,
        *,
        layout: Layout | None,
        density: float | None,
        block_size: BlockSize,
        seed: int | None,
        activation: Any,
        use_bias: bool,
        kernel_initializer: Any = "glorot_uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(("kernel", "bias"), kernel_initializer=kernel_initializer, **kwargs)
        label = type(self).__name__
        if (layout is None) == (density is None):
            got = "neither" if layout is None else "both"
            raise ValueError(f"{label} takes either layout or density, got {got}")
        if layout is not None and not isinstance(layout, self._LAYOUTS):
            kinds = " or ".join(kind.__name__ for kind in self._LAYOUTS)
            raise TypeError(f"{label}: layout must be a {kinds}, got {type(layout).__name__}")
        if not isinstance(seed, int | np.integer | None):
            raise TypeError(f"{label}: seed must be an integer, got {seed!r}")
        self._layout = layout
        self.density = None if density is None else fraction("density", density)
        self.block_size = block_pair(getattr(layout, "block_size", block_size))
        # Never drawn from a global generator: workers that were seeded apart must still agree.
        self.seed = int(seed or 0)
        self.activation = keras.activations.get(activation)
        self.use_bias = use_bias

    @property
    def layout(self) -> Layout | None:
        """The kernel's layout; with `density`, `None` until the layer is built."""
        return self._layout

    def _build_weights(self, shape: Pair, outputs: int, taps: tuple[int, ...] = ()) -> None:
        """Settles a layout of `shape`; makes a kernel `[*taps, *weight_shape]` and the bias."""
        label = f"{type(self).__name__} '{self.name}'"
        if None in shape:
            raise ValueError(f"{label} needs a known number of input features, got None")
        if self.density is not None and (self.layout is None or self.layout.shape != shape):
            self._layout = BlockLayout.random(shape, self.block_size, self.density, self.seed)
        layout = self.layout
        assert layout is not None
        if layout.shape != shape:
            raise ValueError(f"{label} needs a layout of shape {shape}, got {layout.shape}")
        # tf.train.Checkpoint finds the record by this attribute's name.
        self._layout_record = LayoutRecord(self.name, layout)
        self.kernel = self._add(
            "kernel",
            taps + layout.weight_shape,
            initializer=sparse_initializer(self.kernel_initializer, layout, self._TRANSPOSED),
            constraint=sparse_constraint(self.kernel_constraint, layout),
        )
        self.bias = self._add("bias", (outputs,), autocast=False) if self.use_bias else None

    def _apply(self, op: Callable[..., tf.Tensor], inputs: Any, **options: Any) -> tf.Tensor:
        """Runs `op` on the weights, with the activation fused into it where the op has it."""
        x = tf.cast(keras.ops.convert_to_tensor(inputs, sparse=False), self.compute_dtype)
        fused = [name for known, name in _FUSED_ACTIVATIONS.items() if known is self.activation]
        activation = fused[0] if fused else None
        y = op(x, self.kernel, self.layout, bias=self.bias, activation=activation, **options)
        return y if fused else self.activation(y)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "layout": keras.saving.serialize_keras_object(self.layout),
            "density": self.density,
            "block_size": list(self.block_size),
            "seed": self.seed,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.use_bias,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> BlockSparseLayer:
        layout = keras.saving.deserialize_keras_object(config.get("layout"))
        drawn = config.get("density") is not None
        layer = cls(**{**config, "layout": None if drawn else layout})
        layer._layout = layout
        return layer

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        if self.built:
            store[_LAYOUT_KEY] = np.frombuffer(self._layout_record.serialize().encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        keys = list(store.keys())
        if self.built and keys:
            if _LAYOUT_KEY not in keys:
                raise ValueError(f"Layer '{self.name}' was given weights that name no layout.")
            self._layout_record.deserialize(np.asarray(store[_LAYOUT_KEY]).tobytes())
        super().load_own_variables({key: store[key] for key in keys if key != _LAYOUT_KEY})

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))
        if save_type == "savedmodel":  # whose graph holds the layout, and cannot run Python
            children.pop("_layout_record", None)
        return children
