"""Calls of each public op, with their results and gradients in dense float64 NumPy.

The rules that hold for every op are tested on all of CASES, so a new op adds a class and entries.
"""

import numpy as np
import tensorflow as tf

import tf_blocksparse as bs
from kernels import dense, dense_attention
from kernels.checks import normal
from kernels.dense_conv import Geometry, Groups
from kernels.layouts import Layout
from tf_blocksparse.layouts._tiling import tile_matrix
from tf_blocksparse.ops import _windows as windows
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._elementwise import elementwise
from tf_blocksparse.ops._packed_matmul import packed_product
from tf_blocksparse.reference._elementwise import Instruction, Kind
from tf_blocksparse.reference._windows import Window

# With an empty block row and column, and blocks that overhang on both sides.
MASK = [[1, 0, 0, 1], [0, 0, 0, 0], [1, 1, 0, 1]]
DENSE = Layout.of(MASK, (8, 16), overhang=(3, 5))
LAYOUT = bs.BlockLayout(MASK, DENSE.block, DENSE.shape)
# Ragged, unordered and overlapping, with channels that no group has.
DENSE_GROUPS = Groups(
    [([4, 0, 2], [1, 5]), ([2], [6, 5, 0]), ([], [3]), ([1, 2, 5], [5, 2])], (7, 8)
)
GROUPS = bs.ChannelGroups(DENSE_GROUPS.lists, DENSE_GROUPS.shape)


def parameter_dtype(dtype):
    return "float64" if dtype == "float64" else "float32"


class Case:
    """Subclasses give inputs, __call__, exact and exact_gradients."""

    ops = frozenset()  # the native ops that the result and its gradients take
    rows = ("x", "residual", "a", "b", "y", "total")  # tensors whose first axis is the batch
    differentiable = ("y",)

    def make(self, rng, dtype="float32", batch=5):
        """Inputs, and a gradient for each differentiable output."""
        inputs = self.inputs(rng, dtype, batch)
        exact = self.exact(**inputs)
        dtypes = {"total": inputs["residual"].dtype} if "residual" in inputs else {}
        seeds = {n: normal(rng, exact[n].shape, dtypes.get(n, dtype)) for n in self.differentiable}
        return inputs, seeds


class Matmul(Case):
    def __init__(self, *parameters, **options):
        self.parameters, self.options = parameters, options
        has_epilogue = "bias" in parameters or "activation" in options
        self.ops = {"Matmul", "SampledMatmul", *["EpilogueGrad"] * has_epilogue}

    def inputs(self, rng, dtype, batch):
        inputs, outputs = DENSE.shape[:: -1 if self.options.get("transpose") else 1]
        arrays = {"x": normal(rng, (batch, 3, inputs), dtype), "blocks": DENSE.weights(rng, dtype)}
        if "bias" in self.parameters:
            arrays["bias"] = normal(rng, outputs, parameter_dtype(dtype))
        if "gate" in self.parameters:
            arrays["gate"] = np.array([0.5, 0, 2, -1, 1], parameter_dtype(dtype))
        return arrays

    def __call__(self, **inputs):
        return {"y": bs.matmul(layout=LAYOUT, **inputs, **self.options)}

    def exact(self, **inputs):
        return dense.matmul(layout=DENSE, **inputs, **self.options)

    def exact_gradients(self, inputs, seeds):
        x, blocks, gate = (dense.wide(inputs.get(name)) for name in ("x", "blocks", "gate"))
        transpose = self.options.get("transpose", False)
        z = self.exact(**inputs)["preactivation"]
        epilogue = dense.epilogue_grad(seeds["y"], z, self.options.get("activation"))
        dz = epilogue["dz"]
        ungated = dense.sampled_matmul(*((dz, x) if transpose else (x, dz)), DENSE)["blocks"]
        return {
            "x": dense.matmul(dz, blocks, DENSE, gate=gate, transpose=not transpose)["y"],
            "blocks": ungated if gate is None else ungated * gate[:, None, None],
            "bias": epilogue["dbias"],
            "gate": (ungated * np.where(DENSE.inside(), blocks, 0)).sum((1, 2)),
        }


class PackedMatmul(Case):
    """The weights are constants here, so that every way of running can hold them."""

    ops = frozenset({"PackedMatmul", "Matmul", "EpilogueGrad"})
    layout = bs.BlockLayout(MASK, 16, (45, 59))
    matrix = layout.unpack(np.random.default_rng(0).integers(-8, 9, (5, 16, 16)) / 16).numpy()
    tiling, tiles = tile_matrix(matrix)

    def inputs(self, rng, dtype, batch):
        return {
            "x": normal(rng, (batch, 3, 45), dtype),
            "bias": normal(rng, 59, parameter_dtype(dtype)),
        }

    def __call__(self, x, bias):
        tiles = tf.cast(self.tiles, x.dtype)
        return {"y": packed_product(Arguments("matmul"), x, self.tiling, tiles, None, bias, "relu")}

    def exact(self, x, bias):
        return {"y": np.maximum(dense.wide(x) @ self.matrix + dense.wide(bias), 0)}

    def exact_gradients(self, inputs, seeds):
        dz = dense.wide(seeds["y"]) * (self.exact(**inputs)["y"] > 0)
        return {"x": dz @ self.matrix.T, "bias": dz.sum((0, 1))}


class Windows(Case):
    """A packed convolution with all its operands, both depthwise ones, a concat and a pooling."""

    ops = frozenset(
        {
            "PackedConv",
            "DepthwiseConv",
            "ExpandedDepthwiseConv",
            "Concat",
            "Pool",
            "Conv",
            "EpilogueGrad",
        }
    )
    rows = ("x", "gains", "residual", "y")
    geometry = Geometry((5, 4), (3, 2), (1, 1), (1, 1), "same")
    window = Window(geometry.taps, geometry.strides, geometry.dilations, None)
    kernel = np.random.default_rng(0).integers(-8, 9, (3, 2, 7, 18)) / 32
    tiling, tiles = tile_matrix(kernel.reshape(-1, 18))
    filters = np.random.default_rng(1).integers(-8, 9, (3, 2, 18)) / 16
    expansion = np.random.default_rng(2).integers(-8, 9, (18, 18)) / 16

    def inputs(self, rng, dtype, batch):
        shapes = {"x": (batch, 5, 4, 7), "gains": (batch, 7), "residual": (batch, 5, 4, 18)}
        arrays = {name: normal(rng, shape, dtype) for name, shape in shapes.items()}
        return arrays | {"bias": normal(rng, 18, parameter_dtype(dtype))}

    def __call__(self, x, **others):
        inputs = {"x": x, "tiles": tf.cast(self.tiles, x.dtype), **others}
        y = windows.packed_conv(inputs, self.tiling, self.window, "none")
        filters = tf.cast(self.filters, x.dtype)
        y = windows.depthwise_conv({"x": y, "filters": filters}, self.window, "none")
        tiling, tiles = tile_matrix(self.expansion)
        weights = {"tiles": tf.cast(tiles, x.dtype), "filters": filters}
        y = windows.expanded_depthwise_conv(
            {"x": y, **weights}, tiling, self.window, "none", "none"
        )
        y = windows.concat([y[..., :5], y[..., 5:]])
        return {"y": windows.pool(y, "image_mean", Window.of_one_tap([1, 1]))}

    def exact(self, x, gains, residual, bias):
        x, gains, residual, bias = map(dense.wide, (x, gains, residual, bias))
        y = self.geometry.conv(x * gains[:, None, None], self.kernel) + bias + residual
        y = self.geometry.conv(y, self.filters[..., None] * np.eye(18))
        y = self.geometry.conv(y @ self.expansion, self.filters[..., None] * np.eye(18))
        return {"y": y.mean((1, 2), keepdims=True)}

    def exact_gradients(self, inputs, seeds):
        dy = np.broadcast_to(dense.wide(seeds["y"]) / 20, inputs["residual"].shape)
        dy = self.geometry.adjoint(dy, self.filters[..., None] * np.eye(18)) @ self.expansion.T
        dz = self.geometry.adjoint(dy, self.filters[..., None] * np.eye(18))
        dx = self.geometry.adjoint(dz, self.kernel)
        return {
            "x": dx * dense.wide(inputs["gains"])[:, None, None],
            "gains": (dx * dense.wide(inputs["x"])).sum((1, 2)),
            "residual": dz,
            "bias": dz.sum((0, 1, 2)),
        }


class GroupNorm(Case):
    ops = frozenset({"GroupNorm"})
    groups, epsilon = 3, 0.125

    def inputs(self, rng, dtype, batch):
        arrays = {name: normal(rng, 18, parameter_dtype(dtype)) for name in ("gain", "offset")}
        return {"x": normal(rng, (batch, 5, 4, 18), dtype, mean=0.5), **arrays}

    def __call__(self, x, gain, offset):
        return {"y": windows.group_norm(x, gain, offset, self.groups, self.epsilon, "none")}

    def exact(self, **inputs):
        return {"y": dense.group_norm(**inputs, groups=self.groups, epsilon=self.epsilon)}

    def exact_gradients(self, inputs, seeds):
        x, gain, dy = map(dense.wide, (inputs["x"], inputs["gain"], seeds["y"]))
        unit = dense.group_norm(x, 1, 0, self.groups, self.epsilon)

        def mean(values):
            means = values.reshape(len(x), 20, self.groups, 6).mean((1, 3))
            return np.repeat(means, 6, -1)[:, None, None]

        spread = np.sqrt(mean((x - mean(x)) ** 2) + self.epsilon)
        return {
            "x": (dy * gain - mean(dy * gain) - unit * mean(dy * gain * unit)) / spread,
            "gain": (dy * unit).sum((0, 1, 2)),
            "offset": dy.sum((0, 1, 2)),
        }


class Elementwise(Case):
    """tanh(x * gains + residual) * scale"""

    ops = frozenset({"Elementwise"})
    rows = ("x", "gains", "residual", "y")
    program = (
        *[(Kind.INPUT, 0), (Kind.INPUT, 2), (Kind.MULTIPLY, 0, 1), (Kind.INPUT, 1)],
        *[(Kind.ADD, 2, 3), (Kind.TANH, 4), (Kind.CONSTANT, 0), (Kind.MULTIPLY, 5, 6)],
    )

    def inputs(self, rng, dtype, batch):
        shapes = {"x": (batch, 5, 4, 18), "gains": (batch, 18), "residual": (batch, 5, 4, 18)}
        arrays = {name: normal(rng, shape, dtype) for name, shape in shapes.items()}
        return arrays | {"scale": normal(rng, 18, parameter_dtype(dtype))}

    def __call__(self, x, gains, residual, scale):
        program = [Instruction(*each) for each in self.program]
        return {"y": elementwise([x, residual, gains[:, None, None]], program, scale[None])}

    def exact(self, x, gains, residual, scale):
        x, gains, residual, scale = map(dense.wide, (x, gains, residual, scale))
        return {"y": np.tanh(x * gains[:, None, None] + residual) * scale}

    def exact_gradients(self, inputs, seeds):
        unit, dy = self.exact(**inputs | {"scale": 1})["y"], dense.wide(seeds["y"])
        dz = dy * dense.wide(inputs["scale"]) * (1 - unit**2)
        return {
            "x": dz * dense.wide(inputs["gains"])[:, None, None],
            "gains": (dz * dense.wide(inputs["x"])).sum((1, 2)),
            "residual": dz,
            "scale": (dy * unit).sum((0, 1, 2)),
        }


class GroupedMatmul(Case):
    ops = frozenset({"GroupedMatmul", "GroupedMatmulGrad", "EpilogueGrad"})

    def inputs(self, rng, dtype, batch):
        return {
            "x": normal(rng, (batch, 21), dtype),
            "weights": normal(rng, (3, 21, 18), dtype, 0, 0.2),
            "bias": normal(rng, (3, 18), parameter_dtype(dtype)),
        }

    @staticmethod
    def sizes(rows):
        """One group is empty, and some rows are in none."""
        return [rows // 4, rows * 0, rows // 2]

    def __call__(self, x, weights, bias):
        sizes = tf.stack(self.sizes(tf.shape(x)[0]))
        weights = tf.ensure_shape(weights, [None, 21, 18])  # as other ops' layouts say it
        return {"y": bs.grouped_matmul(x, weights, sizes, bias=bias, activation="gelu_tanh")}

    def exact(self, x, weights, bias):
        return dense.grouped_matmul(x, weights, self.sizes(len(x)), bias, activation="gelu_tanh")

    def exact_gradients(self, inputs, seeds):
        x, sizes = inputs["x"], self.sizes(len(inputs["x"]))
        dz = dense.epilogue_grad(seeds["y"], self.exact(**inputs)["preactivation"], "gelu_tanh")[
            "dz"
        ]
        return {
            "x": dense.grouped_matmul(dz, inputs["weights"], sizes, transpose=True)["y"],
            "weights": dense.grouped_matmul_grad(x, dz, sizes)["weights"],
            "bias": dense.grouped_matmul_grad(np.ones((len(x), 1)), dz, sizes)["weights"][:, 0],
        }


class SampledMatmul(Case):
    ops = frozenset({"SampledMatmul", "Matmul"})
    differentiable = ("blocks",)

    def inputs(self, rng, dtype, batch):
        sizes = zip("ab", DENSE.shape, strict=True)
        return {name: normal(rng, (batch, 3, size), dtype) for name, size in sizes}

    def __call__(self, a, b):
        return {"blocks": bs.sampled_matmul(a, b, LAYOUT)}

    def exact(self, a, b):
        return dense.sampled_matmul(a, b, DENSE)

    def exact_gradients(self, inputs, seeds):
        return {
            "a": dense.matmul(inputs["b"], seeds["blocks"], DENSE, transpose=True)["y"],
            "b": dense.matmul(inputs["a"], seeds["blocks"], DENSE)["y"],
        }


class Conv(Case):
    def __init__(self, geometry, layouts=(LAYOUT, DENSE), transpose=False, bias=False, **options):
        self.geometry, self.transpose, self.bias = geometry, transpose, bias
        self.layout, self.dense = layouts
        self.options = options
        self.ops = {"Conv", "ConvFilterGrad", *["EpilogueGrad"] * (bias or "activation" in options)}
        self.axis = 1 if options.get("data_format") == "channels_first" else -1

    def inputs(self, rng, dtype, batch):
        sizes = self.geometry.outputs() if self.transpose else self.geometry.sizes
        inputs, outputs = self.dense.shape[:: -1 if self.transpose else 1]
        arrays = {
            "x": np.moveaxis(normal(rng, (batch, *sizes, inputs), dtype), -1, self.axis),
            "filters": self.dense.weights(rng, dtype, self.geometry.taps),
        }
        if self.bias:
            arrays["bias"] = normal(rng, outputs, parameter_dtype(dtype))
        return arrays

    def __call__(self, **inputs):
        options = {n: getattr(self.geometry, n) for n in ("strides", "dilations", "padding")}
        options |= {"layout": self.layout, **self.options}
        if self.transpose:
            return {"y": bs.conv_transpose(output_shape=self.geometry.sizes, **inputs, **options)}
        return {"y": bs.conv(**inputs, **options)}

    def _linear(self, x, filters, transpose):
        kernel = self.dense.unpack(dense.wide(filters))
        return (self.geometry.adjoint if transpose else self.geometry.conv)(x, kernel)

    def _last(self, images):
        return np.moveaxis(dense.wide(images), self.axis, -1)

    def _preactivation(self, x, filters, bias=None):
        return self._linear(self._last(x), filters, self.transpose) + dense.wide(bias, 0)

    def exact(self, **inputs):
        y, _ = dense.activate(self._preactivation(**inputs), self.options.get("activation"))
        return {"y": np.moveaxis(y, -1, self.axis)}

    def exact_gradients(self, inputs, seeds):
        z, activation = self._preactivation(**inputs), self.options.get("activation")
        epilogue = dense.epilogue_grad(self._last(seeds["y"]), z, activation)
        x, dz = self._last(inputs["x"]), epilogue["dz"]
        kernel = self.geometry.kernel_grad(*((dz, x) if self.transpose else (x, dz)))
        dx = self._linear(dz, inputs["filters"], not self.transpose)
        return {
            "x": np.moveaxis(dx, -1, self.axis),
            "filters": self.dense.pack(kernel),
            "bias": epilogue["dbias"],
        }


class L2Normalize(Case):
    ops = frozenset({"L2Normalize", "L2NormalizeGrad"})
    rows = ()

    def __init__(self, taps=(), gain=False, layouts=(LAYOUT, DENSE)):
        self.taps, self.gain = taps, gain
        self.layout, self.dense = layouts

    def inputs(self, rng, dtype, batch):
        arrays = {"weights": self.dense.weights(rng, dtype, self.taps)}
        if self.gain:
            arrays["gain"] = normal(rng, self.dense.shape[1], parameter_dtype(dtype))
        return arrays

    def __call__(self, **inputs):
        return {"y": bs.l2_normalize(layout=self.layout, **inputs)}

    def exact(self, **inputs):
        return dense.l2_normalize(layout=self.dense, **inputs)

    def exact_gradients(self, inputs, seeds):
        results = self.exact(**inputs, dy=seeds["y"])
        return {name: results[f"d{name}"] for name in inputs}


class Norm(Case):
    """`parameters` names the optional inputs; "residual32" is a float32 residual."""

    ops = frozenset({"Norm", "NormGrad"})

    def __init__(self, kind, *parameters, axis=(2,), shape=(3, 22), **options):
        self.kind, self.parameters, self.axis, self.shape = kind, parameters, axis, shape
        self.options = options
        if options.get("dropout") or {"bias", "residual", "residual32"} & set(parameters):
            self.differentiable = ("y", "total")

    def inputs(self, rng, dtype, batch):
        shape = (batch, *self.shape)
        features = [shape[axis] for axis in self.axis]
        arrays = {"x": normal(rng, shape, dtype, mean=0.5)}
        for name in self.parameters:
            if name.startswith("residual"):
                own = dtype if name == "residual" else parameter_dtype(dtype)
                arrays["residual"] = normal(rng, shape, own)
            else:
                mean = 1.0 if name == "gamma" else 0.0
                arrays[name] = normal(rng, features, parameter_dtype(dtype), mean, 0.2)
        return arrays

    def __call__(self, **inputs):
        result = bs.fused_norm(kind=self.kind, axis=self.axis, **inputs, **self.options)
        return {name: value for name, value in result._asdict().items() if value is not None}

    def exact(self, **inputs):
        return self._dense(dense.norm, inputs)

    def exact_gradients(self, inputs, seeds):
        arrays = {name: inputs[name] for name in ("gamma", "beta") if name in inputs}
        arrays |= {f"d{name}": seed for name, seed in seeds.items()}
        results = self._dense(dense.norm_grad, {**arrays, "total": self.exact(**inputs)["total"]})
        return {name: results[f"d{name}"] for name in inputs}

    def _dense(self, function, arrays):
        """Axes that are not adjacent are moved to the end."""
        count = len(self.axis)
        adjacent = self.axis[-1] - self.axis[0] < count
        place = self.axis if adjacent else range(-count, 0)

        def move(values, source, target):
            data = {"x", "residual", "y", "total"}
            return {
                name: np.moveaxis(value, source, target) if name.lstrip("d") in data else value
                for name, value in values.items()
            }

        options = {name: value for name, value in self.options.items() if name != "save"}
        options.setdefault("epsilon", {"layer": 1e-5, "rms": 1e-6}[self.kind])
        moved = move(arrays, self.axis, place)
        results = function(**moved, kind=self.kind, axis=place[0], num_axes=count, **options)
        return move(results, place, self.axis)


class PlainNorm(Norm):
    def __call__(self, **inputs):
        function = bs.layer_norm if self.kind == "layer" else bs.rms_norm
        return {"y": function(**inputs)}


class Attention(Case):
    """Four query heads on two key heads. `masks` is one mask of the package and of the tests."""

    ops = frozenset({"Attention", "AttentionGrad"})
    rows = ("query", "key", "value", "y")

    def __init__(self, masks=(None, None), bias=None, lengths=(9, 70), **options):
        self.masks, self.bias, self.lengths, self.options = masks, bias, lengths, options

    def inputs(self, rng, dtype, batch):
        queries, keys = self.lengths
        shapes = {"query": (queries, 4, 6), "key": (keys, 2, 6), "value": (keys, 2, 5)}
        arrays = {name: normal(rng, (batch, *shape), dtype) for name, shape in shapes.items()}
        if self.bias is not None:
            arrays["bias"] = normal(rng, self.bias, parameter_dtype(dtype))
        return arrays

    def __call__(self, **inputs):
        return {"y": bs.attention(mask=self.masks[0], **inputs, **self.options)}

    def exact(self, **inputs):
        unused = np.zeros((*inputs["query"].shape[:3], 5))
        return {"y": self._dense(inputs, unused)["output"]}

    def exact_gradients(self, inputs, seeds):
        results = self._dense(inputs, seeds["y"])
        return {name: results[f"d{name}"] for name in inputs}

    def _dense(self, inputs, doutput):
        options = dict(self.options)
        names = {"key_mask", "segment_ids", "query_offset"} & set(options)
        shape = (len(doutput), 4, *self.lengths)
        kept = dense_attention.visible(self.masks[1], shape, **{n: options.pop(n) for n in names})
        return dense_attention.attention(**inputs, kept=kept, doutput=doutput, **options)


SPARSE = (
    bs.masks.Window(3, 1) | bs.masks.RandomBlocks(2, 4) & bs.masks.Strided(3, 2),
    dense_attention.band(-3, 1)
    | dense_attention.random_blocks(2, 4, 0) & dense_attention.strided(3, 2),
)
DROPOUT = {"dropout": 0.3, "seed": (-7, 2**40 + 1)}
CASES = {
    "matmul": Matmul(),
    "matmul-gelu": Matmul("bias", "gate", activation="gelu"),
    "matmul-transposed": Matmul("bias", activation="relu", transpose=True),
    "sampled_matmul": SampledMatmul(),
    "conv": Conv(Geometry((5, 6), (2, 2), (1, 2), (2, 2), "same"), bias=True, activation="gelu"),
    "conv_transpose": Conv(
        Geometry((9,), (2,), (2,), (3,), [(2, 1)]),
        (GROUPS, DENSE_GROUPS),
        transpose=True,
        bias=True,
        data_format="channels_first",
    ),
    "packed_matmul": PackedMatmul(),
    "windows": Windows(),
    "group_norm": GroupNorm(),
    "elementwise": Elementwise(),
    "grouped_matmul": GroupedMatmul(),
    "l2_normalize": L2Normalize(taps=(2,), gain=True),
    "layer_norm": PlainNorm("layer", "gamma", "beta"),
    "rms_norm": PlainNorm("rms"),
    "fused_norm": Norm("layer", "gamma", "beta", "bias", "residual", **DROPOUT),
    "fused_norm-output": Norm("rms", "gamma", "beta", "residual32", save="output", groups=2),
    "attention": Attention(SPARSE, query_offset=58),
    "attention-bias": Attention(bias=(4, 9, 70), scale=0.3, **DROPOUT),
}
# Options that reach no new code in any one mode, so they are run in fewer.
VARIANTS = {
    "matmul-silu": Matmul("gate", activation="silu", transpose=True),
    "matmul-bias": Matmul("bias"),
    "l2_normalize-plain": L2Normalize(),
    "l2_normalize-groups": L2Normalize((2, 3), True, (GROUPS, DENSE_GROUPS.apart())),
    "norm-middle": Norm("layer", "gamma", "beta", axis=(1,), shape=(12, 5), groups=3),
    "norm-two-axes": Norm("rms", "gamma", "bias", axis=(1, 2), gamma_offset=1.0),
    "norm-apart": Norm("layer", "gamma", "residual", axis=(1, 3), shape=(3, 4, 5), **DROPOUT),
    "norm-relu": Norm("layer", "gamma", "beta", activation="relu", epsilon=0.1),
    "norm-output": Norm("layer", "gamma", "beta", "residual", save="output", gamma_offset=0.5),
    "norm-dropout": Norm("rms", **DROPOUT),
}
