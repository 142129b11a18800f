"""`ResidualNormalization`: `fused_norm` as a Keras layer, with its weights and its dropout seed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._remat import repeating_dropout
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layers._weight_options import WeightOptions
from tf_blocksparse.ops._norms import fused_norm

_OP_OPTIONS = ("kind", "axis", "epsilon", "gamma_offset", "groups", "activation", "save")
_LAYER_OPTIONS = ("center", "scale", "use_bias", "dropout", "seed")


def _first_shape(shapes: Sequence[Any]) -> tuple[Any, ...]:
    """The shape of `x`, from its own or from those of the pair `(x, residual)`."""
    paired = len(shapes) > 0 and isinstance(shapes[0], tuple | list | tf.TensorShape)
    return tuple(shapes[0] if paired else shapes)


def _as_dense(x: Any) -> Any:
    return keras.KerasTensor(x.shape, x.dtype) if isinstance(x, keras.KerasTensor) else x


@serializable
class ResidualNormalization(WeightOptions):
    """Adds to a residual stream and normalises it in one pass: `y, total = layer(x, residual)`.

    `total = dropout(x + bias) + residual`, and `y` is its norm. The inputs may also come as one
    pair, and `residual` may be left out, as at the start of a stack. A float32 residual stays
    float32 under a 16-bit policy. Both outputs carry the Keras mask of `x`.

    Args:
        kind: `"layer"` or `"rms"`.
        axis: the axis, or list of axes, to normalise over.
        epsilon: by default 1e-5 for `"layer"` and 1e-6 for `"rms"`.
        center: whether to learn `beta`; by default a layer norm does and an RMS norm does not.
        scale: whether to learn `gamma`, which starts at `1 - gamma_offset`.
        use_bias: whether to learn `bias`.
        dropout: the rate, applied in training only.
        seed: seeds the dropout.
        gamma_offset: the gain is `gamma + gamma_offset`.
        groups: normalises this many equal slices of the axes separately.
        activation: None or `"relu"`.
        save: what the gradient is computed from, as in `fused_norm`.
        **kwargs: `gamma_`, `beta_` and `bias_` initialisers, regularisers and constraints, and
            `Layer`'s arguments.

    Raises:
        ValueError: if `kind` or `dropout` is out of range, or an axis has an unknown size.

    Examples:
        >>> layer = bs.layers.ResidualNormalization("rms", epsilon=0.0)
        >>> y, total = layer(tf.constant([[0.0, 3.0]]), tf.constant([[1.0, 4.0]]))
        >>> y.numpy(), total.numpy()
        (array([[0.2, 1.4]], dtype=float32), array([[1., 7.]], dtype=float32))
    """

    def __init__(
        self,
        kind: str,
        *,
        axis: int | Sequence[int] = -1,
        epsilon: float | None = None,
        center: bool | None = None,
        scale: bool = True,
        use_bias: bool = False,
        dropout: float = 0.0,
        seed: int | None = None,
        gamma_offset: float = 0.0,
        groups: int = 1,
        activation: str | None = None,
        save: str = "input",
        **kwargs: Any,
    ) -> None:
        if kind not in ("layer", "rms"):
            raise ValueError(f"ResidualNormalization: kind must be 'layer' or 'rms', got {kind!r}")
        if not 0 <= dropout < 1:
            raise ValueError(f"ResidualNormalization: dropout must be in [0, 1), got {dropout}")
        kwargs.setdefault("gamma_initializer", keras.initializers.Constant(1.0 - gamma_offset))
        super().__init__(("gamma", "beta", "bias"), **kwargs)
        self.kind = kind
        self.axis = axis
        self.epsilon = epsilon
        self.center = kind == "layer" if center is None else center
        self.scale = scale
        self.use_bias = use_bias
        self.dropout = dropout
        self.seed = seed
        self.gamma_offset = gamma_offset
        self.groups = groups
        self.activation, self._is_relu = activation, activation == "relu"
        self.save = save
        self.seed_generator = keras.random.SeedGenerator(seed) if dropout else None
        self.supports_masking = True
        self.autocast = False  # Keras would round a float32 residual to the policy's dtype

    def build(self, input_shape: Sequence[Any]) -> None:
        shape = _first_shape(input_shape)
        axes = tf.nest.flatten(self.axis)
        if not all(-len(shape) <= axis < len(shape) and shape[axis] is not None for axis in axes):
            raise ValueError(
                f"ResidualNormalization: axis must name axes of known size in x, got {self.axis} "
                f"for shape {shape}"
            )
        sizes = tuple(shape[axis] for axis in sorted(axis % len(shape) for axis in axes))
        self.gamma = self._add("gamma", sizes, autocast=False) if self.scale else None
        self.beta = self._add("beta", sizes, autocast=False) if self.center else None
        self.bias = self._add("bias", sizes, autocast=False) if self.use_bias else None
        # With save="output" the gradient recovers the input from the output. That fails where the
        # gain is zero, so a layer whose gain starts at zero saves its input after all.
        self._starts_without_gain = False
        if self.save == "output" and self.scale:
            with tf.init_scope():
                gain = self.gamma_initializer(sizes, dtype="float32") + self.gamma_offset
                self._starts_without_gain = not tf.reduce_all(gain != 0)

    def call(
        self, x: Any, residual: Any = None, training: bool | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(x, tuple | list):
            if len(x) != 2 or residual is not None:
                count = len(x) if residual is None else len(x) + 1
                raise ValueError(
                    "ResidualNormalization takes x and residual, or one pair of them, got "
                    f"{count} inputs"
                )
            x, residual = x
        x = tf.cast(x, self.compute_dtype)
        if residual is not None:
            residual = tf.convert_to_tensor(residual)
            if not (residual.dtype == tf.float32 and x.dtype.size == 2):
                residual = tf.cast(residual, x.dtype)
        options = {name: getattr(self, name) for name in _OP_OPTIONS}
        if self._is_relu:  # `RematScope("activations")` replaces the attribute with a function.
            options["activation"] = "relu"
        if self._starts_without_gain:
            options["save"] = "input"
        if training and self.seed_generator is not None:
            options.update(dropout=self.dropout, seed=self.seed_generator.next())
        result = fused_norm(x, self.gamma, self.beta, bias=self.bias, residual=residual, **options)
        return result.y, x if result.total is None else result.total

    def rematerialized_call(self, layer_call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        repeating = repeating_dropout(layer_call, self.seed_generator)
        return super().rematerialized_call(repeating, *args, **kwargs)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> tuple[Any, Any]:
        return _first_shape(input_shape), _first_shape(input_shape)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        # Keras takes a symbolic `x * 2.0` to be sparse, though its value is dense.
        args, kwargs = keras.tree.map_structure(_as_dense, (args, kwargs))
        # Tracing `call` finds the dtype of `total`, and lets the op check its options.
        return keras.Operation.compute_output_spec(self, *args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> list[Any]:
        return [tf.nest.flatten(previous_mask)[0]] * 2

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in _OP_OPTIONS + _LAYER_OPTIONS}
        return {**super().get_config(), **own}
