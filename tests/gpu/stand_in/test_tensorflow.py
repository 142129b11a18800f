"""The GPU OpKernels and XLA handlers, in TensorFlow, on the stand-in's GPUs."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense, dense_attention
from kernels.backends import load_native
from kernels.checks import DTYPES, TOLERANCE_TF32, assert_close, normal
from kernels.dense_conv import Geometry
from kernels.layouts import Layout

from . import driver
from .gpus import GPUS, compute_stream

pytestmark = pytest.mark.usefixtures("clean_launches")

MODES = {
    "eager": lambda function: function,
    "graph": tf.function(autograph=False),
    "xla": tf.function(autograph=False, jit_compile=True),
}
each_mode = pytest.mark.parametrize("mode", MODES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
STEADY = ["cuModuleLoadData", "cuModuleGetFunction", "cuMemAllocAsync", "cuMemFreeAsync"]
STEADY += ["cuMemcpyHtoDAsync", "cuStreamSynchronize", "cuEventCreate"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def layouts(rng, grid=(3, 4), block=16):
    own = Layout.random(rng, grid, block)
    return own, bs.BlockLayout(own.mask, block)


def run(mode, function, arrays, ops, device=GPUS[0]):
    """Gives the function's results, having seen these ops run on the GPU, and none on the CPU."""
    before = load_native().call_counts()
    with tf.device(device):
        results = MODES[mode](function)(*map(tf.identity, arrays))
    assert all(result.backing_device.endswith(device) for result in results)
    arrays = [result.numpy() for result in results]
    after = load_native().call_counts()
    assert after["cpu"] == before["cpu"]
    assert {op for op in after["cuda"] if after["cuda"][op] > before["cuda"][op]} == set(ops)
    return arrays


def with_gradients(function):
    """Takes the result's gradient as a last argument, and gives the result and all gradients."""

    def both(*arguments):
        *inputs, dy = arguments
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = function(*inputs)
        return y, *tape.gradient(y, inputs, dy)

    return both


def assert_all_close(results, exact):
    for actual, (name, expected) in zip(results, exact.items(), strict=True):
        assert_close(actual, expected, name)


@each_mode
@each_dtype
def test_matmul(rng, mode, dtype):
    own, layout = layouts(rng)
    x, dy = normal(rng, (21, 48), dtype), normal(rng, (21, 64), dtype)
    blocks, bias = own.weights(rng, dtype), normal(rng, 64, "float32")
    function = with_gradients(lambda x, w, b: bs.matmul(x, w, layout, bias=b, activation="relu"))
    ops = "Matmul", "EpilogueGrad", "SampledMatmul"
    results = run(mode, function, (x, blocks, bias, dy), ops)
    y = dense.matmul(x, blocks, own, bias, activation="relu")["y"]
    dz, dbias = dense.epilogue_grad(dy, y, "relu").values()
    dx = dense.matmul(dz, blocks, own, transpose=True)["y"]
    assert_all_close(
        results, {"y": y, "dx": dx, **dense.sampled_matmul(x, dz, own), "dbias": dbias}
    )


@each_mode
@each_dtype
def test_layer_norm(rng, mode, dtype):
    x, dy = normal(rng, (2, 7, 96), dtype)
    gamma, beta = normal(rng, (2, 96), "float32")
    results = run(mode, with_gradients(bs.layer_norm), (x, gamma, beta, dy), ["Norm", "NormGrad"])
    exact = dense.norm(x, gamma, beta) | dense.norm_grad(dy, x, gamma, beta)
    assert_all_close(results, {name: exact[name] for name in ("y", "dx", "dgamma", "dbeta")})


@each_mode
def test_fused_norm_with_a_seed(rng, mode):
    """The seed has to be in device memory, where TensorFlow does not keep int32."""
    x, residual = normal(rng, (2, 5, 40), "float32")
    seed = np.int64([3, -4])

    def function(x, residual, seed):
        options = {"kind": "rms", "residual": residual, "dropout": 0.5, "seed": seed}
        return bs.fused_norm(x, **options)[:2]

    exact = dense.norm(x, residual=residual, seed=seed, kind="rms", dropout=0.5, epsilon=1e-6)
    results = run(mode, function, (x, residual, seed), ["Norm"])
    assert_all_close(results, {"y": exact["y"], "total": exact["total"]})


@each_mode
def test_l2_normalize(rng, mode):
    own, layout = layouts(rng)
    w, dy, gain = own.weights(rng, "float32"), own.weights(rng, "float32"), normal(rng, 64, "f4")
    function = with_gradients(lambda w, gain: bs.l2_normalize(w, layout, gain))
    results = run(mode, function, (w, gain, dy), ["L2Normalize", "L2NormalizeGrad"])
    exact = dense.l2_normalize(w, own, gain, dy=dy)
    assert_all_close(results, {name: exact[name] for name in ("y", "dweights", "dgain")})


@each_mode
@each_dtype
def test_conv(rng, mode, dtype):
    own, layout = layouts(rng)
    geometry = Geometry((6, 5), (3, 2), (2, 1), (1, 2), "same")
    x, dy = normal(rng, (2, 6, 5, 48), dtype), normal(rng, (2, 3, 5, 64), dtype)
    filters = own.weights(rng, dtype, geometry.taps)
    options = {"strides": (2, 1), "dilations": (1, 2), "padding": "same"}
    function = with_gradients(lambda x, filters: bs.conv(x, filters, layout, **options))
    results = run(mode, function, (x, filters, dy), ["Conv", "ConvFilterGrad"])
    x, dy, kernel = dense.wide(x), dense.wide(dy), own.unpack(dense.wide(filters))
    exact = {"y": geometry.conv(x, kernel), "dx": geometry.adjoint(dy, kernel)}
    assert_all_close(results, exact | {"dfilters": own.pack(geometry.kernel_grad(x, dy))})


@each_mode
@each_dtype
def test_attention_with_a_table_and_an_offset_on_the_device(rng, mode, dtype):
    (query, dy), (key, value) = (normal(rng, (2, 1, n, 2, 16), dtype) for n in (9, 70))
    table = rng.random((10, 10)) < 0.7
    mask = bs.masks.Blocks(table, 7) & bs.masks.Causal()

    def function(offset, *arrays):
        return with_gradients(lambda *x: bs.attention(*x, mask, query_offset=offset))(*arrays)

    arrays = (np.int64(50), query, key, value, dy)
    results = run(mode, function, arrays, ["Attention", "AttentionGrad"])
    i, j = np.ogrid[50:59, :70]
    kept = np.broadcast_to(table[i // 7, j // 7] & (j <= i), (1, 2, 9, 70))
    exact = dense_attention.attention(query, key, value, kept=kept, doutput=dy)
    assert_all_close(
        results, {name: exact[name] for name in ("output", "dquery", "dkey", "dvalue")}
    )


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_compat_matmul_on_axis_0(rng, mode):
    op = bs.compat.BlocksparseMatMul(np.ones((2, 2)), 16)
    x, w = normal(rng, (32, 20), "float32"), normal(rng, op.w_shape, "float32")
    (y,) = run(mode, lambda x, w: [op(x, w)], (x, w), ["Matmul"])
    assert_close(y, dense.wide(np.block([[w[0], w[2]], [w[1], w[3]]])).T @ x)


class Product:
    """A small matmul whose layout no other has used."""

    made = 0

    def __init__(self, rng):
        Product.made += 1
        own, self.layout = layouts(rng, (2, 4 + Product.made))
        self.arrays = normal(rng, (9, 32), "float32"), own.weights(rng, "float32")
        self.exact = dense.matmul(*self.arrays, own)["y"]

    def __call__(self, x, blocks):
        return (bs.matmul(x, blocks, self.layout),)

    def run(self, mode, device=GPUS[0]):
        return run(mode, self.__call__, self.arrays, ["Matmul"], device)[0]


@each_mode
def test_each_gpu_has_its_own_table_and_stream(rng, mode):
    product = Product(rng)
    for device in GPUS:
        with tf.device(device):
            on_stream = f"launches on {int(compute_stream())}"
        with driver.counting("cuLaunchKernel", "cuMemcpyHtoDAsync", on_stream) as calls:
            assert_close(product.run(mode, device), product.exact)
        assert calls[on_stream] == calls["cuLaunchKernel"] > 0
        assert calls["cuMemcpyHtoDAsync"] == 1


@each_mode
def test_tf32_follows_tensorflows_switch(rng, mode):
    product = Product(rng)
    tf.config.experimental.enable_tensor_float_32_execution(True)
    try:
        rounded = product.run(mode)
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(False)
    assert_close(rounded, product.exact, tolerance=TOLERANCE_TF32)
    assert abs(rounded - product.exact).max() > 1e-4
    assert_close(product.run(mode), product.exact)


@each_mode
def test_a_hundred_steps_load_once_and_never_wait(rng, mode):
    product = Product(rng)
    step = MODES[mode](product.__call__)
    with tf.device(GPUS[0]):
        inputs = [tf.identity(array) for array in product.arrays]
        with driver.counting(*STEADY) as first:
            step(*inputs)
        with driver.counting(*STEADY, "cuLaunchKernel") as later:
            results = [step(*inputs)[0] for _ in range(99)]
    assert_close(results[-1].numpy(), product.exact)
    assert first["cuModuleLoadData"] <= 1  # an earlier test may have loaded it
    assert first["cuMemAllocAsync"] == first["cuMemcpyHtoDAsync"] == 1
    assert later == {**dict.fromkeys(STEADY, 0), "cuLaunchKernel": 99}


def test_many_threads_on_both_gpus(rng):
    product = Product(rng)

    def work(index):
        with tf.device(GPUS[index % 2]):
            return product(*product.arrays)[0].numpy()

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(work, range(64)))
        with driver.counting("cuMemcpyHtoDAsync") as calls:  # first calls may each upload a copy
            results += pool.map(work, range(64))
    assert calls["cuMemcpyHtoDAsync"] == 0
    assert_close(results[0], product.exact)
    assert len({result.tobytes() for result in results}) == 1


@each_mode
@pytest.mark.parametrize(
    ("function", "result", "kind", "message"),
    [
        (
            "cuLaunchKernel",
            701,
            tf.errors.InternalError,
            r"kernel matmul\w+ \(grid .*OUT_OF_RESOURCES",
        ),
        (
            "cuMemAllocAsync",
            2,
            tf.errors.ResourceExhaustedError,
            r"cuMemAllocAsync .*\(out of memory\)",
        ),
    ],
)
def test_driver_failures_become_errors(rng, mode, function, result, kind, message):
    product = Product(rng)
    with (
        driver.failing(function, result),
        pytest.raises(kind, match=rf"float32\[9, 32\].*{message}"),
    ):
        product.run(mode)
    assert_close(product.run(mode), product.exact)


def fit(device, x, y):
    keras.utils.set_random_seed(0)
    with tf.device(device):
        model = keras.Sequential(
            [
                keras.Input((32,)),
                bs.layers.BlockSparseDense(64, density=0.5, block_size=16, activation="gelu"),
                bs.layers.LayerNormalization(),
                bs.layers.BlockSparseDense(16, density=1.0, block_size=16),
                bs.layers.RMSNormalization(),
            ]
        )
        # XLA would compile the optimiser to kernels of its own, which cannot run here.
        model.compile(keras.optimizers.SGD(0.5), "mse", jit_compile=False)
        return model.fit(x, y, batch_size=16, epochs=3, shuffle=False, verbose=0).history["loss"]


def test_keras_fit_matches_the_cpu(rng):
    x = normal(rng, (48, 32), "float32")
    expected = fit("/CPU:0", x, x[:, :16])
    before = load_native().call_counts()
    losses = fit(GPUS[0], x, x[:, :16])
    after = load_native().call_counts()
    assert after["cpu"] == before["cpu"]
    assert after["cuda"]["NormGrad"] - before["cuda"]["NormGrad"] == 2 * 9
    np.testing.assert_allclose(losses, expected, rtol=1e-5)
    assert losses[-1] < losses[0]
