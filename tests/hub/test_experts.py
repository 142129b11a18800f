import pytest
from keras_hub import models
from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock

import tf_blocksparse as bs
from layers.checks import assert_close, normal, runs_natively

from . import tiny


def test_the_layer_equals_mixtrals_block():
    x, stock, ours = (
        normal(2, 9, 32),
        MixtralSparseMoeBlock(32, 48, 8, 3),
        bs.layers.MixtureOfExperts(8, 48, 3),
    )
    for layer in stock, ours:
        layer.build(x.shape)
    ours.set_weights(tiny.shaken(stock).get_weights())
    assert_close(ours(x), stock(x)[0])


_SIZES = {
    **{"num_layers": 1, "num_query_heads": 4, "num_key_value_heads": 2, "hidden_dim": 32},
    **{"intermediate_dim": 32, "num_experts": 48, "top_k": 4},
}
MIXTURES = {
    models.QwenMoeBackbone: {"moe_intermediate_dim": 32, "shared_expert_intermediate_dim": 32},
    models.Qwen3MoeBackbone: {"moe_intermediate_dim": 32, "head_dim": 8},
    models.GptOssBackbone: {"head_dim": 8},
}


@pytest.mark.parametrize("kind", MIXTURES)
def test_optimize_groups_the_experts_and_keeps_the_router_float(kind):
    model, lines = tiny.shaken(kind(tiny.VOCABULARY, **_SIZES, **MIXTURES[kind])), []
    x = tiny.inputs_of(model)
    with runs_natively("PackedMatmul"):
        assert_close(bs.optimize(model, report=None)(x), model(x))
    bs.optimize(model, quantize="int8", report=lines.append)(x)
    for words in "48 experts: grouped", "experts: packed as int8", "as from a router's":
        assert words in lines[0]
