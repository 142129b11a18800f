"""Writes a new folder of fixtures: `python -m saved.write_fixtures FOLDER`, from `tests`.

Existing folders are never rewritten or removed, since they stand for what users have saved.
"""

import json
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import normal, randomize
from tf_blocksparse import compat, layers, masks
from tf_blocksparse.layouts._tiling import tile_matrix
from tf_blocksparse.ops import _windows as windows
from tf_blocksparse.ops._elementwise import elementwise
from tf_blocksparse.ops._recurrence import recurrence
from tf_blocksparse.reference._elementwise import Instruction, Kind
from tf_blocksparse.reference._windows import Window

from .parent import OwnConfig, Parent

LAYOUT = bs.BlockLayout([[1, 0], [1, 1]], (4, 5), (8, 8))
GROUPS = bs.ChannelGroups([([0, 3], [1, 2, 7]), ([3, 7, 5], [2, 0])])
WINDOW = Window((2,), (2,), (1,), ((1, 0),))
CELL = [
    Instruction(*each)
    for each in [(Kind.INPUT, 0), (Kind.PRODUCT, 4), (Kind.ADD, 0, 1), (Kind.TANH, 2)]
]
# Each instruction after the reads takes the one before it, and one of the reads.
READS = [(Kind.INPUT, 1), (Kind.SWAPPED_INPUT, 0), (Kind.CONSTANT, 0), (Kind.INPUT, 0)]
STEPS = [Kind.LEAKY_RELU, Kind.ELU, Kind.MULTIPLY, Kind.SOFTPLUS, Kind.NEGATE, Kind.ADD, Kind.ABS]
PROGRAM = [Instruction(*each) for each in READS]
PROGRAM += [Instruction(kind, 3 + index, (index + 2) % 3) for index, kind in enumerate(STEPS)]
MASK = masks.PerHead(
    [
        masks.Causal() & (masks.Window(1) | masks.Global(1) | masks.Strided(4, 2)),
        masks.Chunked(2)
        | masks.RandomBlocks(1, 2, seed=3, all_keys=True)
        | masks.Blocks(np.eye(3)[::-1], 2) & masks.FromFunction(np.not_equal, 6),
    ]
)


def model():
    """Every layer, and a converted one in a parent that makes its own children."""
    inputs = x = keras.Input([6, 8])
    for rank, options in enumerate([{"layout": GROUPS}, {"layout": LAYOUT}, {"density": 0.5}], 1):
        x = keras.layers.Reshape([*[1] * (rank - 1), 6, 8])(x)
        for suffix in ("", "Transpose"):
            kind = getattr(layers, f"BlockSparseConv{rank}D{suffix}")
            x = kind(8, 2, padding="same", block_size=4, activation="tanh", **options)(x)
    x = layers.LayerNormalization()(keras.layers.Reshape([6, 8])(x))
    y = layers.BlockSparseMultiHeadAttention(2, 4, MASK)(x, x)
    y, total = layers.ResidualNormalization("rms", use_bias=True)(y, x)
    y = layers.RMSNormalization()(layers.BlockSparseDense(8, "gelu", layout=LAYOUT)(y))
    y += layers.BlockSparseDense(8, layout=LAYOUT, name="int8")(keras.ops.sign(inputs))
    y = layers.MixtureOfExperts(3, 4)(y)
    y = layers.BlockSparseMultiHeadAttention(2, 4, masks.RandomBlocks(1, 2), num_key_value_heads=1)(
        y, y
    )
    y = keras.layers.GroupQueryAttention(4, 2, 1)(y, keras.layers.MultiHeadAttention(2, 4)(y, y))
    stock = randomize(keras.Model(inputs, Parent(name="parent")(y + total)))
    result = bs.accelerate(bs.sparsify(stock, 4, 0.5, force=True))
    result.get_layer("int8").quantize("int8")
    adapted = result.get_layer("parent").parts[1]
    adapted.enable_lora(2)
    randomize(adapted)
    return result


def masked():
    """Masks in a layer's own config, in a parent's, and beside a subclass's."""
    dense = keras.layers.Dense(8, kernel_constraint="non_neg")
    stock = randomize(keras.Sequential([keras.Input([6, 8]), dense, Parent(), OwnConfig(8)]))
    for kernel in dense.kernel, stock.layers[1].parts[1].kernel, stock.layers[2].kernel:
        kernel.value[0].assign(0 * kernel[0])
    return bs.sparsify(stock, (1, 4))


def trainable():
    """What a program builds, before training changes its layouts."""
    sparsity = {"density": 1.0, "block_size": 2}
    parts = [layers.BlockSparseConv1D(8, 2, **sparsity), layers.BlockSparseDense(8, **sparsity)]
    result = keras.Sequential([keras.Input([6, 8]), *parts])
    result.compile("adam", "mse")
    result.optimizer.build(result.trainable_variables)
    return result


def write_learned(folder, x):
    folder.mkdir()
    trained = trainable()
    trained.fit(x, x[:, 1:], verbose=0, callbacks=[bs.BlockPruning(0.5, end_step=0)])
    trained.fit(x, x[:, 1:], verbose=0, callbacks=[bs.BlockRegrowth(0.5, 100, frequency=1)])
    trained.save(folder / "model.keras")
    trained.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(trained).write(str(folder / "checkpoint"))
    (folder / "weights.pickle").write_bytes(pickle.dumps(trained.get_weights()))
    np.save(folder / "y.npy", trained(x))


class Ops(tf.Module):
    """Every op, with its gradient."""

    def __init__(self):
        self.blocks = tf.Variable(normal(*LAYOUT.weight_shape))
        self.filters = tf.Variable(normal(2, *GROUPS.weight_shape))
        self.gain = tf.Variable(normal(8))
        self.packed = [bs.prepack(normal(8, 20), quantize=kind) for kind in (None, "int8")]
        self.kernel = bs.prepack(normal(1, 3, 8, 20), quantize="int8")

    def results(self, x):
        heads = tf.reshape(x, [-1, 6, 2, 4])
        noise = {"dropout": 0.25, "seed": (1, 2)}
        morton = compat.BlocksparseMatMul([[1, 1], [1, 0]], 4, feature_axis=1)
        tiling, tiles = tile_matrix(normal(8, 20))
        expanded = {"x": x, "tiles": tf.constant(tiles), "filters": tf.constant(normal(2, 20))}
        slopes = {"expansion_slopes": tf.constant(normal(20)), "slopes": tf.fill([20], 0.1)}
        steps = tf.stop_gradient(x)  # XLA compiles no gradient of a loop of unknown length.
        recurrent = {"x": steps, "initial": steps[0][None], "constants": tf.zeros((0, 8))}
        recurrent["tiles"] = expanded["tiles"]
        return {
            "matmul": bs.matmul(x, self.blocks, LAYOUT, bias=self.gain, activation="silu"),
            "morton": morton(x, self.blocks[..., :4], self.gain[:3], gate_grad=True),
            "packed": bs.matmul(x, self.packed[0], activation="gelu_tanh"),
            # Processors quantise floats in different ways, but all take signs exactly.
            "int8": bs.matmul(tf.sign(x), self.packed[1]),
            "grouped": bs.grouped_matmul(x[0, :, :4], self.blocks, [2, 0, 3]),
            "dynamic": bs.attention(heads, heads, heads, x[0, :, :6] > 0, soft_cap=2.0),
            "sampled_matmul": bs.sampled_matmul(x, x, LAYOUT),
            "l2_normalize": bs.l2_normalize(self.blocks, LAYOUT, self.gain),
            "conv": bs.conv(x, self.filters, GROUPS, strides=2, padding="causal"),
            "packed_conv": bs.conv(tf.sign(x[:, None]), self.kernel, activation="hard_swish"),
            "depthwise": windows.depthwise_conv(
                {"x": x, "filters": normal(2, 8), "bias": self.gain}, WINDOW, "relu6"
            ),
            "expanded": windows.expanded_depthwise_conv(expanded, tiling, WINDOW, "silu", "relu"),
            "sloped": windows.expanded_depthwise_conv(
                expanded | slopes, tiling, WINDOW, "prelu", "leaky_relu"
            ),
            "concat": windows.concat([x, x[..., :3], x]),
            "group_norm": windows.group_norm(x, self.gain, tf.ones(8), 4, 1e-3, "silu"),
            "elementwise": elementwise([x, x[:, :1]], PROGRAM, self.gain[None]),
            "recurrence": recurrence(recurrent, tiling, CELL, [3, 3])["y"],
            "pool": windows.pool(x, "mean", WINDOW),
            "conv_transpose": bs.conv_transpose(x, self.filters, GROUPS, dilations=2),
            "attention": bs.attention(heads, heads, heads, MASK, **noise),
            "layer_norm": bs.layer_norm(x, self.gain, self.gain),
            "fused_norm": bs.fused_norm(x, self.gain, kind="rms", residual=x, **noise).y,
            "scale": bs.fused_norm(x, kind="rms", quantize="int8").scale,
        }

    @tf.function(input_signature=[tf.TensorSpec([None, 6, 8])], autograph=False)
    def serve(self, x):
        sources = {"dx": x, "dblocks": self.blocks, "dfilters": self.filters, "dgain": self.gain}
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = self.results(x)
            loss = tf.add_n([tf.reduce_sum(tf.sin(y)) for y in results.values()])
        return results | tape.gradient(loss, sources)


def decode(x):
    """For `optimize`, which also has an op that updates a cache."""

    def step(index, cache):
        return index + 1, keras.ops.slice_update(cache, [0, index, 0], cache[:, :1] @ normal(8, 8))

    return tf.while_loop(lambda index, _: index < 4, step, (1, x))[1]


def gated(x):
    """For `optimize`, which merges these into a product with three results."""
    first, second, third = (x @ normal(8, 16, seed=seed).astype(x.dtype.name) for seed in range(3))
    return tf.nn.relu(first) * second + third


def excited(x):
    """For `optimize`, which gives the second convolution gains and a residual."""
    first, second = (normal(3, 8, 8, seed=seed).astype(x.dtype.name) for seed in range(2))
    y = tf.nn.max_pool1d(tf.nn.conv1d(x, first, 1, "SAME"), 2, 1, "SAME")
    return x + tf.nn.conv1d(y * tf.sigmoid(tf.reduce_mean(y, 1, True)), second, 1, "SAME")


def main(folder):
    folder.mkdir()
    x, saved, ops = normal(2, 6, 8), model(), Ops()
    saved.save(folder / "model.keras")
    masked().save(folder / "masked.keras")
    saved.save_weights(folder / "model.weights.h5")
    saved.export(folder / "exported", verbose=False)
    tf.saved_model.save(ops, folder / "ops")
    bs.optimize(decode).export(folder / "optimized", [tf.TensorSpec(x.shape)])
    bs.optimize(gated).export(folder / "merged", [tf.TensorSpec(x.shape)])
    bs.optimize(excited).export(folder / "excited", [tf.TensorSpec(x.shape)])
    write_learned(folder / "learned", x)
    np.savez(folder / "values.npz", x=x, model=saved(x), **ops.serve(x))
    configs = {"layout": LAYOUT, "groups": GROUPS, "mask": MASK}
    configs = {name: value.get_config() for name, value in configs.items()}
    (folder / "configs.json").write_text(json.dumps(configs) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
