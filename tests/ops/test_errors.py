"""Bad arguments, to the wrappers and to the raw ops."""

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from tf_blocksparse._library import RAW_OPS

from .cases import LAYOUT

ERRORS = (ValueError, TypeError, tf.errors.InvalidArgumentError)


def valid(op, dtype):
    shapes = {
        "matmul": {"x": (2, 21), "blocks": LAYOUT.weight_shape},
        "sampled_matmul": {"a": (2, 21), "b": (2, 59)},
        "l2_normalize": {"weights": LAYOUT.weight_shape},
    }.get(op, {"x": (2, 3, 8)})
    arguments = {name: tf.ones(shape, dtype) for name, shape in shapes.items()}
    if op == "fused_norm":
        return {**arguments, "kind": "layer"}
    return arguments if op.endswith("_norm") else {**arguments, "layout": LAYOUT}


def ones(*shape):
    return np.ones(shape).tolist()


BAD = [
    ("matmul", {"x": ones(2, 20)}, r"matmul: .* x must have size 21 .*\[2, 20\]"),
    ("matmul", {"x": ones()}, r"matmul: .* x must have size 21 .*\[\]"),
    ("matmul", {"transpose": True}, r"matmul: .* x must have size 59"),
    ("matmul", {"transpose": "yes"}, "matmul: transpose must be True or False, got 'yes'"),
    ("matmul", {"blocks": ones(21, 59)}, r"matmul: blocks .*\[5, 8, 16\], got \[21, 59\]"),
    ("matmul", {"blocks": tf.ones((5, 8, 16), "half")}, "matmul: blocks must be .* got float16"),
    ("matmul", {"blocks": None}, "matmul: blocks must be convertible to a tensor, got NoneType"),
    ("matmul", {"bias": ones(58)}, r"matmul: bias .*\[59\], got \[58\]"),
    ("matmul", {"gate": ones(4)}, r"matmul: gate .*\[5\], got \[4\]"),
    ("matmul", {"activation": "tanh"}, "matmul: activation must be one of None, .* got 'tanh'"),
    ("matmul", {"activation": tf.nn.relu}, "matmul: activation must be one of"),
    ("matmul", {"layout": np.eye(2)}, "matmul: layout must be a BlockLayout, got ndarray"),
    ("sampled_matmul", {"b": ones(3, 59)}, r"sampled_matmul: b .*\[2, 59\], got \[3, 59\]"),
    ("l2_normalize", {"gain": ones(21)}, r"l2_normalize: gain .*\[59\], got \[21\]"),
    ("l2_normalize", {"epsilon": -1}, "l2_normalize: epsilon .* got -1"),
    ("layer_norm", {"x": tf.range(3)}, "layer_norm: x must be float32, .* got int32"),
    ("layer_norm", {"x": [[1.0], [1.0, 2.0]]}, "layer_norm: x must be convertible"),
    ("layer_norm", {"gamma": ones(1, 8)}, r"norm: gamma .*\[8\], got \[1, 8\]"),
    ("layer_norm", {"axis": 3}, r"norm: axis 3 must lie within x, .*\[2, 3, 8\]"),
    ("layer_norm", {"axis": 2**70}, "layer_norm: axis must be less than"),
    ("layer_norm", {"axis": [0, 3]}, r"layer_norm: axis must be within the 3 axes .*\[0, 3\]"),
    ("layer_norm", {"axis": [2, -1]}, r"layer_norm: axis .* different axes, got \[2, -1\]"),
    ("layer_norm", {"axis": []}, "layer_norm: axis must be one or more"),
    ("rms_norm", {"axis": None}, "rms_norm: axis must be an int, got None"),
    ("rms_norm", {"epsilon": float("nan")}, "norm: epsilon .* got nan"),
    ("rms_norm", {"epsilon": "small"}, "rms_norm: epsilon must be a Python number"),
    ("fused_norm", {"kind": "batch"}, "fused_norm: kind must be one of 'layer', 'rms', got"),
    ("fused_norm", {"residual": ones(8)}, r"norm: residual .*\[2, 3, 8\], got \[8\]"),
    ("fused_norm", {"residual": ones(8), "axis": [0, 2]}, r"fused_norm: residual .* got \(8,\)"),
    ("fused_norm", {"dropout": 0.5}, "fused_norm: seed must be two integers .* got None"),
    ("fused_norm", {"dropout": 0.5, "seed": 1}, r"norm: seed .*\[2\], got \[\]"),
    ("fused_norm", {"dropout": 0.5, "seed": [0.5, 1]}, "fused_norm: seed .* got float32"),
    ("fused_norm", {"dropout": 1, "seed": [1, 2]}, r"norm: dropout must be in \[0, 1\), got 1"),
    ("fused_norm", {"groups": 3}, "norm: groups must divide the 8 .* got 3"),
    ("fused_norm", {"groups": 0}, "norm: groups must be positive, got 0"),
    ("fused_norm", {"smooth_scale": ones(8)}, "norm: smooth_scale needs quantize"),
    ("fused_norm", {"keep_unquantized": False}, "norm: keep_unquantized=False needs quantize"),
    ("fused_norm", {"save": "output", "activation": "relu"}, "norm: save='output' takes no"),
    (
        "fused_norm",
        {"save": "output", "quantize": "int8", "keep_unquantized": False},
        "norm: save='output' needs y",
    ),
]


@pytest.mark.parametrize("how", ["eager", "function", "float64"])
@pytest.mark.parametrize(("op", "change", "message"), BAD)
def test_wrappers(op, change, message, how):
    dtype = "float64" if how == "float64" else "float32"
    arguments = valid(op, dtype) | change
    if "x" in change and op == "matmul":
        arguments["x"] = tf.constant(change["x"], dtype)

    def call():
        return getattr(bs, op)(**arguments)

    with pytest.raises(ERRORS, match=message):
        (tf.function(call, autograph=False) if how == "function" else call)()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_sizes_unknown_when_tracing_are_checked_when_running(jit_compile):
    function = tf.function(
        lambda x: bs.matmul(x, tf.ones(LAYOUT.weight_shape), LAYOUT),
        [tf.TensorSpec([None, None])],
        jit_compile=jit_compile,
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"must have size 21 .*\[2, 20\]"):
        function(tf.ones((2, 20)))


def raw_matmul(**change):
    arguments = {
        "x": tf.ones((2, 21)),
        "blocks": tf.ones(LAYOUT.weight_shape),
        "bias": [],
        "gate": [],
        "Ty": tf.float32,
        "layout": LAYOUT._encoded,
    }
    return RAW_OPS.TfBlocksparseMatmul(**arguments | change).y


def test_the_raw_op_has_a_gradient():
    x = tf.ones((2, 21))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        raw = raw_matmul(x=x, activation="silu")
        wrapped = bs.matmul(x, tf.ones(LAYOUT.weight_shape), LAYOUT, activation="silu")
    np.testing.assert_array_equal(tape.gradient(raw, x), tape.gradient(wrapped, x))


@pytest.mark.parametrize("how", ["eager", "function"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": b""}, "not an encoded"),
        ({"layout": LAYOUT._encoded[:-4]}, "the layout is damaged"),
        ({"layout": LAYOUT._encoded[:-4] + b"\xff\xff\xff\x7f"}, "the layout is damaged"),
        ({"activation": b"\xff"}, "activation must be one of"),
        ({"x": tf.ones((2, 21), tf.float64)}, "x must have a dtype .* got float64"),
        ({"x": tf.constant(["a"])}, "x must have a dtype .* got string"),
        ({"x": tf.ones((2, 21), tf.int32)}, "x must be float32, float16 or bfloat16, got int32"),
        ({"bias": [tf.ones(59)] * 2}, "bias must be at most one tensor, got 2"),
        ({"Ty": tf.float16}, "Ty must be float32 for these inputs, got float16"),
        ({"keep_preactivation": True}, "Tpreactivation must be float32 .* got none"),
        ({"Tpreactivation": [tf.float32]}, "Tpreactivation must be none .* got float32"),
    ],
)
def test_raw_ops_check_for_themselves(change, message, how):
    def call():
        return raw_matmul(**change)

    with pytest.raises(ERRORS, match=f"matmul: .*{message}"):
        (tf.function(call, autograph=False) if how == "function" else call)()
