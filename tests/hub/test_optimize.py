"""`optimize` on each family of keras-hub's models."""

import gc
import re
import weakref

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models, samplers

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal, runs_natively

from . import tiny


def error(actual, expected):
    actual, expected = (
        np.concatenate([f64(y).ravel() for y in tf.nest.flatten(x)]) for x in (actual, expected)
    )
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def make(name, dtype):
    if name in ("vit", "resnet"):
        return tiny.vision(name, dtype=dtype), normal(2, 8, 8, 3)
    model = tiny.backbone(name, dtype=dtype)
    return model, tiny.inputs_of(model, (7, 4, 0))


@pytest.mark.parametrize("name", [*tiny.BACKBONES, "vit"])
def test_every_position_is_as_it_was(name):
    (model, x), lines = make(name, "float32"), []
    fast = bs.optimize(model, report=lines.append)
    specs = tf.nest.map_structure(lambda x, y: tf.TensorSpec(x.shape, y.dtype), model.input, x)
    unknown = fast.get_concrete_function(specs)
    native = ["PackedMatmul", "Norm", "Attention"]
    for function in fast, unknown:
        with runs_natively(*native):
            tf.nest.map_structure(
                assert_close, function(tf.nest.map_structure(tf.constant, x)), model(x)
            )
    assert not re.search("(?<!convolution): left", "".join(lines))
    assert ("experts: grouped" in lines[0]) == (name == "mixtral")
    rotates = name in ("gemma", "llama", "mistral", "mixtral", "qwen3")
    assert not rotates or "rotary embedding: fused" in lines[0]

    # In 16 bits both round, so each is held against float32.
    narrow, _ = make(name, "bfloat16")
    model.set_weights(narrow.get_weights())
    exact = model(x)
    with runs_natively(*native):
        assert error(bs.optimize(narrow, report=None)(x), exact) <= 1.5 * error(narrow(x), exact)


def with_mask(x, mask):
    return {name: np.int32(mask) if "padding_mask" in name else each for name, each in x.items()}


@pytest.mark.parametrize("name", [name for name in tiny.BACKBONES if name != "whisper"])
def test_only_real_tokens_are_computed(name):
    model, lines = tiny.backbone(name), []

    def first_and_mean(x):
        y = model(x)
        y = y.get("sequence_output", y.get("decoder_sequence_output")) if type(y) is dict else y
        mask = tf.cast(x.get("padding_mask", x.get("decoder_padding_mask")), y.dtype)
        return y[:, 0], tf.reduce_sum(y * mask[..., None], 1)

    x = tiny.inputs_of(model, (7, 4, 0))
    specs = {key: tf.TensorSpec([None, None], tf.int32) for key in x}
    fast = bs.optimize(first_and_mean, report=lines.append).get_concrete_function(specs)
    assert f"{6 if name == 't5' else 2}  rows: attention only for the tokens needed" in lines[0]
    assert "padding is computed" not in lines[0]
    left_and_holes = [[0, 0, 1, 1, 1, 1, 1], [1, 0, 1, 0, 0, 1, 0], [0, 0, 0, 0, 0, 0, 1]]
    functions = [fast, tf.function(fast, jit_compile=True)] if name == "mixtral" else [fast]
    for each in x, with_mask(x, left_and_holes):
        each = tf.nest.map_structure(tf.constant, each)
        for function in functions:
            with runs_natively("PackedMatmul", "Attention"):
                tf.nest.map_structure(assert_close, function(each), first_and_mean(each))


def test_a_sliding_window_is_never_built():
    model, lines = tiny.backbone("mistral", sliding_window=3), []
    x = tiny.inputs_of(model, (40, 33))
    fast = bs.optimize(model, report=lines.append)
    assert_close(fast(x), model(x))
    assert "2  mask: causal and a window" in lines[0]
    assert "padding is computed, as the model returns its padded positions" in lines[0]
    graph = fast.get_concrete_function().graph
    shapes = [y.shape.as_list() for op in graph.get_operations() for y in op.outputs if y.shape]
    assert max(shape.count(None) for shape in shapes) == 2  # the batch and one length


def test_a_random_sampler_keeps_the_cache_in_place():
    model, lines = models.GPT2CausalLM(tiny.backbone("gpt2"), preprocessor=None), []
    model.compile(sampler=samplers.TopKSampler(k=1))
    x = tiny.inputs_of(model, (9, 4, 5))
    expected = model.generate(x, stop_token_ids=None)
    model.generate_function = bs.optimize(model.generate_step, report=lines.append)
    np.testing.assert_equal(model.generate(x, stop_token_ids=None), expected)
    assert "carried in parts" in lines[0] and "rows: attention only for the tokens" in lines[0]


def test_a_resnet_loses_its_dead_channels_and_skips_its_zero_blocks():
    (model, x), lines = make("resnet", "float32"), []
    kernel = next(w for w in model.weights if w.path.endswith("stack0_block0_2_conv/kernel"))
    other = next(w for w in model.weights if w.path.endswith("stack1_block0_2_conv/kernel"))
    kernel.assign(kernel * (np.arange(64) % 4 > 0)[:, None])
    other.assign(other * np.kron(np.eye(4), np.ones((16, 16))))
    with runs_natively("PackedConv"):
        assert_close(bs.optimize(model, report=lines.append)(x), model(x))
    assert lines[0].count("packed, without its zero blocks") == 1
    assert "16  hidden units whose weights are all zeros: removed" in lines[0]


# One family for each way in which weights are rewritten.
@pytest.mark.parametrize("name", ["bert", "gemma", "whisper", "mixtral", "vit"])
def test_a_concrete_function_holds_nothing_of_the_original(name):
    model, x = make(name, "float32")
    expected = model(x)
    alive = [weakref.ref(each) for each in (model, *(weight.value for weight in model.weights))]
    specs = tf.nest.map_structure(lambda x, y: tf.TensorSpec(x.shape, y.dtype), model.input, x)
    concrete = bs.optimize(model, report=None).get_concrete_function(specs)
    del model
    gc.collect()
    assert not any(each() is not None for each in alive)
    tf.nest.map_structure(assert_close, concrete(tf.nest.map_structure(tf.constant, x)), expected)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("gpt2", models.GPT2CausalLM),
        ("llama", models.LlamaCausalLM),
        ("gemma", models.GemmaCausalLM),
    ],
)
def test_greedy_generation_gives_the_same_tokens(name, kind):
    model, lines = kind(tiny.backbone(name), preprocessor=None), []
    model.compile(sampler="greedy")
    x = tiny.inputs_of(model, (9, 4, 5))
    expected = model.generate(x, stop_token_ids=None)
    model.generate_function = bs.optimize(model.generate_step, report=lines.append)
    with runs_natively("PackedMatmul", "Attention"):
        np.testing.assert_equal(model.generate(x, stop_token_ids=None), expected)
    assert "carried in parts" in lines[0]
    # The prompt's pass and the steps have their masks, and the former only the prompt's rows.
    assert sum(map(int, re.findall(r"(\d+)  mask: causal", lines[0]))) == 3
    assert "1  rows: attention only for the tokens needed" in lines[0]
    other = tiny.inputs_of(model, (5, 2))
    unoptimised = tf.function(model.generate_step)(other, None)["token_ids"]
    np.testing.assert_array_equal(
        model.generate(other, stop_token_ids=None)["token_ids"], unoptimised
    )
    assert len(model.generate_function._traces._traces) == 1
    compiled = tf.function(model.generate_function, jit_compile=True)
    np.testing.assert_array_equal(compiled(x)["token_ids"], expected["token_ids"])
