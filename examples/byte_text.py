"""The text that the language-model examples train on, as bytes."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

PIECES = 100  # The text is cut into so many, and every tenth is held out.
# Installed packages differ between machines, and the other folders are tests or generated tables.
SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "encodings", "pydoc_data"}

Bytes = NDArray[np.uint8]


def python_library() -> bytes:
    """The source of Python's standard library: about ten megabytes."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted(root.rglob("*.py"))
    return b"".join(
        path.read_bytes()
        for path in paths
        if SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts)
    )


def read(path: Path | None, window: int) -> tuple[Bytes, Bytes]:
    """The pieces for training and the held-out ones, each at least `window` bytes long."""
    try:
        text = path.read_bytes() if path else python_library()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(text) < PIECES * window:
        sys.exit(f"{path} is too short: it has {len(text)} bytes, and needs {PIECES * window}")
    pieces = np.frombuffer(text, np.uint8, len(text) // PIECES * PIECES).reshape(PIECES, -1)
    is_held_out = np.arange(PIECES) % 10 == 9
    return pieces[~is_held_out], pieces[is_held_out]


def windows(pieces: Bytes, count: int, window: int, rng: np.random.Generator) -> NDArray[np.int32]:
    """`count` runs of `window` bytes, from random places."""
    which = rng.integers(len(pieces), size=(count, 1))
    starts = rng.integers(pieces.shape[1] - window + 1, size=(count, 1))
    return np.asarray(pieces[which, starts + np.arange(window)], np.int32)
