"""keras-hub's models keep all their uses when they are converted."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

import tf_blocksparse as bs
from layers.checks import assert_close, normal, runs_natively
from models.zoo import ours
from package.processes import output_of

from . import tiny

CONVERSIONS = {
    "accelerate": lambda model: bs.accelerate(model, report=None),
    "sparsify": lambda model: bs.sparsify(model, 8, 0.5, report=None),
}
each_conversion = pytest.mark.parametrize("convert", CONVERSIONS.values(), ids=CONVERSIONS)


def assert_same(model, expected, x):
    assert ours(model) and list(map(type, ours(model))) == list(map(type, ours(expected)))
    tf.nest.map_structure(assert_close, model(x), expected(x))


@pytest.mark.parametrize("name", ["bert", "distilbert"])
def test_fused_attention_gives_the_same_at_padded_positions(name):
    stock = tiny.backbone(name)
    x = tiny.inputs_of(stock, (7, 4, 0))
    with runs_natively("Attention", "Norm"):
        y = bs.accelerate(stock, report=None)(x)
    tf.nest.map_structure(assert_close, y, stock(x))


@each_conversion
def test_a_backbone_loads_as_a_preset_through_every_class(convert, tmp_path):
    model = convert(tiny.backbone("gpt2"))
    model.save_to_preset(tmp_path)
    x = tiny.inputs_of(model)
    for kind in models.Backbone, models.GPT2Backbone:
        assert_same(kind.from_preset(str(tmp_path)), model, x)
    for kind in models.CausalLM, models.GPT2CausalLM:
        assert_same(kind.from_preset(str(tmp_path), preprocessor=None).backbone, model, x)


@each_conversion
def test_a_task_loads_as_a_preset(convert, tmp_path):
    model, x = convert(tiny.image_classifier()), normal(2, 8, 8, 3)
    model.save_to_preset(tmp_path)
    for kind in models.ImageClassifier, models.ViTImageClassifier:
        assert_same(kind.from_preset(str(tmp_path)), model, x)
    assert_same(models.Backbone.from_preset(str(tmp_path)), model.backbone, x)
    other = models.ImageClassifier.from_preset(str(tmp_path), num_classes=3)
    assert other(x).shape == (2, 3)


@pytest.mark.parametrize("imports", ["keras_hub, tf_blocksparse", "tf_blocksparse, keras_hub"])
def test_a_new_process_loads_a_preset(imports, tmp_path):
    model = bs.accelerate(CONVERSIONS["sparsify"](tiny.backbone("distilbert")), report=None)
    model.save_to_preset(tmp_path)
    x = tiny.inputs_of(model)
    np.savez(tmp_path / "x.npz", **x)
    code = f"""
        import sys, numpy as np, {imports}
        model = keras_hub.models.DistilBertBackbone.from_preset(sys.argv[1])
        np.save(sys.argv[1] + "/y.npy", model(dict(np.load(sys.argv[1] + "/x.npz"))))
    """
    output_of(code, tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), model(x))


@pytest.mark.parametrize("name", ["gpt2", "gemma"])
def test_lora_trains_and_is_saved(name, tmp_path):
    stock = tiny.backbone(name)
    model, fresh = (CONVERSIONS["sparsify"](stock) for _ in range(2))
    for each in stock, model:
        each.enable_lora(4)
    assert [w.shape for w in model.trainable_weights] == [w.shape for w in stock.trainable_weights]
    x = tiny.inputs_of(model)
    model.compile(keras.optimizers.Adam(0.01), "mse")
    for weight in model.trainable_weights:  # keras-hub's file of adapters leaves the biases out
        weight.trainable = "lora" in weight.name
    losses = model.fit(x, np.zeros((3, 7, 32)), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save_to_preset(tmp_path / "preset")
    assert_same(models.Backbone.from_preset(str(tmp_path / "preset")), model, x)
    model.save_lora_weights(tmp_path / "adapters.lora.h5")
    fresh.load_lora_weights(tmp_path / "adapters.lora.h5")
    assert_same(fresh, model, x)


@pytest.mark.parametrize(
    ("name", "kind"), [("gpt2", models.GPT2CausalLM), ("llama", models.LlamaCausalLM)]
)
def test_generation_gives_the_same_tokens(name, kind):
    stock = kind(tiny.backbone(name), preprocessor=None)
    model = bs.accelerate(bs.sparsify(stock, 8, force=True, report=None), report=None)
    x = tiny.inputs_of(stock, (7, 2, 3))
    for each in stock, model:
        each.compile(sampler="greedy")
    with runs_natively("Matmul"):
        tokens = model.generate(x, stop_token_ids=None)
    np.testing.assert_equal(tokens, stock.generate(x, stop_token_ids=None))


@pytest.mark.parametrize("name", ["llama", "gemma", "mistral", "qwen3"])
def test_norms_and_attention_in_a_models_own_code_are_listed(name):
    lines = []
    bs.accelerate(tiny.backbone(name), report=lines.append)
    assert "bs.rms_norm" in lines[0] and "bs.attention" in lines[0]


def test_experts_are_listed():
    lines = []
    bs.sparsify(tiny.backbone("mixtral"), 8, 0.5, report=lines.append)
    assert any("Experts" in line and "left:" in line for line in lines[0].splitlines())


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_sparse_model_loads_as_a_preset(tmp_path):
    model = CONVERSIONS["sparsify"](tiny.backbone("gpt2"))
    model.quantize("int8", filters=lambda layer: layer in ours(model))
    model.save_to_preset(tmp_path)
    assert_same(models.Backbone.from_preset(str(tmp_path)), model, tiny.inputs_of(model))
