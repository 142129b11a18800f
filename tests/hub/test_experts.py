from keras_hub.src.models.mixtral.mixtral_decoder import MixtralSparseMoeBlock

import tf_blocksparse as bs
from layers.checks import assert_close, normal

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
