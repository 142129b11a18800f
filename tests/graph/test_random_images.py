"""`optimize` on random convolutional graphs, against NumPy in float64, element by element.

Each graph is drawn from its seed alone: `check(SEED)` runs one again.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs
from kernels.dense_conv import Geometry
from ops.harness import calls

SEEDS = 40  # in each test
TOLERANCE = 2e-5  # for each element, of its result's largest
ACTIVATIONS = {
    "relu": (tf.nn.relu, lambda x: np.maximum(x, 0)),
    "relu6": (tf.nn.relu6, lambda x: np.clip(x, 0, 6)),
    "silu": (tf.nn.silu, lambda x: x * (1 + np.tanh(x / 2)) / 2),
    "hard swish": (lambda x: x * tf.nn.relu6(x + 3) / 6, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "hard swish about 2": (
        lambda x: x * tf.nn.relu6(x + 2) / 6,
        lambda x: x * np.clip(x + 2, 0, 6) / 6,
    ),
    "clip at 1": (lambda x: tf.clip_by_value(x, 0, 1), lambda x: np.clip(x, 0, 1)),
    "leaky relu": (lambda x: tf.nn.leaky_relu(x, 0.25), lambda x: np.maximum(x, x / 4)),
}


@dataclasses.dataclass(eq=False)
class Image:
    exact: np.ndarray  # with its channels last, whatever the graph's layout
    make: Callable | None = None  # its tensor, from those of `inputs`
    inputs: tuple = ()

    @property
    def sizes(self):
        return self.exact.shape[1:-1]

    @property
    def channels(self):
        return self.exact.shape[-1]


class Network:
    """Draws a graph, and works out each value of it on the way."""

    def __init__(self, seed):
        self.rng, self.steps, self.images = np.random.default_rng(seed), [], []
        self.rank, self.is_first = self.pick(1, 2, 2, 2, 3), self.pick(False, False, True)
        letters = "DHW"[-self.rank :]
        self.format = f"NC{letters}" if self.is_first else f"N{letters}C"
        self.axes = tuple(range(1 + self.is_first, 1 + self.is_first + self.rank))
        self.channel_axis = 1 if self.is_first else -1
        sizes = self.each_axis(*range(1, (40, 13, 7)[self.rank - 1]))
        self.input = x = Image(np.float64(self.normal(self.pick(1, 2, 3), *sizes, self.width())))
        blocks = [self.unit] * 3 + [self.residual] * 2
        blocks += [self.pool, self.pad, self.scale, self.gains, self.concat, self.subsample]
        for block in self.rng.permutation([self.unit, *self.rng.choice(blocks, 4)]):
            x = block(x)
        # A second reader of a value forbids most fusions across it.
        self.results = [x, *[self.pick(*self.images) for _ in range(self.pick(0, 0, 1, 2))]]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def each_axis(self, *options):
        return tuple(self.pick(*options) for _ in range(self.rank))

    def width(self):
        return self.pick(1, 3, 6, 16, 20, 32)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def ordered(self, batch, sizes, channels):
        return [batch, channels, *sizes] if self.is_first else [batch, *sizes, channels]

    def laid_out(self, array):
        return np.moveaxis(array, -1, self.channel_axis)

    def add(self, words, exact, make, *inputs):
        names = [self.images.index(x) if x.make else "x" for x in inputs]
        self.steps.append(f"{len(self.images)} = {words} of {names}: {exact.shape}")
        self.images.append(Image(exact, make, inputs))
        return self.images[-1]

    def function(self, x):
        tensors = {self.input: x}
        for image in self.images:
            tensors[image] = image.make(*[tensors[each] for each in image.inputs])
        return [tensors[image] for image in self.results]

    def geometry(self, x, taps, strides, dilations, keeps_sizes=False):
        same = Geometry(x.sizes, taps, strides, dilations, "same")
        valid = dataclasses.replace(same, padding=((0, 0),) * self.rank)
        if keeps_sizes or min(valid.outputs()) < 1:
            return same, "SAME"
        return self.pick((same, "SAME"), (valid, "VALID"))

    def conv(self, x, outputs=None, keeps_sizes=False, taps=None, strides=None):
        ones, channels = (1,) * self.rank, x.channels
        taps = taps or self.pick(ones, self.each_axis(1, 2, 3, 3, 5 if self.rank < 3 else 2))
        strides = strides or self.pick(ones, ones if keeps_sizes else self.each_axis(1, 2, 2, 3))
        dilations = self.pick(ones, ones, self.each_axis(1, 2, 3)) if strides == ones else ones
        geometry, padding = self.geometry(x, taps, strides, dilations, keeps_sizes)
        groups = self.pick(1, 1, 2, channels)
        outputs = outputs or (groups * self.pick(1, 1, 2, 5) if groups > 1 else self.width())
        groups = 1 if channels % groups or outputs % groups else groups
        kernel = self.normal(*taps, channels // groups, outputs)
        kernel /= np.sqrt(kernel[..., 0].size)
        parts = zip(np.split(x.exact, groups, -1), np.split(kernel, groups, -1), strict=True)
        exact = np.concatenate([geometry.conv(*part) for part in parts], -1)
        is_depthwise = self.rank == 2 and groups == channels and strides[0] == strides[1]
        # `tf.nn.convolution` dilates with SpaceToBatchND, and these with an attribute.
        op = self.pick(tf.nn.convolution, (tf.nn.conv1d, tf.nn.conv2d, tf.nn.conv3d)[self.rank - 1])

        def make(x):
            if is_depthwise:
                filters, steps = kernel.reshape(*taps, channels, -1), self.ordered(1, strides, 1)
                return tf.nn.depthwise_conv2d(x, filters, steps, padding, self.format, dilations)
            if op is tf.nn.convolution:
                return op(x, kernel, strides, padding, self.format, dilations)
            steps, gaps = (self.ordered(1, each, 1) for each in (strides, dilations))
            return op(x, kernel, steps, padding, self.format, gaps)

        return self.add(f"convolution in {groups} groups, {geometry}", exact, make, x)

    def pool(self, x):
        x = self.pick(self.pad, lambda x: x)(x)
        taps, strides = self.each_axis(1, 2, 3), self.each_axis(1, 2, 3)
        geometry, padding = self.geometry(x, taps, strides, (1,) * self.rank)
        pads = [(0, 0), *geometry.pads(), (0, 0)]
        padded, axes = np.pad(x.exact, pads, constant_values=np.nan), range(1, self.rank + 1)
        windows = np.lib.stride_tricks.sliding_window_view(padded, taps, tuple(axes))
        windows = windows[:, *[slice(None, None, stride) for stride in strides]]
        op, reduce = self.pick((tf.nn.max_pool, np.nanmax), (tf.nn.avg_pool, np.nanmean))
        exact = reduce(windows, tuple(-axis for axis in axes))

        def make(x):
            return op(x, list(taps), list(strides), padding, self.format)

        return self.add(f"{op.__name__}, {geometry}", exact, make, x)

    def pad(self, x):
        pads = list(zip(self.each_axis(0, 1, 2), self.each_axis(0, 1, 3), strict=True))
        value, more = self.pick(0, 0, 0, 1), self.pick((0, 0), (0, 0), (0, 0), (1, 1))
        exact = np.pad(x.exact, [(0, 0), *pads, more], constant_values=value)
        pads = self.ordered((0, 0), pads, more)
        return self.add(
            f"{pads} of {value}", exact, lambda x: tf.pad(x, pads, constant_values=value), x
        )

    def scale(self, x):
        for _ in range(self.pick(1, 2, 3)):
            ones = (1,) * self.rank
            by_channel, by_column = (1, *ones, x.channels), (*ones, x.sizes[-1], 1)
            shape = self.pick(*[by_channel] * 4, (1, *ones, 1), by_column)
            numbers = self.normal(*shape)
            numbers += np.sign(numbers) / 2
            x = self.pick(*[self.arithmetic] * 3, self.bias, self.batch_norm)(x, numbers)
        return x

    def arithmetic(self, x, numbers):
        forms = {
            "x * c": lambda x, c: x * c,
            "x + c": lambda x, c: x + c,
            "x - c": lambda x, c: x - c,
            "x / c": lambda x, c: x / c,
            "c - x": lambda x, c: c - x,
        }
        name, term = self.pick(*forms), tf.constant(self.laid_out(numbers))
        exact = forms[name](x.exact, numbers)
        return self.add(f"{name}, {numbers.shape}", exact, lambda x: forms[name](x, term), x)

    def bias(self, x, _):
        bias = self.normal(x.channels)
        return self.add("bias", x.exact + bias, lambda x: tf.nn.bias_add(x, bias, self.format), x)

    def batch_norm(self, x, numbers):
        if self.rank == 1:  # which the op does not take
            return self.arithmetic(x, numbers)
        gain, offset, mean, variance = self.normal(4, x.channels)
        given = gain, offset, mean, variance**2 + 0.5
        exact = (x.exact - mean) / np.sqrt(np.float64(given[-1]) + 0.125) * gain + offset

        def make(x):
            return tf.compat.v1.nn.fused_batch_norm(x, *given, 0.125, self.format, False)[0]

        return self.add("batch norm", exact, make, x)

    def activate(self, x):
        if not (name := self.pick(None, None, "relu", *ACTIVATIONS)):
            return x
        make, exact = ACTIVATIONS[name]
        return self.add(name, exact(x.exact), make, x)

    def unit(self, x, **options):
        x = x if options else self.pick(self.pad, self.activate)(x)
        return self.activate(self.scale(self.conv(x, **options)))

    def mean(self, x):
        exact = x.exact.mean(tuple(range(1, self.rank + 1)), keepdims=True)
        return self.add("mean", exact, lambda x: tf.reduce_mean(x, self.axes, True), x)

    def residual(self, x):
        strides = self.pick(None, None, self.each_axis(1, 2))
        y = self.scale(self.conv(x, x.channels, True, strides=strides))
        if strides:
            x = self.conv(x, x.channels, True, (1,) * self.rank, strides)
        x = self.pick(x, x, x, x, y, None) or self.mean(x)
        a, b = self.pick((x, y), (y, x))
        return self.activate(self.add("sum", a.exact + b.exact, tf.add, a, b))

    def gains(self, x):
        source = self.pick(self.mean, self.mean, lambda x: x)(x)
        gains = self.conv(source, self.pick(x.channels, x.channels, 1), True)
        gains = self.add("tanh", np.tanh(gains.exact), tf.tanh, gains)
        a, b = self.pick((x, gains), (gains, x))
        product = self.add("product", a.exact * b.exact, tf.multiply, a, b)
        return self.pick(self.conv, self.residual)(product)

    def concat(self, x):
        axis = self.pick(-1, -1, 1)
        y = self.unit(x, outputs=x.channels, keeps_sizes=True)
        own = self.channel_axis if axis < 0 else self.axes[0]
        exact = np.concatenate([x.exact, y.exact], axis)
        return self.add("concatenation", exact, lambda *parts: tf.concat(parts, own), x, y)

    def subsample(self, x):
        """A stride that may move up."""
        x = self.residual(self.unit(x, keeps_sizes=True))
        return self.conv(x, taps=(1,) * self.rank, strides=self.each_axis(2, 2, 3))


def check(seed):
    """Gives the report, once the graph has its values with known sizes and with unknown ones."""
    network, lines = Network(seed), []
    x = tf.constant(network.laid_out(network.input.exact), tf.float32)
    unknown = network.ordered(None, [None] * network.rank, network.input.channels)
    story = "\n".join([f"seed {seed}, {network.format}, x: {x.shape}", *network.steps])

    def with_shapes(x):
        results = network.function(x)
        return results, [tf.shape(y) for y in results]

    fast = bs.optimize(with_shapes, target="cpu", report=lines.append)
    for shape in x.shape, unknown:
        function = fast.get_concrete_function(tf.TensorSpec(shape))
        with calls() as ran:
            results, shapes = function(x)
        assert [y.shape for y in results] == [tuple(each) for each in shapes], story
        for op in function.graph.get_operations():
            if op.type.startswith("TfBlocksparse"):  # None may run only to give its shape.
                assert {each.type for each in op.outputs[0].consumers()} != {"Shape"}, story
        for y, image in zip(results, network.results, strict=True):
            exact, words = network.laid_out(image.exact), f"as {shape}, {story}"
            assert y.shape == exact.shape, words
            np.testing.assert_allclose(y, exact, 0, TOLERANCE * abs(exact).max(), err_msg=words)
        left = [line for line in "\n".join(lines).splitlines() if "left, as" in line]
        assert all("depth multiplier" in line for line in left), story
        assert left or ran.keys() & {"PackedConv", "DepthwiseConv"}, story
    return "\n".join(lines)


@pytest.mark.parametrize("first", [0, SEEDS])
def test_random_networks_keep_their_values(first, monkeypatch):
    monkeypatch.setenv("TF_BLOCKSPARSE_PASSES", "verify")
    reports, failures = "", {}
    with calls() as ran:
        for seed in range(first, first + SEEDS):
            try:
                reports += check(seed)
            except Exception as error:
                failures[seed] = f"seed {seed}: {error}"
    assert not failures, "\n\n".join([f"seeds {list(failures)}", *failures.values()])
    assert ran.keys() >= {"PackedConv", "DepthwiseConv", "Pool"}
    for words in "folded", "a residual", "with gains", "a stride passes over", "relu6", "swish":
        assert words in reports
