"""Finds files in NVIDIA's wheels."""

import importlib.metadata
from pathlib import Path


def wheel_file(distribution, name):
    return next(
        Path(file.locate()) for file in importlib.metadata.files(distribution) if file.match(name)
    )
