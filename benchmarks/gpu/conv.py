"""The three passes of a 3 by 3 convolution against cuDNN on the dense filter."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .harness import Layout, Line, Op, check, microseconds, normal, scaled

BATCH, SIZE, CHANNELS, DENSITY = scaled(64, 4), scaled(56, 8), scaled(512, 256), 0.125


def measure(block: int, stride: int = 1, data_format: str = "channels_last") -> Line:
    torch.backends.cudnn.benchmark = True
    first = data_format == "channels_first"

    def images(size: int) -> torch.Tensor:
        return normal(BATCH, CHANNELS, size, size) if first else normal(BATCH, size, size, CHANNELS)

    def view(tensor: torch.Tensor) -> torch.Tensor:
        """In PyTorch's order of axes, with the memory as it is."""
        return tensor if first else tensor.permute(0, 3, 1, 2)

    layout = Layout(CHANNELS, block, DENSITY)
    x, dy, filters = images(SIZE), images(SIZE // stride), normal(3, 3, *layout.weight_shape)
    attributes: dict[str, Any] = {
        "layout": layout.encoded,
        "strides": [stride] * 2,
        "dilations": [1, 1],
    }
    attributes |= {"pads": [1] * 4, "data_format": data_format}
    ops = [
        Op("Conv", attributes, x=x, filters=filters),
        Op("Conv", attributes, x=dy, filters=filters, image=normal(SIZE, SIZE, 0)),
        Op("ConvFilterGrad", attributes, x=x, dy=dy, filters=filters),
    ]
    order = torch.contiguous_format if first else torch.channels_last
    dense = layout.unpack(filters).permute(3, 2, 0, 1).contiguous(memory_format=order)

    def gradient(index: int) -> Any:
        geometry = ([stride] * 2, [1, 1], [1, 1], False, [0, 0], 1)
        wanted = [index == 0, index == 1, False]
        return torch.ops.aten.convolution_backward(
            view(dy), view(x), dense, None, *geometry, wanted
        )[index]

    baselines = [
        lambda: torch.conv2d(view(x), dense, None, stride, 1),
        lambda: gradient(0),
        lambda: gradient(1),
    ]
    check(view(ops[0].out["y"]), baselines[0]())
    check(view(ops[1].out["y"]), gradient(0))
    check(ops[2].out["dfilters"], layout.pack(gradient(1).permute(2, 3, 1, 0)))
    times = microseconds(*ops, *baselines, rounds=5)
    line: Line = {}
    line["forward µs"] = round(times[0], 1)
    line["TFLOP/s"] = round(2 * dy.numel() / CHANNELS * filters.numel() / times[0] / 1e6, 1)
    for i, name in enumerate(("forward", "dx", "dW")):
        line[f"{name}, over dense"] = f"{times[3 + i] / times[i]:.2f}"
    return line


CASES = [partial(measure, *case) for case in ((64,), (32,), (64, 2), (64, 1, "channels_first"))]
