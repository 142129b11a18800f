"""The norm family, forward and backward."""

import numpy as np
import pytest

from . import dense
from .backends import Cpu
from .checks import (
    DTYPES,
    assert_close,
    assert_quantized,
    case_id,
    normal,
    pairwise,
    parameter,
    present,
)

KINDS = ["layer", "rms"]
SEED = np.int64([-7, 2**40 + 1])
each_dtype = pytest.mark.parametrize("dtype", DTYPES)
each_kind = pytest.mark.parametrize("kind", KINDS)


def check_forward(backend, inputs, options, keep_unquantized=True, in_place=False, offset=False):
    attributes = {**options, "keep_unquantized": keep_unquantized}
    pairs = {"y": "x", "total": "residual"} if in_place else {}
    written = backend.call("Norm", inputs, attributes).outputs
    aliases = {out: name for out, name in pairs.items() if name in inputs and out in written}
    outputs = backend.run("Norm", inputs, attributes, offset=offset, aliases=aliases)
    exact = dense.norm(**inputs, **options, total=outputs.get("total"))
    for name, actual in outputs.items():
        if name == "quantized":
            assert_quantized(actual, exact[name])
        else:
            assert_close(actual, exact[name], name, floor=0.1 * (name == "mean"))
    return outputs


def check_backward(backend, dy, inputs, options, dtotal=None, save="input", offset=False):
    """The forward results come from NumPy, so each direction is checked alone."""
    x, residual = inputs["x"], inputs.get("residual")
    total = dense.norm(**inputs, **options)["total"].astype(inputs.get("residual", x).dtype)
    forward = dense.norm(**inputs, **options, total=total)
    y = forward["y"].astype(x.dtype) if save == "output" else None
    if options.get("activation") == "relu":  # rounding may put these on either side of the kink
        linear = dense.norm(**inputs, **{**options, "activation": "none"}, total=total)["y"]
        dy = np.where(abs(linear) < 1e-4, 0, dy).astype(dy.dtype)
    shared = present(
        dtotal=dtotal, **{name: inputs.get(name) for name in ("gamma", "beta", "seed")}
    )
    has_mean = options["kind"] == "layer" and y is None
    arrays = present(
        dy=dy,
        saved=total if y is None else y,
        mean=forward["mean"].astype("float32") if has_mean else None,
        rstd=forward["rstd"].astype("float32"),
        bias=inputs.get("bias"),
        **shared,
    )
    form = "none" if residual is None else "same" if residual.dtype == x.dtype else "float32"
    attributes = {**options, "save": save, "residual": form}
    outputs = backend.run("NormGrad", arrays, attributes, offset=offset)
    exact = dense.norm_grad(dy, total, **shared, **options, y=y)
    # Rows of one or two have next to no gradient, and nor has a dy that equals x: it is what is
    # left when its terms cancel.
    cancels = dy.size > 0 and (dy.size <= 2 * forward["rstd"].size or np.array_equal(dy, total))
    floor = np.sqrt(np.mean(forward["rstd"] ** 2)) if cancels else 0
    for name, actual in outputs.items():
        assert_close(actual, exact[name], name, floor=floor * (name not in ("dgamma", "dbeta")))
    return outputs


def check(
    backend,
    rng,
    shape,
    dtype,
    *,
    gamma="same",
    beta="same",
    bias=None,
    residual=None,
    smooth_scale=None,
    quantize="none",
    keep_unquantized=True,
    dtotal=False,
    save="input",
    in_place=False,
    offset=False,
    **options,
):
    features = shape[options.get("axis", -1) :][: options.get("num_axes", 1)]
    inputs = present(
        x=normal(rng, shape, dtype, 0.5, 2),
        gamma=parameter(rng, features, dtype, gamma, 1, 0.15),
        beta=parameter(rng, features, dtype, beta, 0, 0.5),
        bias=parameter(rng, features, dtype, bias),
        residual=parameter(rng, shape, dtype, residual),
        seed=SEED if options.get("dropout") else None,
    )
    smoothing = present(smooth_scale=parameter(rng, features, dtype, smooth_scale, 1, 0.2))
    quantizing = {**options, "quantize": quantize}
    outputs = check_forward(
        backend, inputs | smoothing, quantizing, keep_unquantized, in_place, offset
    )
    assert ("y" in outputs, "scale" in outputs) == (keep_unquantized, quantize != "none")
    dtotal = normal(rng, shape, outputs["total"].dtype) if dtotal and "total" in outputs else None
    check_backward(backend, normal(rng, shape, dtype), inputs, options, dtotal, save, offset)


RAGGED = [1, 2, 3, 7, 17, 33, 100, 255, 769, 1000, 2049, 4100, 8191, 12296, 40000, 131073]
REGULAR = [*(2**power for power in range(3, 16)), 768, 1536, 3072, 5120]


@each_dtype
@pytest.mark.parametrize("width", sorted(RAGGED + REGULAR))
def test_widths(backend, rng, dtype, width):
    shape = (max(2, min(37, 9000 // width)), width)
    check(backend, rng, shape, dtype, kind="layer")
    check(backend, rng, shape, dtype, kind="rms", gamma="float32", beta=None)


@each_dtype
@pytest.mark.parametrize("width", [*REGULAR, 3, 100, 769, 2049, 8191, 40001])
@pytest.mark.every_chip
def test_widths_with_every_stage(backend, rng, dtype, width):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    stages = {
        "bias": pick("same", "float32"),
        "residual": pick("same", "float32"),
        "dropout": 0.25,
        "quantize": pick("int8", "float8_e4m3fn"),
        "smooth_scale": "float32",
        "dtotal": True,
        **pick({"activation": "relu"}, {"save": "output"}),
    }
    shape = (max(2, min(19, 5000 // width)), width)
    check(backend, rng, shape, dtype, kind=pick(*KINDS), **stages)


@pytest.mark.every_chip
@each_dtype
@pytest.mark.parametrize("width", [8192, 12296, 16384])
def test_wide_rows_with_few_parameters(backend, rng, dtype, width):
    """A GPU holds wider rows on chip when less shared memory goes to parameters."""
    check(backend, rng, (4, width), dtype, kind="rms", beta=None, residual="same", dtotal=True)


def is_allowed(case):
    needs_quantize = case["smooth_scale"] or not case["keep_unquantized"]
    if needs_quantize and case["quantize"] == "none":
        return False
    return case["save"] == "input" or case["activation"] == "none"


OPTIONS = pairwise(
    is_allowed,
    dtype=DTYPES,
    kind=KINDS,
    # (shape, axis, num_axes)
    view=[
        ((9, 192), -1, 1),
        ((2, 3, 774), 2, 1),
        ((3, 3072), 1, 1),
        ((2, 36006), -1, 1),
        ((5, 4, 6), 1, 2),
        ((3, 30, 5, 7), 1, 1),
        ((48, 64), 0, 1),
    ],
    groups=[1, 2, 3],
    gamma=[None, "same", "float32"],
    beta=[None, "same", "float32"],
    bias=[None, "same", "float32"],
    residual=[None, "same", "float32"],
    dropout=[0.0, 0.1],
    gamma_offset=[0.0, 1.0],
    activation=["none", "relu"],
    quantize=["none", "int8", "float8_e4m3fn"],
    smooth_scale=[None, "same", "float32"],
    keep_unquantized=[True, False],
    dtotal=[False, True],
    save=["input", "output"],
    in_place=[False, True],
    offset=[False, True],
)


@pytest.mark.every_chip
@pytest.mark.parametrize("case", OPTIONS, ids=case_id)
def test_options(backend, rng, case):
    case = dict(case)
    shape, axis, num_axes = case.pop("view")
    check(backend, rng, shape, axis=axis, num_axes=num_axes, **case)


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        ("float32", 40, {"kind": "rms", "groups": 5}),
        ("float16", 769, {"kind": "layer", "in_place": True}),
        ("bfloat16", 1024, {"kind": "layer"}),
        ("bfloat16", 4096, {"kind": "rms", "bias": "same", "residual": "same", "dtotal": True}),
        ("float16", 512, {"kind": "layer", "dropout": 0.5, "quantize": "int8"}),
        ("float32", 16384, {"kind": "layer"}),
    ],
)
def test_more_rows_than_fit_at_once(backend, rng, dtype, width, options):
    check(backend, rng, (90_000 * backend.processors // width + 1, width), dtype, **options)


def test_more_rows_than_a_grid_axis_holds(backend, rng):
    check(backend, rng, (65536, 8), "float32", kind="rms")
    check(backend, rng, (65537, 3, 2), "float16", kind="layer", axis=1)


@each_dtype
@pytest.mark.parametrize("shape", [(1, 3, 5000), (2, 700, 3), (40, 16, 33), (1, 64, 256)], ids=str)
def test_middle_axis(backend, rng, dtype, shape):
    check(backend, rng, shape, dtype, kind="layer", axis=1)
    check(backend, rng, shape, dtype, kind="rms", axis=1, residual="same", in_place=True)


@each_dtype
@pytest.mark.parametrize("width", [24, 1024, 40000])
@pytest.mark.parametrize("how", ["in_place", "offset"])
def test_placement(backend, rng, dtype, width, how):
    for residual in None, "same":
        check(backend, rng, (3, width), dtype, kind="layer", residual=residual, **{how: True})


@each_kind
@pytest.mark.parametrize(("shape", "axis"), [((1, 0, 10), 2), ((3, 0), 1), ((2, 8, 0), 1)], ids=str)
def test_empty(backend, rng, kind, shape, axis):
    check(backend, rng, shape, "float16", kind=kind, axis=axis)
    check(backend, rng, shape, "float32", kind=kind, axis=axis, bias="same", quantize="int8")


LARGE_MEAN_SHAPES = [(5, 37), (4, 1024), (2, 8192), (2, 70001), (2, 300, 5)]


@pytest.mark.parametrize("shape", LARGE_MEAN_SHAPES, ids=str)
def test_large_mean(backend, rng, shape):
    check_forward(backend, {"x": normal(rng, shape, "float32", 1e4)}, {"axis": 1})


@pytest.mark.parametrize("shape", LARGE_MEAN_SHAPES, ids=str)
def test_large_mean_gradient(backend, rng, shape):
    """The saved mean is off by up to 5e-4 here, so the kernel has to centre the row again."""
    inputs = {"x": normal(rng, shape, "float32", 1e4), "gamma": normal(rng, shape[1], "float32")}
    check_backward(backend, normal(rng, shape, "float32"), inputs, {"kind": "layer", "axis": 1})


@each_dtype
@pytest.mark.parametrize("shape", [(9, 5), (9, 64), (4, 769), (3, 4096), (4, 20, 3)], ids=str)
def test_nan_stays_in_its_row(backend, rng, dtype, shape):
    x, dy = normal(rng, shape, dtype), normal(rng, shape, dtype)
    x.reshape(shape[0], -1)[1, -1] = np.nan
    rows = np.isnan(x).any(axis=1)
    elements = np.broadcast_to(rows[:, None], shape)
    for kind in KINDS:
        options = {"kind": kind, "axis": 1}
        outputs = backend.run("Norm", {"x": x}, {**options, "quantize": "int8"})
        statistics = {name: outputs[name] for name in ("mean", "rstd") if name in outputs}
        outputs |= backend.run("NormGrad", {"dy": dy, "saved": x, **statistics}, options)
        for name, expected in {"y": elements, "dx": elements, "rstd": rows, "scale": rows}.items():
            np.testing.assert_array_equal(np.isnan(outputs[name]), expected, name)


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([40000, 40001, 40002, 40003], [-1.3416, -0.4472, 0.4472, 1.3416]),
        ([1, 2, 3], [-1.2247, 0, 1.2247]),
    ],
)
def test_known_layer_norms(backend, x, y):
    np.testing.assert_allclose(backend.run("Norm", {"x": np.float32(x)})["y"], y, atol=1e-4)


def test_squares_do_not_overflow_float16(backend):
    x = np.full((2, 1024), 8000, "float16")
    assert (backend.run("Norm", {"x": x}, {"kind": "rms"})["y"] == 1).all()


def rms_dgamma(backend, x, gamma, **how):
    inputs = {"x": x, "gamma": np.float32(gamma)}
    return check_backward(backend, np.ones_like(x), inputs, {"kind": "rms"}, **how)["dgamma"]


def test_parameter_sums_are_kept_in_float32(backend):
    dgamma = rms_dgamma(backend, np.ones((4097, 64), "bfloat16"), np.ones(64))
    np.testing.assert_allclose(dgamma, 4097, atol=0.1)


def test_zero_gain(backend):
    x, gamma = np.float32([[1, 2, 3, 4]]), [1, 0, 1, 1]
    assert rms_dgamma(backend, x, gamma)[1] == pytest.approx(0.7303, abs=1e-4)


@pytest.mark.parametrize(
    ("dtype", "gamma", "beta", "offset"),
    [("float32", 0, 0, 0.0), ("float16", -1, 0, 1.0), ("bfloat16", 1e-3, 1, 0.0)],
)
@pytest.mark.parametrize("width", [8, 7])
def test_a_gain_that_y_has_lost_is_refused_or_nan(backend, rng, dtype, gamma, beta, offset, width):
    parameters = {"gamma": np.ones(width, dtype), "beta": np.zeros(width, dtype)}
    parameters["gamma"][5], parameters["beta"][5] = gamma, beta
    x, attributes = normal(rng, (3, width), dtype), {"save": "output", "gamma_offset": offset}
    results = backend.run("Norm", {"x": x, **parameters}, attributes)
    inputs = {"dy": x, "saved": results["y"], "rstd": results["rstd"], **parameters}
    if isinstance(backend, Cpu):
        with pytest.raises(ValueError, match=r"cannot recover feature 5 .*use save='input'"):
            backend.run("NormGrad", inputs, attributes)
    else:
        assert np.isnan(dense.wide(backend.run("NormGrad", inputs, attributes)["dgamma"])[5])


def test_zeros_give_no_gain_gradient(backend):
    assert not rms_dgamma(backend, np.zeros((70, 96), "float32"), np.ones(96)).any()


@pytest.mark.parametrize("quantize", dense.QUANTIZED_LIMITS)
@pytest.mark.parametrize("shape", [(3, 64), (3, 77), (3, 9, 4)], ids=str)
def test_a_row_of_zeros_quantizes_to_zeros(backend, rng, quantize, shape):
    x = normal(rng, shape, "float32")
    x[1] = 0
    outputs = check_forward(backend, {"x": x}, {"kind": "rms", "axis": 1, "quantize": quantize})
    assert not dense.wide(outputs["quantized"][1]).any()
    assert not outputs["scale"][1].any()


@pytest.mark.parametrize("rate", [1e-6, 0.1, 0.9])
def test_dropout_mask(backend, rate):
    inputs = {"x": np.ones((33, 520), "float32"), "seed": SEED}
    kept = backend.run("Norm", inputs, {"dropout": rate})["total"] != 0
    np.testing.assert_array_equal(kept, dense.dropout_factors(kept.shape, rate, SEED) != 0)
    assert kept.mean() == pytest.approx(1 - rate, abs=0.01)
