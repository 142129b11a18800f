"""Converted models are saved, loaded, exported and served."""

import pickle
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from layers.checks import assert_close, runs_natively
from ops.cases import CASES
from ops.harness import assert_all_close, calls, traced
from package.processes import output_of

from . import zoo
from .zoo import BLOCK, X, built, ours

LOAD = """
    import sys
    sys.path.append(sys.argv[2])
    import keras, numpy as np
    import tf_blocksparse
    from models import zoo

    for name in zoo.MODELS:
        model = keras.saving.load_model(f"{sys.argv[1]}/{name}.keras")
        np.save(f"{sys.argv[1]}/{name}.npy", model(zoo.X))
        model.save(f"{sys.argv[1]}/{name}-again.keras")
"""
SERVE = """
    import pathlib, pickle, sys
    import tensorflow as tf

    for folder in pathlib.Path(sys.argv[1]).iterdir():
        inputs = pickle.loads((folder / "inputs").read_bytes())
        loaded = tf.saved_model.load(str(folder))
        outputs = tf.nest.map_structure(lambda y: y.numpy(), loaded.serve(inputs))
        (folder / "outputs").write_bytes(pickle.dumps(outputs))
    assert "tf_blocksparse" not in sys.modules
"""


def converted(name):
    return bs.accelerate(bs.sparsify(built(name), BLOCK, 0.25, report=None), report=None)


def forms(model):
    return [(type(layer), getattr(layer, "layout", None)) for layer in ours(model)]


def test_a_new_process_loads_the_layouts_and_saves_them_again(tmp_path):
    models = {name: converted(name) for name in zoo.MODELS}
    for name, model in models.items():
        model.compile("adam", "mse")
        model.fit(X, X, verbose=0)
        model.save(tmp_path / f"{name}.keras")
    output_of(LOAD, tmp_path, Path(__file__).parents[1])
    for name, model in models.items():
        assert_close(np.load(tmp_path / f"{name}.npy"), model(X))
        again = keras.saving.load_model(tmp_path / f"{name}-again.keras")
        assert forms(again) == forms(model)
        assert_close(again(X), model(X))
        np.testing.assert_equal(
            *([v.numpy() for v in m.optimizer.variables] for m in (again, model))
        )


def test_a_densified_model_names_nothing_of_this_package():
    stock = bs.densify(converted("subclassed"), report=None)
    assert "tf_blocksparse" not in stock.to_json()


def test_weights_of_another_layout_are_refused(tmp_path):
    converted("functional").save_weights(tmp_path / "a.weights.h5")
    keras.utils.set_random_seed(1)
    other = bs.sparsify(zoo.functional(), BLOCK, 0.25, report=None)
    with pytest.raises(ValueError, match="different layout"):
        other.load_weights(tmp_path / "a.weights.h5")


def test_a_native_export(tmp_path):
    model = converted("subclassed")
    model.export(tmp_path, verbose=False)
    expected, loaded = model(X), tf.saved_model.load(tmp_path)
    with runs_natively("Matmul", "Norm"):
        assert_close(loaded.serve(X), expected)


def test_a_process_without_the_package_serves_portable_exports(tmp_path):
    models = {name: converted(name) for name in zoo.MODELS}
    for name, model in models.items():
        model.predict(X, verbose=0)
        with bs.portable():
            model.export(tmp_path / name, verbose=False)
        (tmp_path / name / "inputs").write_bytes(pickle.dumps(X))
    inputs = {name: case.make(np.random.default_rng(0))[0] for name, case in CASES.items()}
    module = tf.Module()
    module.serve = tf.function(
        lambda x: {n: case(**x[n]) for n, case in CASES.items()}, autograph=False
    )
    module.serve(tf.nest.map_structure(tf.constant, inputs))
    with bs.portable():
        tf.saved_model.save(module, tmp_path / "ops")
    (tmp_path / "ops" / "inputs").write_bytes(pickle.dumps(inputs))
    output_of(SERVE, tmp_path)
    served = {x.name: pickle.loads((x / "outputs").read_bytes()) for x in tmp_path.iterdir()}
    for name, model in models.items():
        assert_close(served[name], model(X))
    for name, case in CASES.items():
        assert_all_close(served["ops"][name], case.exact(**inputs[name]))


def test_a_function_is_native_again_after_the_scope():
    function = traced(lambda inputs: bs.rms_norm(**inputs), {"x": X})
    for portable in False, True, False:
        with calls() as counted:
            bs.portable()(function)({"x": X}) if portable else function({"x": X})
        assert counted == ({} if portable else {"Norm": 1})


def test_what_cannot_be_traced_again_is_refused(tmp_path):
    module = tf.Module()
    module.serve = tf.function(bs.rms_norm).get_concrete_function(X)
    with bs.portable(), pytest.raises(ValueError, match="holds the native op"):
        tf.saved_model.save(module, tmp_path)
