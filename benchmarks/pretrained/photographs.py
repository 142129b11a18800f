"""Crops of the photographs that scikit-image ships."""

from __future__ import annotations

import importlib.resources
from collections.abc import Sequence
from typing import Any

import numpy as np

NAMES = "astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"
OTHERS = (
    *("camera.png", "coins.png", "hubble_deep_field.jpg", "ihc.png", "retina.jpg", "moon.png"),
    *("clock_motion.png", "brick.png", "grass.png", "gravel.png", "page.png", "color.png"),
)


def crops(count: int, seed: int, names: Sequence[str] = NAMES) -> Any:
    """Of 224 by 224, normalised as for ImageNet."""
    import PIL.Image

    folder, rng = importlib.resources.files("skimage") / "data", np.random.default_rng(seed)
    photographs = [PIL.Image.open(str(folder / name)).convert("RGB") for name in names]
    images = []
    for index in range(count):
        photograph = photographs[index % len(names)]
        side = rng.uniform(0.5, 1) * min(photograph.size)
        left, top = rng.uniform(0, np.subtract(photograph.size, side))
        images.append(photograph.resize((224, 224), box=(left, top, left + side, top + side)))
    return np.float32((np.array(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
