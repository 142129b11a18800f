"""A random transformer as a function that runs in its input's type, and inputs for it."""

import dataclasses
import random

import numpy as np
import tensorflow as tf

from .spellings import HEADS, HIDINGS, MIXINGS, PADDINGS, POSITIONS

WIDTH, HEAD_COUNT = 16, 2


@dataclasses.dataclass
class Layer:
    positions: str | None
    padding: str | None
    hidings: list[str]  # one for both masks together, or one for each
    low: float
    window: int
    mixing: str

    @classmethod
    def drawn(cls, rng):
        hidings = rng.choices(list(HIDINGS), k=rng.choice([1, 2]))
        can_be_infinite = set(hidings) <= {"where", "where not", "chosen bias"}
        return cls(
            positions=rng.choice([None, "causal", *rng.choices(list(POSITIONS), k=3)]),
            padding=rng.choice([None, "keys", "integer keys", *rng.choices(list(PADDINGS), k=2)]),
            hidings=hidings,
            low=rng.choice([-1e4, -1e9, -1e9, -np.inf if can_be_infinite else -1e30]),
            window=rng.randint(1, 3),
            mixing=rng.choice(["none", "none", *rng.choices(list(MIXINGS))]),
        )

    def hidden(self, scores, mask, shift):
        masks = [PADDINGS[self.padding](mask)] if self.padding else []
        if self.positions:
            masks.insert(0, POSITIONS[self.positions](tf.shape(scores)[3], self.window, shift))
        if len(masks) > len(self.hidings):
            first, second = masks
            masks = [first & second if second.dtype.is_bool else tf.cast(first, tf.int32) * second]
        low = tf.constant(float(np.float32(self.low)), scores.dtype)
        for hiding, kept in zip(self.hidings, masks, strict=False):
            scores = HIDINGS[hiding](scores, kept, low)
            # A low score absorbs a small one in float32, which decides what a blind query gets.
            scores = tf.cast(tf.cast(scores, tf.float32), scores.dtype)
        return scores


@dataclasses.dataclass
class Transformer:
    seed: int
    layers: list[Layer]
    heads: list[str]
    shares_mask: bool  # among the examples
    unknown: tuple[int, ...]  # axes
    target: str
    uses_xla: bool

    @classmethod
    def drawn(cls, seed):
        rng = random.Random(seed)
        first = Layer.drawn(rng)
        others = rng.choice([[], [first], [first], [Layer.drawn(rng)]])
        return cls(
            seed,
            layers=[first, *others],
            heads=rng.sample(list(HEADS), rng.choice([1, 1, 2])),
            shares_mask=rng.random() < 0.15,
            unknown=rng.choice([(), (0,), (1,), (0, 1), (0, 1)]),
            target=rng.choice(["cpu", "cpu", "cpu", "stock", "gpu"]),
            uses_xla=rng.random() < 0.15,
        )

    def __call__(self, x, mask, picks, shift):
        rng = np.random.default_rng(self.seed)

        def dense(x):
            weight = rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)).astype(np.float32)
            return tf.einsum("btd,de->bte", x, tf.constant(weight, x.dtype))

        def by_head(x):
            shape = [tf.shape(x)[0], tf.shape(x)[1], HEAD_COUNT, WIDTH // HEAD_COUNT]
            return tf.transpose(tf.reshape(x, shape), [0, 2, 1, 3])

        for layer in self.layers:
            normed = _norm(x)
            query, key, value = (by_head(dense(normed)) for _ in range(3))
            scores = layer.hidden(tf.matmul(query, key, transpose_b=True) * 0.25, mask, shift)
            attended = tf.transpose(tf.matmul(tf.nn.softmax(scores), value), [0, 2, 1, 3])
            x += dense(tf.reshape(attended, tf.shape(x)))
            x = MIXINGS[layer.mixing](x + dense(tf.nn.relu(dense(_norm(x)))), mask)
        return [HEADS[head](x, mask, picks) for head in self.heads]

    def specs(self):
        batch, length = (None if axis in self.unknown else n for axis, n in enumerate((4, 7)))
        return [
            tf.TensorSpec([batch, length, WIDTH]),
            tf.TensorSpec([1 if self.shares_mask else batch, length], tf.int32),
            tf.TensorSpec([batch, 2], tf.int32),
            tf.TensorSpec([], tf.int32),
        ]

    def inputs(self):
        """Of each kind of padding, and of the smallest sizes that the specs allow."""
        rng = np.random.default_rng(self.seed)
        sizes = [(4, 7)] * 5
        if not self.uses_xla:  # which would compile again for each
            sizes += [(1, 7), (0, 7)] * (0 in self.unknown) + [(4, 1), (4, 4)] * (1 in self.unknown)
        for index, (batch, length) in enumerate(sizes):
            mask = _mask(rng, index % 5, 1 if self.shares_mask else batch, length)
            yield [
                tf.constant(rng.normal(size=(batch, length, WIDTH)), tf.float32),
                tf.constant(mask, tf.int32),
                tf.constant(rng.integers(0, length, (batch, 2)), tf.int32),
                tf.constant(rng.integers(-1, 4), tf.int32),
            ]


def _norm(x):
    return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-5)


def _mask(rng, kind, batch, length):
    on_the_left = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    with_holes = rng.random((batch, length)) < 0.6
    with_empty_example = on_the_left & (np.arange(batch) > 0)[:, None]
    with_twos = rng.integers(0, 3, (batch, length))
    kinds = on_the_left, on_the_left[:, ::-1], with_holes, with_empty_example, with_twos
    return kinds[kind].astype(np.int32)
