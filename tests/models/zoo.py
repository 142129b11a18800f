"""Small models of each kind. A new process imports this to load them."""

import keras
import numpy as np
from keras import layers

from layers.checks import normal

WIDTH, BLOCK = 32, 8


@keras.saving.register_keras_serializable("zoo")
class Block(layers.Layer):
    """Makes some children at once, and some when it is built."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.norms = [layers.LayerNormalization(), layers.RMSNormalization()]
        # As keras-hub names it, with the prefix of TensorFlow's own attributes.
        self._self_attention = layers.MultiHeadAttention(2, 16)

    def build(self, shape):
        self.parts = {"up": layers.Dense(64, "gelu"), "down": layers.Dense(WIDTH)}
        for layer in (*self.norms, self.parts["up"]):
            layer.build(shape)
        self.parts["down"].build((*shape[:-1], 64))
        self._self_attention.build(shape, shape)

    def call(self, x):
        y = self.norms[0](x)
        x = x + self._self_attention(y, y)
        return x + self.parts["down"](self.parts["up"](self.norms[1](x)))


@keras.saving.register_keras_serializable("zoo")
class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Block(), Block()]
        self.head = keras.Sequential([layers.LayerNormalization(), layers.Dense(WIDTH)])

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def sequential():
    return keras.Sequential(
        [
            layers.Conv1D(WIDTH, 3, padding="causal", activation="relu"),
            layers.LayerNormalization(),
            layers.Dense(WIDTH, "tanh"),
        ]
    )


def functional():
    x = keras.Input((5, WIDTH))
    shared = layers.Dense(WIDTH, name="shared")
    return keras.Model(x, shared(Block()(shared(x))))


# With how many norm and attention layers, and how many layers that have a kernel.
MODELS = {
    "sequential": (sequential, 1, 2),
    "functional": (functional, 3, 7),
    "subclassed": (Subclassed, 7, 13),
}
X = normal(4, 5, WIDTH)


def built(name):
    keras.utils.set_random_seed(0)
    model = MODELS[name][0]()
    model(X)
    for seed, weight in enumerate(model.weights):
        weight.assign_add(0.1 * normal(*weight.shape, seed=seed))
    return model


def all_layers(model, kind=keras.Layer):
    return [layer for layer in model._flatten_layers() if isinstance(layer, kind)]


def ours(model):
    return [x for x in all_layers(model) if type(x).__module__.startswith("tf_blocksparse")]


def as_matrix(layer):
    """The kernel as `[taps, inputs, outputs]`."""
    kernel = layer.kernel.numpy()
    if not isinstance(layer, layers.EinsumDense):
        return kernel.reshape(-1, *kernel.shape[-2:])
    into_heads = layer.equation.endswith("abde")
    return kernel.reshape((1, len(kernel), -1) if into_heads else (1, -1, kernel.shape[-1]))


def block_norms(layer):
    matrix = as_matrix(layer).astype(np.float64)
    tiles = matrix.reshape(len(matrix), matrix.shape[1] // BLOCK, BLOCK, -1, BLOCK)
    return np.sqrt(np.square(tiles).sum((0, 2, 4)))


def with_kernels(model):
    return [layer for layer in all_layers(model) if hasattr(layer, "kernel")]


def prune_by_hand(model, density, last=()):
    """The layers in `last` keep the best block of each column first."""
    for layer in with_kernels(model):
        norms = block_norms(layer)
        if layer in last:
            norms[norms.argmax(0), range(norms.shape[1])] = np.inf
        kept = norms >= np.sort(norms, None)[-round(density * norms.size)]
        pruned = as_matrix(layer) * np.kron(kept, np.ones((BLOCK, BLOCK), np.float32))
        layer.kernel.assign(pruned.reshape(layer.kernel.shape))
    return model
