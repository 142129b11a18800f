"""`prune(speedup=)`, and the structures that go together. Only counts are checked, never times."""

import re

import numpy as np
import pytest
from keras import layers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal

from .test_prune import X, built, error, kernels, quiet, stack

IMAGES, OTHER_IMAGES = (
    normal(count, 8, 8, 4, seed=seed) @ normal(4, 32, seed=2) for seed, count in enumerate((96, 16))
)


def faster(model, data, speedup, **options):
    return bs.prune(model, data, speedup=speedup, **{"report": None} | options)


def conv(x, filters, taps=1, strides=1, activation="relu"):
    x = layers.Conv2D(filters, taps, strides, "same", use_bias=False)(x)
    return layers.Activation(activation)(layers.BatchNormalization()(x))


def head(x):
    return layers.Dense(3)(layers.GlobalAveragePooling2D()(conv(x, 32)))


def checked(pruned, x):
    """The report of `optimize`, once that has kept the pruned model's results."""
    lines = []
    assert_close(bs.optimize(pruned, report=lines.append)(x), pruned(x))
    return lines[0]


def test_weights_count_by_their_positions():
    """Two blocks are alike but for the size of their images."""

    def function(x):
        large = conv(conv(x, 128), 32)
        return head(conv(conv(layers.AveragePooling2D(8)(large), 128), 32))

    model = built(function, 16, 16, 32)
    images = np.tile(IMAGES, (1, 2, 2, 1))
    by_time, by_weights = (
        [np.mean(kernel != 0) for kernel in kernels(pruned)]
        for pruned in (faster(model, images, 1.6), quiet(model, images, 0.5))
    )
    assert by_time[0] / by_time[2] < by_weights[0] / by_weights[2]


def test_the_same_arguments_give_the_same_model_and_the_report_measures_it():
    model, lines = built(lambda x: head(conv(conv(x, 128, 3), 128, 3)), 8, 8, 32), []
    first = faster(model, IMAGES, 2, report=lines.append)
    np.testing.assert_equal(first.get_weights(), faster(model, IMAGES, 2).get_weights())
    assert re.search(r"on inputs of 32x8x8x32: \d+\.\d\dx, for 2x asked", lines[-1])
    assert 0.25 < np.mean(np.concatenate([k.ravel() != 0 for k in kernels(first)])) < 0.5


def test_too_much_is_refused_with_the_most_that_can_be_had():
    model = built(lambda x: head(conv(conv(x, 128, 3), 128, 3)), 8, 8, 32)
    with pytest.raises(ValueError, match="allows at most") as refusal:
        faster(model, IMAGES, 1000)
    most = float(re.search(r"at most ([\d.]+),", str(refusal.value))[1])
    assert most > 2
    checked(faster(model, IMAGES, most), OTHER_IMAGES)


@pytest.mark.parametrize(
    ("amount", "words"),
    [
        ({}, "one of density and speedup"),
        ({"density": 0.5, "speedup": 2}, "one of density and speedup"),
        *(({"speedup": each}, "of at least 1") for each in (0.5, np.nan, "2", True)),
    ],
)
def test_bad_amounts(amount, words):
    with pytest.raises((TypeError, ValueError), match=words):
        bs.prune(built(stack, 64), X, **amount)


def test_the_channels_of_a_depthwise_block_go_together():
    def function(x):
        y = layers.BatchNormalization()(layers.DepthwiseConv2D(3, padding="same")(conv(x, 192)))
        y = layers.Activation("silu")(y)
        gains = layers.Conv2D(32, 1, activation="relu")(
            layers.GlobalAveragePooling2D(keepdims=True)(y)
        )
        y *= layers.Conv2D(192, 1, activation="sigmoid")(gains)
        return layers.Dense(3)(layers.GlobalAveragePooling2D()(x + conv(y, 32, activation=None)))

    model = built(function, 8, 8, 32)
    pruned = quiet(model, IMAGES, 0.5)
    assert error(pruned, model, OTHER_IMAGES) < 0.02
    assert "hidden units" in checked(pruned, OTHER_IMAGES)
    graph = bs.optimize(pruned, report=None).get_concrete_function().graph
    (depthwise,) = (op for op in graph.get_operations() if op.type.endswith("DepthwiseConv"))
    assert depthwise.outputs[0].shape[-1] <= 128


def test_the_channels_of_a_residual_stream_go_together():
    def function(x):
        x = layers.MaxPooling2D(2)(conv(x, 256))
        for _ in range(2):
            x = layers.ReLU()(x + conv(conv(x, 32), 256, activation=None))
        return head(x)

    model = built(function, 8, 8, 32)
    pruned = quiet(model, IMAGES, 0.5)
    assert error(pruned, model, OTHER_IMAGES) < 0.05
    checked(pruned, OTHER_IMAGES)
    graph = bs.optimize(pruned, report=None).get_concrete_function().graph
    widths = [op.outputs[0].shape[-1] for op in graph.get_operations() if "PackedConv" in op.type]
    assert max(widths) < 256
    assert not any("Gather" in op.type for op in graph.get_operations())


@pytest.mark.parametrize("kind", ["dense", "attention", "convolution"])
def test_a_branch_that_adds_little_goes_whole(kind):
    def branch(x):
        if kind == "attention":
            return layers.MultiHeadAttention(4, 32)(x, x)
        if kind == "dense":
            return layers.Dense(32)(layers.Dense(256, "relu")(x))
        return conv(conv(conv(x, 48), 48, 3), 32, activation=None)

    def function(x):
        x = layers.LayerNormalization()(x + 1e-4 * branch(x))
        return layers.Dense(3)(layers.Dense(32)(layers.Dense(256, "relu")(x)))

    x = IMAGES if kind == "convolution" else IMAGES[:, 0]
    model, lines = built(function, *x.shape[1:]), []
    pruned = bs.prune(model, x, 0.4, report=lines.append)
    assert "removed" in lines[-1]
    assert error(pruned, model, x) < 0.1
    assert "a branch whose last layer is all zeros: removed" in checked(pruned, x)


def test_the_values_of_grouped_heads_shrink():
    attention = layers.GroupQueryAttention(48, 4, 2)
    model = built(lambda x: layers.Dense(3)(attention(x, x)), 6, 64)
    (value,) = (w for w in attention.weights if "value/kernel" in w.path)
    value.assign(np.einsum("ihr,hrd->ihd", normal(64, 2, 16), normal(2, 16, 48, seed=1)) / 40)
    x, unseen = normal(300, 6, 64), normal(50, 6, 64, seed=1)
    pruned = quiet(model, x, 0.67)
    (kept,) = (f64(w) for w in pruned.weights if "value/kernel" in w.path)
    np.testing.assert_array_equal(kept.any(0), np.tile(np.arange(48) < 16, (2, 1)))
    assert error(pruned, model, unseen) < 0.02
    assert "features that no head uses" in checked(pruned, unseen)


def test_the_report_has_a_line_for_each_block():
    def function(x):
        for index in range(2):
            hidden = layers.Dense(128, "relu", name=f"block{index}_up")(x)
            x += layers.Dense(64, name=f"block{index}_down")(hidden)
        return layers.Dense(3)(x)

    lines = []
    bs.prune(built(function, 64), X, 0.5, report=lines.append)
    assert re.match(r"prune: kept .*\n  block0 +[\d.]+% of 2 layers.*\n  block1 ", lines[-1])


def test_progress_is_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    bs.prune(built(stack, 64), X, 0.5)
    bar, summary = capsys.readouterr().out.split("prune: kept")
    assert "\n" not in bar
    assert re.search(r"\r.*prune: \[#+ +\] +\d+%, refitting", bar)
    assert "\r" not in summary
