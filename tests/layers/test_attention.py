import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense_attention as dense

from .checks import assert_close, f64, normal, runs_natively

Attention = bs.layers.BlockSparseMultiHeadAttention
MASK = bs.masks.Window(6, 3) | bs.masks.Global(1)
i, j = np.ogrid[:40, :45]
KEPT = ((i - 6 <= j) & (j <= i + 3)) | (i < 1) | (j < 1)
QUERY, VALUE, KEY = normal(2, 40, 12), normal(2, 45, 10, seed=1), normal(2, 45, 7, seed=2)
PAIRS = (normal(2, 2, 40, 45, seed=3) > -0.5) | (j == 0)
PADDING = np.arange(45) < np.array([[45], [20]])


def ours_and_stock(mask=MASK, dtype="float32", **options):
    """Our layer, and Keras's in float64 with the same weights."""
    keras.utils.set_random_seed(0)
    options = {"bias_initializer": keras.initializers.RandomNormal(seed=0), **options}
    ours = Attention(2, 8, mask, dtype=dtype, **options)
    stock = keras.layers.MultiHeadAttention(2, 8, dtype="float64", **options)
    for layer in (ours, stock):
        layer.build(QUERY.shape, VALUE.shape, KEY.shape)
    stock.set_weights(ours.get_weights())
    return ours, stock


@pytest.mark.parametrize(
    "options",
    [{}, {"value_dim": 5, "output_shape": (3, 2), "use_bias": False}, {"use_gate": True}],
    ids=str,
)
def test_weights_outputs_and_gradients_are_those_of_keras(options):
    ours, stock = ours_and_stock(**options)
    names = [[w.path.split("/")[-2:] for w in layer.weights] for layer in (ours, stock)]
    assert names[0] == names[1]

    def run(layer, **masks):
        with tf.GradientTape() as tape:
            y = layer(QUERY, VALUE, KEY, **masks)
            loss = tf.reduce_sum(y**2)
        gradients = tape.gradient(loss, layer.trainable_weights)
        return y, np.concatenate([f64(gradient).ravel() for gradient in gradients])

    with runs_natively("Attention", "AttentionGrad"):
        actual = run(ours)
    for pair in zip(actual, run(stock, attention_mask=KEPT[None]), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(
    ("mask", "options", "call", "kept"),
    [
        (None, {}, {}, j >= 0),
        (None, {}, {"use_causal_mask": True}, j <= i),
        (MASK, {}, {"use_causal_mask": True}, KEPT & (j <= i)),
        (MASK, {"sliding_window": 3}, {}, KEPT),
        (MASK, {}, {"attention_mask": PAIRS}, KEPT & PAIRS),
        (MASK, {}, {"attention_mask": PAIRS[:, 0] * 1.0}, KEPT & PAIRS[:, :1]),
        (MASK, {}, {"attention_mask": PAIRS[0, 0]}, KEPT & PAIRS[0, 0]),
        (MASK, {}, {"attention_mask": bs.masks.Dynamic(PAIRS)}, KEPT & PAIRS),
        (MASK, {}, {"segment_ids": np.repeat(j // 9, 2, 0)}, KEPT & (i // 9 == j // 9)),
        (MASK, {}, {"value_mask": PADDING}, KEPT & PADDING[:, None, None]),
        (MASK, {}, {"key_mask": PADDING, "value_mask": PAIRS[0, 0, :2]}, None),
        (bs.masks.PerHead([MASK, bs.masks.Causal()]), {}, {}, np.stack([KEPT, j <= i])),
    ],
)
def test_every_kind_of_mask_narrows_the_others(mask, options, call, kept):
    kept = KEPT & (PADDING & PAIRS[0, 0, :2])[:, None, None] if kept is None else kept
    ours, stock = ours_and_stock(mask, **options)
    expected = stock(QUERY, VALUE, KEY, attention_mask=np.broadcast_to(kept, PAIRS.shape))
    assert_close(ours(QUERY, VALUE, KEY, **call), expected)


@pytest.mark.parametrize(
    ("policy", "dtype"),
    [("mixed_bfloat16", "bfloat16"), ("mixed_float16", "float16"), ("float64", "float64")],
)
def test_dtype_policies(policy, dtype):
    ours, _ = ours_and_stock(dtype=policy)
    y = ours(QUERY, VALUE, KEY, attention_mask=PAIRS)
    assert y.dtype == dtype
    # Keras's own layer takes its softmax in float32, even under a float64 policy.
    *kernels, out = map(f64, ours.weights[::2])
    *biases, last = map(f64, ours.weights[1::2])
    parts = zip((QUERY, KEY, VALUE), kernels, biases, strict=True)
    q, k, v = (np.einsum("blc,chd->bhld", x, kernel) + bias[:, None] for x, kernel, bias in parts)
    weights = np.exp(q @ k.swapaxes(2, 3) / 8**0.5) * (KEPT & PAIRS)
    heads = weights / weights.sum(-1, keepdims=True) @ v
    assert_close(y, np.einsum("bhld,hdc->blc", heads, out) + last, dtype)


def test_grouped_heads_are_those_of_keras():
    x = keras.Input([40, 12])
    model = keras.Model(
        x,
        Attention(4, 8, num_key_value_heads=2)(
            x, x, segment_ids=keras.ops.cast(x[..., 0] * 0, "int32")
        ),
    )
    stock = keras.layers.GroupQueryAttention(8, 4, 2)
    stock.build(QUERY.shape, QUERY.shape)
    stock.set_weights(model.get_weights())
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert_close(clone(QUERY), stock(QUERY, QUERY))


def test_dropout_applies_in_training_only():
    ours, stock = ours_and_stock(dropout=0.25, seed=5)
    assert_close(ours(QUERY, VALUE, KEY), stock(QUERY, VALUE, KEY, attention_mask=KEPT[None]))
    projected = stock.query_dense(QUERY), stock.key_dense(KEY), stock.value_dense(VALUE)
    q, k, v = map(f64, projected)
    seeds = keras.random.SeedGenerator(5)
    step = tf.function(lambda: ours(QUERY, VALUE, KEY, training=True), autograph=False)
    for _ in range(2):
        seed = seeds.next().numpy().tolist()
        heads = dense.attention(q, k, v, KEPT, q, dropout=0.25, seed=seed)["output"]
        assert_close(step(), stock.output_dense(heads))


def language_model(mask=MASK, **options):
    tokens = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(9, 8, mask_zero=True)(tokens)
    y = Attention(2, 4, mask, name="attention", bias_initializer="ones", **options)(x, x)
    return keras.Model(tokens, [y, keras.layers.GlobalAveragePooling1D()(y)])


TOKENS = (np.random.default_rng(0).integers(1, 9, (2, 45)) * PADDING).astype(np.int32)


def test_padding_masks_are_honoured_and_passed_on():
    model = language_model()
    (y, pooled), (alone, pooled_alone) = model(TOKENS), model(TOKENS[1:, :20])
    assert_close(y[1:, :20], alone)
    assert_close(pooled[1:], pooled_alone)
    np.testing.assert_array_equal(y[1, 20:], 1)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_trains(jit_compile):
    keras.utils.set_random_seed(0)
    model = language_model(dropout=0.1)
    model = keras.Model(model.input, model.output[1])
    model.compile(keras.optimizers.Adam(0.03), "mse", jit_compile=jit_compile)
    with runs_natively("Attention", "AttentionGrad"):
        losses = model.fit(TOKENS, np.zeros((2, 8)), epochs=12, verbose=0).history["loss"]
    assert model.jit_compile == jit_compile and losses[-1] < losses[0] / 4


def test_saving_and_export(tmp_path):
    table = bs.masks.FromFunction(lambda i, j: (i + j) % 3 == 0, 64)
    mask = bs.masks.PerHead([table, bs.masks.bigbird(4)])
    model = language_model(mask, dropout=0.1)
    model.save(tmp_path / "model.keras")
    model.save_weights(tmp_path / "model.weights.h5")
    model.export(tmp_path / "served", verbose=False)
    loaded, rebuilt = (
        keras.saving.load_model(tmp_path / "model.keras"),
        keras.models.clone_model(model),
    )
    rebuilt.load_weights(tmp_path / "model.weights.h5")
    assert loaded.get_layer("attention").mask == mask
    served = tf.saved_model.load(tmp_path / "served")
    for tokens in (TOKENS, TOKENS[:1, :7]):
        for same in (loaded, rebuilt, served.serve):
            np.testing.assert_allclose(same(tokens)[0], model(tokens)[0], rtol=1e-6)


@pytest.mark.parametrize("mask", [MASK, bs.masks.Causal(), bs.masks.Blocks([[1, 0]], 4)], ids=repr)
def test_keras_serializes_a_mask(mask):
    assert keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(mask)) == mask


SYMBOLIC = keras.Input([40, 12])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Attention(2, 8, KEPT), "mask must be a value from bs.masks, got ndarray"),
        (lambda: Attention(3, 8, bs.masks.PerHead([MASK] * 2)), "2 heads, but num_heads is 3"),
        (lambda: Attention(2, 257), "key_dim must be at most 256, got 257"),
        (lambda: Attention(2, 8, value_dim=300), "value_dim must be at most 256"),
        (lambda: Attention(2, 8, dropout=1.0), r"dropout must be in \[0, 1\)"),
        (lambda: Attention(4, 8, num_key_value_heads=3), "must divide the 4 heads"),
        (lambda: Attention(2, 8, bs.masks.Dynamic(KEPT)), "pass it as attention_mask"),
        (lambda: Attention(2, 8)(QUERY, QUERY, return_attention_scores=True), "never forms"),
        (lambda: Attention(2, 8)(SYMBOLIC, SYMBOLIC, return_attention_scores=True), "never forms"),
    ],
)
def test_what_it_cannot_do(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
