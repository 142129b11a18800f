"""What every layer with a block-sparse kernel shares.

Such a layer is a subclass of Keras's own. When Keras's `build` asks for the kernel, it gets a
`DenseKernel`: a view that reads as the dense kernel, while only its `Blocks` variable is stored.
"""

from __future__ import annotations

from typing import Any, ClassVar, Literal

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.layers import _kernel_options as options
from tf_blocksparse.layers._blocks import Blocks, SavedLayout
from tf_blocksparse.layers._dense_kernel import DenseKernel, read, scope_of, variable_of
from tf_blocksparse.layers._drawing import DEFAULT_SIDE, draw_layout
from tf_blocksparse.layers._packing import Layout, Packing
from tf_blocksparse.layers._product import product_of, to_matrix_shape
from tf_blocksparse.layers._weight_options import require_tensorflow
from tf_blocksparse.layouts import BlockLayout
from tf_blocksparse.layouts._geometry import BlockSize, Pair, block_pair, fraction

_FUSED_ACTIVATIONS = {
    None: None,
    keras.activations.linear: None,
    keras.activations.relu: "relu",
    keras.activations.gelu: "gelu",
    keras.activations.silu: "silu",
}
# In weight files, beside Keras's "0" for the kernel and "1" for the bias.
_LAYOUT_KEY, _SCALES_KEY, _ALPHA_KEY = "layout", "kernel_scale", "lora_alpha"
_LEARNED_KEY = "layout_is_learned"  # in a config
_ADAPTERS = ("lora_kernel_a", "lora_kernel_b")


def fused_name(activation: Any) -> str | Literal[False] | None:
    """What the ops call one of Keras's activations, or False if they lack it."""
    return next((name for known, name in _FUSED_ACTIVATIONS.items() if known is activation), False)


class BlockSparseLayer(_internals.HoldsCheckedText, keras.layers.Layer):  # type: ignore[misc]
    """A mixin that stores a Keras layer's kernel as blocks. It comes first among the bases.

    Keras's class keeps its arguments, `build`, `kernel` and `enable_lora`. A subclass defines
    `_multiply`, and `_through_adapters` if Keras's class has LoRA.
    """

    _LAYOUTS: ClassVar[tuple[type, ...]] = (BlockLayout,)
    _TRANSPOSED: ClassVar[bool] = False  # whether the data enters by the layout's outputs

    # Defaults for a layer that was made as Keras's and converted, and so never ran this `__init__`.
    density: float | None = None
    seed = 0
    _given_block_size: Pair | None = None
    _starts_learned = False  # whether training had changed the layout that its config gave
    _has_loaded_adapters = False
    _refusal: str | None = None  # why the weights that were last given could not be loaded

    def __init__(
        self,
        *args: Any,
        layout: Layout | None = None,
        density: float | None = None,
        block_size: BlockSize | None = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        require_tensorflow(self)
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
        self._given_block_size = None if block_size is None else block_pair(block_size)
        # Never drawn from a global generator: workers that were seeded apart must still agree.
        self.seed = int(seed or 0)

    @property
    def layout(self) -> Layout | None:
        """The kernel's layout; with `density`, `None` until the layer is built."""
        kernel = self._dense_kernel if self.built else None
        # Training and loading change the layout through the variable.
        return kernel.blocks.packing.layout if isinstance(kernel, DenseKernel) else self._layout

    @property
    def block_size(self) -> Pair | None:
        return getattr(self.layout, "block_size", self._given_block_size)

    @property
    def blocks(self) -> Blocks:
        """The variable that holds the kernel: `[*taps, *layout.weight_shape]`."""
        blocks: Blocks = self._dense_kernel.blocks
        return blocks

    @property
    def _dense_kernel(self) -> Any:
        return _internals.stored_kernel(self)

    @property
    def weights(self) -> list[Any]:
        return self._as_read(super().weights)

    @property
    def variables(self) -> list[Any]:
        return self._as_read(super().variables)

    def _as_read(self, weights: list[Any]) -> list[Any]:
        """Inside a `call`, puts the dense kernel in the place of the blocks.

        Code that reads `weights[0]` there computes with it, and expects Keras's shape.
        """
        if not (self.built and _internals.is_inside_call()):
            return weights
        return [self._dense_kernel if weight is self.blocks else weight for weight in weights]

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's `build` asks for the dense kernel, and gets a view of the blocks."""
        if kwargs.get("name") != "kernel":
            return super().add_weight(*args, **kwargs)
        packing = self._packing(tuple(kwargs["shape"]))
        initializer = options.sparse_initializer(self.kernel_initializer, packing, self._TRANSPOSED)
        kernel = self._make_kernel(
            packing, initializer, kwargs["regularizer"], kwargs["constraint"]
        )
        _internals.add_weight(self, kernel.blocks)
        return kernel

    def _store_as(self, layout: Layout) -> None:
        """Keeps what `layout` holds of the kernel, which may still be Keras's variable."""
        self._layout = layout
        if not self.built:
            return
        old = self._dense_kernel
        packing = self._packing(tuple(old.shape))

        def initialize(shape: Any, dtype: str) -> tf.Tensor:
            return packing.pack(read(old, shape, dtype))

        with scope_of(old):
            kernel = self._make_kernel(packing, initialize, old.regularizer, old.constraint)
        kernel.trainable = old.trainable
        _internals.replace_kernel(self, variable_of(old), kernel.blocks, kernel)

    def _packing(self, kernel_shape: tuple[int, ...]) -> Packing:
        """How a kernel of this shape is stored. With `density`, this draws the layout."""
        label = f"{type(self).__name__} '{self.name}'"
        if None in kernel_shape:
            raise ValueError(f"{label} needs a known number of input features, got None")
        shape = to_matrix_shape(self, kernel_shape)
        if self.density is not None and (self._layout is None or self._layout.shape != shape):
            size = self._given_block_size
            self._layout = draw_layout(label, shape, size, self.density, self.seed)
        layout = self._layout
        assert layout is not None
        if layout.shape != shape:
            raise ValueError(f"{label} needs a layout of shape {shape}, got {layout.shape}")
        return Packing(layout, kernel_shape, product_of(self))

    def _make_kernel(
        self, packing: Packing, initializer: Any, regularizer: Any, constraint: Any
    ) -> DenseKernel:
        blocks = Blocks(initializer, packing, self.variable_dtype)
        blocks.saved_layout = SavedLayout(packing.layout, self._starts_learned)
        blocks.regularizer = options.sparse_regularizer(regularizer, blocks)
        blocks.constraint = options.sparse_constraint(constraint, blocks)
        # Checkpoints hold these two names.
        children = {"kernel": blocks, "_layout_record": blocks.record}
        _internals.set_checkpoint_children(self, children)
        return DenseKernel(blocks, regularizer, constraint)

    def _multiply(self, x: tf.Tensor, bias: Any, activation: str | None) -> tf.Tensor:
        raise NotImplementedError

    def _through_adapters(self, x: tf.Tensor, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        """What the kernel `a @ b` gives, without forming it."""
        raise NotImplementedError

    def _apply(self, inputs: Any) -> tf.Tensor:
        """The whole layer: the product, the bias, any LoRA adapters and the activation."""
        x = tf.cast(keras.ops.convert_to_tensor(inputs, sparse=False), self.compute_dtype)
        with _internals.without_autocast():  # the ops add it before they round
            bias = None if self.bias is None else self.bias.value
        fused = fused_name(self.activation)
        if fused is not False and not self.lora_enabled:
            return self._multiply(x, bias, fused)
        y = self._multiply(x, bias, None)
        if self.lora_enabled:
            a, b = (tf.cast(getattr(self, name), x.dtype) for name in _ADAPTERS)
            y += self._through_adapters(x, a, b * (self.lora_alpha / self.lora_rank))
        return y if self.activation is None else self.activation(y)

    def get_config(self) -> dict[str, Any]:
        is_learned = self.blocks.saved_layout.is_learned if self.built else self._starts_learned
        return {
            **super().get_config(),
            **({_LEARNED_KEY: True} if is_learned else {}),
            "layout": keras.saving.serialize_keras_object(self.layout),
            "density": self.density,
            "block_size": self._given_block_size and list(self._given_block_size),
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        layout, is_learned = config.get("layout"), config.pop(_LEARNED_KEY, False)
        if isinstance(layout, dict):
            layout = keras.saving.deserialize_keras_object(layout)
        drawn = config.get("density") is not None
        layer = super().from_config({**config, "layout": None if drawn else layout})
        layer._layout, layer._starts_learned = layout, is_learned
        return layer

    def save_own_variables(self, store: Any) -> None:
        if not self.built:
            return
        store["0"] = self.blocks
        if self.bias is not None:
            store["1"] = self.bias
        if self.quantization_mode:
            store[_SCALES_KEY] = self.kernel_scale
        store[_LAYOUT_KEY] = np.frombuffer(self.blocks.saved_layout.text().encode(), np.uint8)
        if self.lora_enabled:  # Keras merges them into the kernel, which would fill it
            store[_ALPHA_KEY] = np.array([self.lora_alpha], np.float64)
            for name in _ADAPTERS:
                store[name] = getattr(self, name)

    def load_own_variables(self, store: Any) -> None:
        keys = set(store.keys())
        if self.built and keys:
            self._refusal = None
            try:
                self._load(store, keys)
            except ValueError as error:
                self._refusal = str(error)
                raise
        elif self._refusal:  # Keras 3.15 tries again with nothing, and reports only that
            raise ValueError(self._refusal)
        else:  # Keras raises its own errors for an unbuilt layer or missing weights
            keras.layers.Layer.load_own_variables(self, store)

    def _check_saved_keys(self, keys: set[str]) -> None:
        if _LAYOUT_KEY not in keys:
            raise ValueError(f"Layer '{self.name}' was given weights that name no layout.")
        if ("1" in keys) != (self.bias is not None):
            raise ValueError(f"Layer '{self.name}' and its saved weights differ in having a bias.")
        if (_SCALES_KEY in keys) != bool(self.quantization_mode):
            raise ValueError(
                f"Layer '{self.name}' and its saved weights differ in being quantised. Quantise a "
                "model before loading quantised weights, and after loading others."
            )

    def _load(self, store: Any, keys: set[str]) -> None:
        self._check_saved_keys(keys)
        saved = SavedLayout.read(np.asarray(store[_LAYOUT_KEY]).tobytes())
        if saved.layout != self.layout and saved.layout == self._format1_layout():
            self._store_as(saved.layout)
        self.blocks.load_layout(saved, store["0"].shape)
        self.blocks.assign(store["0"])
        if self.bias is not None:
            self.bias.assign(store["1"])
        if self.quantization_mode:
            self.kernel_scale.assign(store[_SCALES_KEY])
        if _ALPHA_KEY in keys:
            self.restore_lora(store[_ADAPTERS[1]].shape[0], float(store[_ALPHA_KEY][0]))
            for name in _ADAPTERS:
                getattr(self, name).assign(store[name])
        elif self.lora_enabled:
            self.lora_kernel_b.assign(tf.zeros(self.lora_kernel_b.shape))

    def _format1_layout(self) -> Layout | None:
        """The layout that these arguments drew in saved format 1, or None if that does not apply.

        Blocks were then always 32 wide by default, even where that left a feature without a weight.
        """
        if self.density is None or self._given_block_size is not None or self.quantization_mode:
            return None
        if self.blocks.saved_layout.is_learned:  # then it takes any layout, in its own variable
            return None
        shape = self.blocks.packing.layout.shape
        return BlockLayout.random(shape, DEFAULT_SIDE, self.density, self.seed)


class WithLora(BlockSparseLayer):
    """Restores LoRA adapters from a file.

    Keras saves its layers with the adapters merged into the kernel. That would fill in a sparse
    kernel, so these layers save the adapters separately.
    """

    lora_rank: Any

    def restore_lora(self, rank: int, alpha: float) -> None:
        if self.built and not self.lora_enabled:
            self.enable_lora(rank, alpha)
            self._has_loaded_adapters = True
        elif self.built and rank != self.lora_rank:
            raise ValueError(
                f"Layer '{self.name}' has LoRA of rank {self.lora_rank}, but these weights were "
                f"saved with rank {rank}."
            )
        self.lora_rank, self.lora_alpha = rank, alpha

    def enable_lora(self, rank: int, *args: Any, **kwargs: Any) -> None:
        """As Keras's. Adapters of this rank that came from a file go on training."""
        if self._has_loaded_adapters and rank == self.lora_rank:
            self._has_loaded_adapters = False
            self.blocks.trainable = False
        else:
            super().enable_lora(rank, *args, **kwargs)
