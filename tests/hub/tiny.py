"""keras-hub's models, tiny and with random weights."""

import keras
import numpy as np
from keras_hub import models

VOCABULARY = 50
_ENCODER = {"num_layers": 2, "num_heads": 2, "hidden_dim": 32, "intermediate_dim": 64}
_DECODER = {
    "num_layers": 2,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "hidden_dim": 32,
    "intermediate_dim": 64,
}
BACKBONES = {
    "bert": (models.BertBackbone, _ENCODER),
    "distilbert": (models.DistilBertBackbone, _ENCODER),
    "gpt2": (models.GPT2Backbone, _ENCODER),
    "llama": (models.LlamaBackbone, _DECODER),
    "mistral": (models.MistralBackbone, _DECODER),
    "gemma": (
        models.GemmaBackbone,
        {
            **_DECODER,
            "head_dim": 8,
            "attention_logit_soft_cap": 2.0,
            "use_sliding_window_attention": True,
            "sliding_window_size": 3,
        },
    ),
    "t5": (models.T5Backbone, {**_ENCODER, "key_value_dim": 8}),
    "whisper": (
        models.WhisperBackbone,
        {**_ENCODER, "num_mels": 8, "max_encoder_sequence_length": 12},
    ),
    "qwen3": (models.Qwen3Backbone, {**_DECODER, "head_dim": 8}),
    "mixtral": (models.MixtralBackbone, {**_DECODER, "num_experts": 4, "top_k": 2}),
}


def shaken(model):
    """Biases start at zero and gains at one, which would hide a fault in either."""
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(keras.ops.cast(rng.normal(0, 0.1, weight.shape), weight.dtype))
    return model


def backbone(name, **options):
    keras.utils.set_random_seed(0)
    kind, sizes = BACKBONES[name]
    return shaken(kind(vocabulary_size=VOCABULARY, **sizes | options))


def inputs_of(model, lengths=(7, 4, 1), seed=0):
    tokens = np.random.default_rng(seed).integers(1, VOCABULARY, (len(lengths), max(lengths)))
    inputs = {
        "token_ids": tokens.astype(np.int32),
        "segment_ids": np.zeros(tokens.shape, np.int32),
        "padding_mask": (np.arange(max(lengths)) < np.c_[list(lengths)]).astype(np.int32),
    }
    features = np.random.default_rng(0).normal(size=(len(lengths), 12, 8))
    inputs["features"] = features.astype(np.float32)
    return {
        name: inputs[name.removeprefix("encoder_").removeprefix("decoder_")] for name in model.input
    }


def vision(name, **options):
    keras.utils.set_random_seed(0)
    if name == "vit":
        sizes = {"num_layers": 2, "num_heads": 2, "hidden_dim": 32, "mlp_dim": 64}
        return shaken(models.ViTBackbone((8, 8, 3), 4, **sizes, **options))
    stacks = [64, 64], [1, 1], [1, 2]
    return shaken(
        models.ResNetBackbone([64], [3], *stacks, "basic_block", image_shape=(8, 8, 3), **options)
    )


def image_classifier():
    keras.utils.set_random_seed(0)
    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 32, "mlp_dim": 64}
    vit = models.ViTBackbone(image_shape=(8, 8, 3), patch_size=4, **sizes)
    return shaken(models.ViTImageClassifier(vit, num_classes=16))
