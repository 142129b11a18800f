"""The controls of the stand-in driver."""

import contextlib
import ctypes

from kernels.backends import STAND_IN

library = ctypes.CDLL(str(STAND_IN / "libcuda.so.1"))


def count(name):
    """The product's calls of a driver function so far, or another of the stand-in's numbers."""
    return library.StandInCount(name.encode())


@contextlib.contextmanager
def counting(*names):
    """Gives a dict that, afterwards, holds how far each number rose."""
    rises = {name: -count(name) for name in names}
    yield rises
    for name in names:
        rises[name] += count(name)


@contextlib.contextmanager
def failing(function, result):
    library.StandInFail(function.encode(), result)
    try:
        yield
    finally:
        library.StandInFail(function.encode(), 0)
