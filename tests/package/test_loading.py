import importlib.util
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import op_def_registry

import tf_blocksparse as bs
from tf_blocksparse import _library, _native
from tf_blocksparse import _self_check as command

from .processes import output_of, run

MINOR = ".".join(tf.__version__.split(".")[:2])


def test_info():
    info = bs.info()
    assert (info["version"], info["tensorflow"]) == (bs.__version__, tf.__version__)
    assert info["cpu_isa"] in _native.supported_isas()
    assert all(re.fullmatch(r"(sm|compute)_\d+", arch) for arch in info["cuda_archs"])
    assert Path(info["library"]).is_file()


def test_the_self_check_passes_on_a_capped_instruction_set():
    result = run("-m", "tf_blocksparse", TF_BLOCKSPARSE_ISA="generic")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cpu_isa: generic" in result.stdout
    for op in command._CHECKS:
        assert re.search(rf"CPU:0 +{op} +ok", result.stdout)


def test_the_self_check_reports_a_wrong_result(monkeypatch, capsys):
    def faulty(x):
        return bs.rms_norm(x) * (1.1 if x.dtype == tf.float16 else 1)

    monkeypatch.setitem(command._CHECKS, "faulty", command._Check(faulty, [(3, 8)]))
    assert not command._report("faulty", "/CPU:0")
    assert "FAILED" in capsys.readouterr().out


def load_beside(folder):
    """Runs the loader as if the package were in this folder."""
    copy = folder / "_library.py"
    copy.write_text(Path(_library.__file__).read_text())
    spec = importlib.util.spec_from_file_location("copied_library", copy)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.parametrize(
    ("built", "message"),
    [
        ("2.19", "was built for TensorFlow 2.19"),
        (None, "has not been built"),
        (MINOR, "does not load under this build"),
    ],
)
def test_a_library_that_does_not_fit_is_an_import_error(built, message, tmp_path):
    if built:
        (tmp_path / _library.PATH.name.replace(MINOR, built)).write_bytes(b"not a library")
    with pytest.raises(ImportError, match=message) as raised:
        load_beside(tmp_path)
    assert f"TensorFlow {tf.__version__}" in str(raised.value)
    assert "pip install --no-build-isolation" in str(raised.value)


def test_a_new_process_loads_a_saved_model_after_a_late_import(tmp_path):
    layout = bs.BlockLayout.random((16, 24), 8, 0.5)
    model = tf.Module()
    model.blocks = tf.Variable(tf.random.stateless_normal(layout.weight_shape, (1, 2)))

    def forward(x):
        return bs.layer_norm(bs.matmul(x, model.blocks, layout, activation="gelu"))

    model.plain = tf.function(forward, [tf.TensorSpec([None, 16])])
    model.compiled = tf.function(forward, [tf.TensorSpec([None, 16])], jit_compile=True)
    tf.saved_model.save(model, tmp_path)
    code = """
        import sys
        import tensorflow as tf

        tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.ones(2))
        import tf_blocksparse

        model = tf.saved_model.load(sys.argv[1])
        print([run(tf.ones((2, 16))).numpy().tolist() for run in (model.plain, model.compiled)])
    """
    for result in json.loads(output_of(code, tmp_path)):
        np.testing.assert_allclose(result, forward(tf.ones((2, 16))), atol=1e-5)


def describe(op):
    definition = op_def_registry.get(f"TfBlocksparse{op}")
    slots = {
        side: [slot.name + "?" * bool(slot.type_list_attr) for slot in getattr(definition, side)]
        for side in ("input_arg", "output_arg")
    }
    attributes = {
        attribute.name: " ".join(str(attribute.default_value).split())
        for attribute in definition.attr
        if not attribute.name.startswith("T")
    }
    return {**slots, "attributes": attributes}


def test_op_definitions_only_grow():
    """SavedModels hold these. Slots may be appended if optional, and attributes added."""
    released = json.loads(Path(__file__).with_name("op_definitions.json").read_text())
    assert released
    for op, before in released.items():
        now = describe(op)
        assert before["attributes"].items() <= now["attributes"].items(), op
        for side in ("input_arg", "output_arg"):
            count = len(before[side])
            assert now[side][:count] == before[side], op
            assert all(slot.endswith("?") for slot in now[side][count:]), op
