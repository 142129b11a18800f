"""A small sparse model, the callbacks that change it, and what a run is compared by."""

import keras
import numpy as np

import tf_blocksparse as bs
from layers.checks import normal

BLOCK = 8
X = normal(40, 3, 32)
Y = np.tanh(X[..., ::-1] * X)
STEPS = 10  # in an epoch

# With the density that the layers start at.
CALLBACKS = {
    "pruning": (1.0, lambda: bs.BlockPruning(0.25, begin_step=2, end_step=14, frequency=4)),
    "random": (0.5, lambda: bs.BlockRegrowth(0.6, 20, frequency=5)),
    "gradient": (0.5, lambda: bs.BlockRegrowth(0.6, 20, frequency=10, grow="gradient")),
}


def sparse_model(density, optimizer="adam", dtype=None, **options):
    keras.utils.set_random_seed(0)
    sparsity = {"density": density, "block_size": BLOCK, "dtype": dtype}
    model = keras.Sequential(
        [
            keras.Input(X.shape[1:]),
            bs.layers.BlockSparseConv1D(48, 2, padding="causal", activation="relu", **sparsity),
            bs.layers.BlockSparseDense(32, seed=1, **sparsity),
        ]
    )
    if optimizer is not None:
        model.compile(optimizer, "mse", **options)
    return model


def fit(model, *callbacks, epochs=2, **options):
    return model.fit(X, Y, 4, epochs, 0, list(callbacks), shuffle=False, **options)


def layouts(model):
    return [layer.layout for layer in model.layers]


def reaches_every_feature(layout):
    return layout.mask.any(0).all() and layout.mask.any(1).all()


def in_float64(model, x=X):
    """What `sparse_model` computes."""
    conv, dense = (
        [np.float64(w) for w in (x.kernel.numpy(), x.bias.numpy())] for x in model.layers
    )
    earlier = np.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]
    return np.maximum(earlier @ conv[0][0] + x @ conv[0][1] + conv[1], 0) @ dense[0] + dense[1]


def assert_same_run(model, expected, tolerance=1e-5):
    assert layouts(model) == layouts(expected)
    for ours, theirs in zip(model.get_weights(), expected.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
