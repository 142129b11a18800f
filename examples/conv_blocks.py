"""Describes a convolution's blocks in three ways, and trains a small 1-D model with each.

The model tells which of four frequencies a noisy wave has.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

import tf_blocksparse as bs

CHANNELS, LENGTH, CLASSES = 64, 64, 4

# Each says which of the 64 input channels feed which of the 64 output channels, at every tap.
LAYOUTS: dict[str, bs.BlockLayout | bs.ChannelGroups] = {
    # A row for each run of 16 inputs, and a column for each run of 16 outputs.
    "a mask": bs.BlockLayout([[1, 0, 0, 1], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]], 16),
    "a density": bs.BlockLayout.random((CHANNELS, CHANNELS), block_size=8, density=0.25),
    # Any lists of ids will do. Outputs 16 to 23 get the sum of the first two groups.
    "lists of channels": bs.ChannelGroups(
        [
            (range(0, 16), range(0, 24)),
            (range(16, 48), range(16, 40)),
            ([*range(56, 64), *range(0, 8)], range(40, 64)),
        ]
    ),
}


def picture(layout: bs.BlockLayout | bs.ChannelGroups) -> str:
    """One tap of the dense kernel, with a mark for every eighth input (down) and output."""
    connected = layout.unpack(np.ones(layout.weight_shape)).numpy()[::8, ::8]
    return "\n".join(" ".join("#" if cell else "." for cell in row) for row in connected)


def waves(count: int, seed: int) -> tuple[NDArray[Any], NDArray[Any]]:
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    angles = 0.3 * (1 + labels[:, None]) * np.arange(LENGTH) + rng.uniform(0, 7, (count, 1))
    return (np.sin(angles) + rng.normal(size=angles.shape))[..., None], labels


def accuracy(layout: bs.BlockLayout | bs.ChannelGroups) -> float:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([None, 1]),
            keras.layers.Conv1D(CHANNELS, 9, activation="relu"),
            bs.layers.BlockSparseConv1D(CHANNELS, 5, strides=2, activation="relu", layout=layout),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(CLASSES, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(*waves(4096, seed=0), verbose=0)
    return float(model.evaluate(*waves(512, seed=1), verbose=0)[1])


def main() -> None:
    for name, layout in LAYOUTS.items():
        print(f"From {name}: {layout}\n{picture(layout)}")
        print(f"held-out accuracy: {accuracy(layout):.3f}\n")


if __name__ == "__main__":
    main()
