"""The two saved forms of a layout: the op attribute and the JSON config."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tf_blocksparse.layouts._geometry import MAX_BLOCKS, Cells, Grid
from tf_blocksparse.layouts._value import check_config

_MAGIC = 0x594C5342
_ATTRIBUTE_VERSION = 1
_CONFIG_VERSION = 1


def deflate(data: bytes) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def inflate(text: str, most: int) -> bytes:
    """Undoes `deflate`, up to `most` bytes, since damaged text may grow a thousandfold."""
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(base64.b64decode(text), most + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(data) > most:
        raise ValueError(f"expected at most {most} bytes, got more")
    if not stream.eof:
        raise ValueError("the text is cut short")
    return data


def compressed_rows(grid: Grid, cells: Cells) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The mask in CSR form: where each row starts, and each block's column."""
    edges = np.arange(grid.rows + 1, dtype=np.int64) * grid.columns
    return np.searchsorted(cells, edges), cells % grid.columns


def to_attribute(grid: Grid, cells: Cells) -> bytes:
    """The format that core/layout_plan.h describes."""
    header = np.array([_MAGIC, _ATTRIBUTE_VERSION, *grid.shape, *grid.block_size, len(cells)])
    return np.concatenate([header, *compressed_rows(grid, cells)]).astype("<i4").tobytes()


def from_attribute(attribute: bytes) -> tuple[Grid, Cells]:
    """Decodes an attribute that the op has checked, and whose blocks are in row-major order."""
    words = np.frombuffer(attribute, "<i4")
    shape, block_size = words[2:4].tolist(), words[4:6].tolist()
    grid = Grid.of(shape, block_size)
    starts, columns = np.split(words[7:], [grid.rows + 1])  # after the header's seven words
    rows = np.repeat(np.arange(grid.rows), np.diff(starts))
    return grid, rows * grid.columns + columns


def to_config(grid: Grid, cells: Cells) -> dict[str, Any]:
    # The config holds the gaps between blocks: all their first bytes, then all their second bytes,
    # and so on. The gaps are small, so all planes but the first deflate to almost nothing.
    gaps = np.diff(cells, prepend=-1).astype("<i8")
    planes = gaps.view(np.uint8).reshape(-1, 8).T
    return {
        "version": _CONFIG_VERSION,
        "shape": list(grid.shape),
        "block_size": list(grid.block_size),
        "blocks": deflate(planes.tobytes()),
    }


def from_config(config: Mapping[str, Any]) -> tuple[Grid, Cells]:
    check_config("BlockLayout", config, _CONFIG_VERSION, "shape", "block_size", "blocks")
    grid = Grid.of(config["shape"], config["block_size"])
    try:
        planes = np.frombuffer(inflate(config["blocks"], 8 * min(grid.size, MAX_BLOCKS)), np.uint8)
        gaps = planes.reshape(8, -1).T.copy().view("<i8").ravel()
    except (TypeError, ValueError) as error:
        raise ValueError(f"BlockLayout: the config's blocks are damaged: {error}") from None
    if (gaps < 1).any() or gaps.sum(dtype=np.float64) > grid.size:
        raise ValueError(
            f"BlockLayout: the config's blocks do not fit its mask of {grid.rows} by {grid.columns}"
        )
    return grid, np.cumsum(gaps) - 1
