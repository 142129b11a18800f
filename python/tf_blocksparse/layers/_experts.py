"""`MixtureOfExperts`: a router, and feed-forward experts that run as grouped products."""

from __future__ import annotations

import copy
import random
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_blocksparse.layers._base import fused_name
from tf_blocksparse.layers._saving import serializable
from tf_blocksparse.layers._weight_options import WeightOptions
from tf_blocksparse.layouts._geometry import integer
from tf_blocksparse.ops._matmul import grouped_matmul
from tf_blocksparse.ops._routing import Routing

_LABEL = "MixtureOfExperts"
# A copy of one of these can be given another seed. That need not hold for any other initialiser.
_RANDOM_INITIALIZERS = (
    keras.initializers.Orthogonal,
    keras.initializers.RandomNormal,
    keras.initializers.RandomUniform,
    keras.initializers.TruncatedNormal,
    keras.initializers.VarianceScaling,
)


def _with_own_seed(initializer: Any, weight_name: str, expert: int) -> Any:
    """A copy for one matrix. With an integer seed, an initialiser repeats itself in every call."""
    if not isinstance(initializer.seed, int):
        return initializer
    own = copy.copy(initializer)
    own.seed = random.Random(f"{initializer.seed} {weight_name} {expert}").getrandbits(31)
    return own


def _seen_tokens(inputs: tf.Tensor, mask: Any) -> tf.Tensor:
    """`[tokens, 1]`: which tokens the mask keeps. It may have only the inputs' first axes."""
    seen = tf.cast(True if mask is None else mask, tf.bool)
    rank = seen.shape.rank
    if rank is not None and rank < inputs.shape.rank:
        pairs = zip(seen.shape, inputs.shape, strict=False)
        if all(own in (1, None, other) or other is None for own, other in pairs):
            seen = seen[(..., *[None] * (inputs.shape.rank - rank))]
            seen &= tf.ones_like(inputs[..., :1], tf.bool)
    return tf.reshape(seen, [-1, 1])


@serializable
class MixtureOfExperts(WeightOptions):
    """Sends each token through `top_k` feed-forward experts, and drops none.

    A router's softmax picks the experts. Their results are weighted by its probabilities, which are
    scaled to sum to one unless `top_k` is 1. The result has the input's shape.

    Args:
        num_experts: how many there are.
        hidden_units: of each expert.
        top_k: how many each token meets.
        activation: of the hidden units.
        gated: an expert is then `down(activation(gate(x)) * up(x))`, and otherwise
            `down(activation(up(x)))`.
        balance_loss: the weight of a loss that evens out the experts' loads. It is added in
            training, is `top_k` when they are even, and leaves masked tokens out.
        **kwargs: `kernel_` and `router_` initialisers, regularisers and constraints, and `Layer`'s
            arguments.

    Attributes:
        router: `[width, num_experts]`.
        gate: `[num_experts, width, hidden_units]`, or None unless `gated`.
        up: `[num_experts, width, hidden_units]`.
        down: `[num_experts, hidden_units, width]`.

    Raises:
        ValueError: if `top_k` is above `num_experts`, or another argument is out of range.

    Examples:
        >>> layer = bs.layers.MixtureOfExperts(num_experts=8, hidden_units=32)
        >>> layer(tf.ones((2, 10, 16))).shape
        TensorShape([2, 10, 16])
    """

    def __init__(
        self,
        num_experts: int,
        hidden_units: int,
        top_k: int = 2,
        *,
        activation: str | Callable[[Any], Any] | None = "silu",
        gated: bool = True,
        balance_loss: float = 0.01,
        **kwargs: Any,
    ) -> None:
        for name in "kernel_initializer", "router_initializer":
            kwargs.setdefault(name, "glorot_uniform")
        super().__init__(("kernel", "router"), **kwargs)
        self.num_experts = integer("num_experts", num_experts, 1, owner=_LABEL)
        self.hidden_units = integer("hidden_units", hidden_units, 1, owner=_LABEL)
        self.top_k = integer("top_k", top_k, 1, self.num_experts, _LABEL)
        if not 0 <= balance_loss < float("inf"):
            raise ValueError(f"{_LABEL}: balance_loss must be 0 or more, got {balance_loss}")
        self._is_gelu_tanh = activation == "gelu_tanh"  # Keras has no name for it
        self.activation: Any = (
            activation if self._is_gelu_tanh else keras.activations.get(activation)
        )
        self.gated = bool(gated)
        self.balance_loss = float(balance_loss)
        self.supports_masking = True

    def build(self, input_shape: Sequence[Any]) -> None:
        if not (width := input_shape[-1]):
            raise ValueError(f"{_LABEL} needs a known number of input features, got {width}")
        self.router = self._add("router", (width, self.num_experts), autocast=False)
        self.gate = self._experts("gate", width, self.hidden_units) if self.gated else None
        self.up = self._experts("up", width, self.hidden_units)
        self.down = self._experts("down", self.hidden_units, width)
        self.input_spec = keras.InputSpec(min_ndim=1, axes={-1: width})

    def _experts(self, name: str, inputs: int, outputs: int) -> Any:
        def initialize(shape: Sequence[int], dtype: str) -> tf.Tensor:
            given = self.kernel_initializer
            if not isinstance(given, _RANDOM_INITIALIZERS):
                return given(shape, dtype=dtype)
            # One matrix at a time, or Keras would count the experts into the fans.
            own = (_with_own_seed(given, name, expert) for expert in range(self.num_experts))
            return tf.stack([each(shape[1:], dtype=dtype) for each in own])

        return self.add_weight(
            (self.num_experts, inputs, outputs),
            initialize,
            name=name,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def call(self, inputs: Any, mask: Any = None, training: bool | None = None) -> tf.Tensor:
        inputs = tf.cast(inputs, self.compute_dtype)
        x = tf.reshape(inputs, [-1, self.router.shape[0]])
        # In 16 bits, many experts would tie.
        wide = tf.float64 if x.dtype == tf.float64 else tf.float32
        probabilities = tf.nn.softmax(tf.cast(x, wide) @ tf.cast(self.router, wide))
        _, experts = tf.math.top_k(tf.stop_gradient(probabilities), self.top_k)
        shares = tf.gather(probabilities, experts, batch_dims=1)
        if self.top_k > 1:  # a lone share of 1 would give the router no gradient
            shares /= tf.reduce_sum(shares, -1, keepdims=True)
        routing = Routing(experts, self.num_experts)
        if training and self.balance_loss:
            seen = _seen_tokens(inputs, mask)
            self.add_loss(self.balance_loss * self._imbalance(probabilities, experts, seen))

        rows, sizes = routing.dispatch(x), routing.sizes
        fused = "gelu_tanh" if self._is_gelu_tanh else fused_name(self.activation)
        first = self.gate if self.gated else self.up
        hidden = grouped_matmul(rows, first, sizes, activation=fused or None)
        if fused is False:
            hidden = self.activation(hidden)
        if self.gated:
            hidden *= grouped_matmul(rows, self.up, sizes)
        y = routing.combine(grouped_matmul(hidden, self.down, sizes), shares)
        y = tf.reshape(y, tf.shape(inputs))
        y.set_shape(inputs.shape)  # `tf.ensure_shape` fails in forward mode inside a graph.
        return y

    def _imbalance(
        self, probabilities: tf.Tensor, experts: tf.Tensor, seen: tf.Tensor
    ) -> tf.Tensor:
        """Switch Transformer's loss: each expert's mean probability times its share of tokens."""
        tokens = tf.maximum(tf.reduce_sum(tf.cast(seen, probabilities.dtype)), 1)
        ones = tf.broadcast_to(tf.cast(seen, tf.int32), tf.shape(experts))
        loads = tf.cast(tf.math.unsorted_segment_sum(ones, experts, self.num_experts), tokens.dtype)
        totals = tf.reduce_sum(tf.where(seen, probabilities, tf.zeros([], tokens.dtype)), 0)
        return self.num_experts * tf.reduce_sum(loads * totals) / tokens**2

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        names = "num_experts", "hidden_units", "top_k", "gated", "balance_loss"
        activation = self.activation
        if not self._is_gelu_tanh:
            activation = keras.activations.serialize(activation)
        own = {name: getattr(self, name) for name in names}
        return {**super().get_config(), **own, "activation": activation}
