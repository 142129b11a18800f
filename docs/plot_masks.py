"""Draws masks.png, beside this file."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tf_blocksparse import masks

LENGTH = 128
SHOWN = {
    "Causal()": masks.Causal(),
    "Window(24, 8)": masks.Window(24, 8),
    "Chunked(32)": masks.Chunked(32),
    "Strided(32, 8)": masks.Strided(32, 8),
    "Global(8)": masks.Global(8),
    "RandomBlocks(2, 16)": masks.RandomBlocks(2, 16),
    "Blocks(np.eye(4)[::-1], 32)": masks.Blocks(np.eye(4)[::-1], 32),
    "FromFunction(\nlambda i, j: i ^ j < 24, 128)": masks.FromFunction(
        lambda i, j: i ^ j < 24, 128
    ),
    "PerHead([Causal(), Window(15)]),\nhead 1": masks.PerHead([masks.Causal(), masks.Window(15)]),
    "Causal() &\n(Chunked(32) | Strided(32, 8))": masks.Causal()
    & (masks.Chunked(32) | masks.Strided(32, 8)),
    "longformer(32, 4)": masks.longformer(32, 4),
    "bigbird(8, random_blocks=1)": masks.bigbird(8, random_blocks=1),
}

figure = Figure(figsize=(9, 7.4), layout="constrained")
for ax, (title, mask) in zip(figure.subplots(3, 4).flat, SHOWN.items(), strict=True):
    mask.plot(LENGTH, head=1, ax=ax)
    ax.set(xticks=[], yticks=[])
    ax.set_title(title, fontsize=9)
    ax.label_outer()
figure.savefig(Path(__file__).with_name("masks.png"), dpi=90)
