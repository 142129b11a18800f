"""`prune` on models that are no Keras 3 models, and through the command."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, f64, normal
from tf_blocksparse.__main__ import main

from .test_prune import UNSEEN, X, built, error, quiet, stack


def weights(model):
    return [tf.constant(each) for each in model.get_weights()]


def forward(x, up, up_bias, down, down_bias, head, head_bias):
    hidden = tf.nn.gelu(x @ up + up_bias)
    return (x + (hidden @ down + down_bias)) @ head + head_bias


def as_signature(model, folder):
    model.export(folder, verbose=False)
    loaded = tf.saved_model.load(folder)
    (name,) = loaded.signatures["serving_default"].structured_input_signature[1]
    return loaded, name


@pytest.mark.parametrize("kind", [np.asarray, tf.constant, tf.Variable])
def test_a_function_is_pruned_as_its_keras_form_is(kind):
    model, lines = built(stack, 64), []
    held = [kind(each) for each in model.get_weights()]
    pruned = quiet(lambda x: forward(x, *held), X, 0.4)
    assert_close(pruned(UNSEEN), quiet(model, X, 0.4)(UNSEEN))
    assert_close(bs.optimize(pruned, examples=UNSEEN, report=lines.append)(UNSEEN), pruned(UNSEEN))
    assert "hidden units whose weights are all zeros: removed" in lines[0]
    np.testing.assert_equal([np.asarray(each) for each in held], model.get_weights())


@pytest.mark.parametrize(
    "wrap", [tf.recompute_grad, tf.function(jit_compile=True)], ids=["recomputed", "compiled"]
)
def test_a_wrapped_function_is_pruned_as_the_bare_one_is(wrap):
    model = built(stack, 64)
    held = [tf.Variable(each) for each in model.get_weights()]
    pruned = quiet(wrap(lambda x: forward(x, *held)), X, 0.4)
    assert_close(pruned(UNSEEN), quiet(model, X, 0.4)(UNSEEN))


def test_the_order_of_a_dict_of_outputs_plays_no_part():
    held, lines = weights(built(stack, 64)), []

    def outputs(x, order):
        return dict([("a", forward(x, *held)), ("b", hidden_units(x, held)[:, :5])][::order])

    first, second = (
        bs.prune(functools.partial(outputs, order=order), X, 0.6, report=lines.append)
        for order in (1, -1)
    )
    np.testing.assert_array_equal(first(UNSEEN)["a"], second(UNSEEN)["a"])
    assert "\n  a: relative error" in lines[-1]


@pytest.mark.parametrize(
    ("zeroes_padding", "reads_padding"), [(False, False), (True, False), (True, True)]
)
def test_a_mask_may_mark_the_padding_instead_of_the_tokens(zeroes_padding, reads_padding):
    held = weights(built(stack, 64))
    x = X.reshape(-1, 4, 64).copy()
    is_token = np.arange(4) <= np.arange(len(x))[:, None] % 4
    x[~is_token] = 5 * normal((~is_token).sum(), 64)

    def tagger(x, tokens):
        shares = tf.cast(tokens, tf.float32)[..., None]
        y = forward(
            x + tf.reduce_sum(x if reads_padding else x * shares, 1, keepdims=True) / 4, *held
        )
        return y * shares if zeroes_padding else y

    usual = quiet(lambda x, mask: tagger(x, mask), {"x": x, "mask": is_token}, 0.4)
    inverted = quiet(lambda x, mask: tagger(x, ~mask), {"x": x, "mask": ~is_token}, 0.4)
    assert_close(inverted(x=x, mask=~is_token)[is_token], usual(x=x, mask=is_token)[is_token])


@pytest.mark.parametrize("fill", [-1e9, -np.inf])
def test_masked_logits_do_not_hide_the_error(fill):
    held, errors = weights(built(stack, 64)), []

    def function(x, columns):
        return tf.pad(forward(x, *held), [[0, 0], [0, columns]], constant_values=fill)

    def masked(x):
        y = function(x, 1)
        return tf.where((x[:, :1] > 1) & (tf.range(y.shape[1]) == 0), fill, y)

    for each in functools.partial(function, columns=0), masked:
        lines = []
        bs.prune(each, X, 0.1, report=lines.append)
        errors.append(float(re.search(r"relative error (\S+),", lines[-1])[1]))
    assert 0.01 < errors[0] / 2 < errors[1] < errors[0] * 2


def test_one_example_without_a_gradient_is_left_out():
    held, other = weights(built(stack, 64)), X[::-1].copy()
    other[::50] = X[::50]

    def distance(a, b):
        return tf.norm(forward(a, *held) - forward(b, *held), axis=-1)

    pruned, pair = quiet(distance, (X, other), 0.6), (UNSEEN, UNSEEN[::-1])
    assert np.linalg.norm(pruned(*pair) - distance(*pair)) < 0.2 * np.linalg.norm(distance(*pair))


def test_the_result_keeps_the_weights_of_that_moment():
    held = [tf.Variable(each) for each in built(stack, 64).get_weights()]
    pruned = quiet(lambda x: forward(x, *held), X, 0.4)
    for each in held:
        each.assign(0 * each)
    assert error(pruned, built(stack, 64), UNSEEN[:7]) < 0.05


def test_a_loaded_signature_with_a_filter(tmp_path):
    model, seen = built(stack, 64), []
    loaded, name = as_signature(model, tmp_path / "source")

    def may_prune(weight):
        seen.append(weight.name)
        return "head" not in weight.name

    pruned = quiet(
        loaded.signatures["serving_default"], {name: f64(X)}, 0.4, layer_filter=may_prune
    )
    assert len(seen) == 3
    (y,) = pruned(**{name: UNSEEN}).values()
    assert_close(y, quiet(model, X, 0.4)(UNSEEN))
    bs.optimize(pruned, report=None).export(tmp_path / "fast")
    (served,) = (
        tf.saved_model.load(tmp_path / "fast").signatures["serve"](**{name: UNSEEN}).values()
    )
    assert_close(served, y)


def test_a_signature_of_one_example():
    held = weights(model := built(stack, 64))
    function = tf.function(lambda x: forward(tf.reshape(x, [1, 64]), *held))
    pruned = quiet(function.get_concrete_function(tf.TensorSpec([1, 64])), X[:100], 0.4)
    rows = np.concatenate([pruned(row[None]) for row in UNSEEN[:20]])
    assert error(lambda _: rows, model, UNSEEN[:20]) < 0.1


def test_a_call_that_reads_other_weights_is_refused():
    held, other = weights(built(stack, 64)), tf.Variable(normal(256, 3))

    def function(x, other_head=False):
        return tf.nn.gelu(x @ held[0] + held[1]) @ other if other_head else forward(x, *held)

    with pytest.raises(ValueError, match="which no call on the data did"):
        quiet(function, X, 0.4)(X, other_head=True)


def test_inputs_that_are_not_by_example_are_refused():
    with pytest.raises(ValueError, match="examples on its first axis"):
        quiet(lambda x, w: x @ w, (X, normal(64, 64)), 0.4)


def save_frozen(model, folder):
    """As TensorFlow 1 does, with the weights as constants."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 64])
        y = forward(x, *model)
        tf.compat.v1.saved_model.simple_save(session, str(folder), {"x": x}, {"y": y})


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_command_prunes(tmp_path, capsys, is_frozen):
    model, source, name = built(stack, 64), tmp_path / "source", "x"
    if is_frozen:
        save_frozen(model.get_weights(), source)
    else:
        name = as_signature(model, source)[1]
    np.savez(tmp_path / "examples.npz", **{name: X})
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    assert main(["optimize", str(source), str(tmp_path / "new"), *options]) == 0
    assert "held-out examples" in capsys.readouterr().out
    signature = tf.saved_model.load(tmp_path / "new").signatures["serving_default"]
    (y,) = signature(**{name: tf.constant(UNSEEN)}).values()
    assert_close(y, quiet(model, X, 0.4)(UNSEEN))


def save_with_second_signature(folder, name, function, kind=tf.Variable):
    """Writes `source` and examples that fit only its first signature."""
    module = tf.Module()
    module.held = [kind(each) for each in built(stack, 64).get_weights()]
    spec = tf.TensorSpec([None, 64])
    signatures = {
        "serving_default": tf.function(lambda x: forward(x, *module.held), [spec]),
        name: tf.function(lambda other: function(other, module.held), [spec]),
    }
    tf.saved_model.save(module, folder / "source", signatures)
    np.savez(folder / "examples.npz", x=X)


def test_the_command_refuses_what_it_cannot_prune_and_leaves_nothing(tmp_path):
    save_with_second_signature(tmp_path, "units", lambda x, held: x @ held[0])
    command = ["optimize", str(tmp_path / "source"), str(tmp_path / "new")]
    examples = ["--examples", str(tmp_path / "examples.npz")]
    for options, words in [
        (["--speedup", "2"], "needs --examples"),
        ([*examples, "--speedup", "1000"], "allows at most"),
        ([*examples, "--density", "2"], "density must be"),
        ([*examples, "--density", "0.4"], "'units' reads pruned weights"),
    ]:
        with pytest.raises(SystemExit, match=words):
            main(command + options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["examples.npz", "source"]


def with_an_equal_constant(x, held):
    with tf.init_scope():
        shift = held[3].numpy()
    return x + shift


def hidden_units(x, held):
    return tf.nn.gelu(x @ held[0] + held[1])


@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (lambda x, held: x + held[3], tf.Variable),
        (with_an_equal_constant, tf.Variable),
        (lambda x, held: tf.reduce_sum(hidden_units(x, held)), tf.Variable),
        (hidden_units, tf.constant),
        (hidden_units, np.asarray),
    ],
)
def test_the_command_refuses_to_change_what_another_signature_reads(tmp_path, function, kind):
    save_with_second_signature(tmp_path, "second", function, kind)
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    with pytest.raises(SystemExit, match="'second' reads pruned weights"):
        main(["optimize", str(tmp_path / "source"), str(tmp_path / "new"), *options])


def test_signatures_with_other_inputs_are_pruned_together(tmp_path):
    save_with_second_signature(tmp_path, "second", lambda x, held: forward(x, *held))
    np.savez(tmp_path / "examples.npz", x=X, other=X[::-1])
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new"), *options]) == 0
    old, new = (tf.saved_model.load(tmp_path / name).signatures for name in ("source", "new"))
    (exact,), (y,) = (each["second"](other=tf.constant(UNSEEN)).values() for each in (old, new))
    assert 0 < np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)


def test_the_command_prunes_a_signature_with_a_fixed_batch_size(tmp_path):
    module = tf.Module()
    module.held = [tf.Variable(each) for each in built(stack, 64).get_weights()]
    serve = tf.function(lambda x: forward(x, *module.held), [tf.TensorSpec([8, 64])])
    tf.saved_model.save(module, tmp_path / "source", serve)
    np.savez(tmp_path / "examples.npz", x=X[:203])
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new"), *options]) == 0
    (y,) = (
        tf.saved_model.load(tmp_path / "new").signatures["serving_default"](x=UNSEEN[:8]).values()
    )
    exact = serve(UNSEEN[:8])
    assert 0 < np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)


def test_a_second_signature_for_wider_ids_is_pruned_as_the_same_model(tmp_path, capsys):
    """transformers saves such a pair."""
    module = tf.Module()
    module.table = tf.Variable(X[:300])
    module.held = [tf.Variable(each) for each in built(stack, 64).get_weights()]

    def serve(ids):
        return forward(tf.gather(module.table, tf.cast(ids, tf.int32)), *module.held)

    dtypes = {"serving_default": tf.int32, "int64_serving": tf.int64}
    signatures = {
        name: tf.function(serve, [tf.TensorSpec([None], t)]) for name, t in dtypes.items()
    }
    tf.saved_model.save(module, tmp_path / "source", signatures)
    np.savez(tmp_path / "examples.npz", ids=np.arange(300))
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new"), *options]) == 0
    assert "hidden units whose weights are all zeros: removed" in capsys.readouterr().out
    new, exact = tf.saved_model.load(tmp_path / "new"), serve(tf.range(300))
    for name, dtype in dtypes.items():
        (y,) = new.signatures[name](ids=tf.range(300, dtype=dtype)).values()
        assert 0 < np.linalg.norm(y - exact) < 0.2 * np.linalg.norm(exact)


def test_the_command_removes_a_function_that_pruning_may_have_ruined(tmp_path, capsys):
    module, spec = tf.Module(), tf.TensorSpec([None, 64])
    module.held = [tf.Variable(each) for each in built(stack, 64).get_weights()]
    module.serve = tf.function(lambda x: forward(x, *module.held), [spec])
    module.embed = tf.function(lambda x: hidden_units(x, module.held), [spec])
    module.double = tf.function(lambda x: 2 * x, [spec])
    tf.saved_model.save(module, tmp_path / "source", module.serve)
    np.savez(tmp_path / "examples.npz", x=X)
    options = ["--examples", str(tmp_path / "examples.npz"), "--density", "0.4"]
    assert main(["optimize", str(tmp_path / "source"), str(tmp_path / "new"), *options]) == 0
    assert "gone from tf.saved_model.load: embed\n" in capsys.readouterr().out
    loaded = tf.saved_model.load(tmp_path / "new")
    assert not hasattr(loaded, "embed")
    assert_close(loaded.double(UNSEEN), 2 * UNSEEN)
    assert_close(loaded.serve(UNSEEN), *loaded.signatures["serving_default"](x=UNSEEN).values())


def test_a_whole_quotient_by_a_variable_stays_whole():
    first, second = (tf.Variable(normal(64, 64, seed=seed) / 8) for seed in range(2))
    divisor = tf.Variable(41.0)

    def function(x):
        ones = tf.cast(tf.cast(x[:, :1] < 99, tf.float32) * 41 / divisor, tf.int32)
        return tf.nn.relu(x @ first) @ second, ones

    pruned = bs.prune(function, normal(64, 64), 0.75, report=None)
    assert (pruned(normal(5, 64))[1].numpy() == 1).all()


def test_captured_tensors_are_named_after_their_layers():
    kernels, seen = [tf.constant(normal(64, 64, seed=seed) / 8) for seed in range(2)], []

    def function(x):
        return tf.matmul(tf.nn.relu(tf.matmul(x, kernels[0], name="up")), kernels[1], name="down")

    bs.prune(
        function, normal(64, 64), 0.75, layer_filter=lambda w: not seen.append(w.name), report=None
    )
    assert {*seen} == {"up", "down"}
