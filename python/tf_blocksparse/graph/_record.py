"""Ties the variables of a SavedModel that `optimize` wrote to its graph.

Its variables hold only the large weights, packed and with scales folded in. Their layouts and the
small weights are in the graph, which a checkpoint cannot change. So the variables of another such
model would give wrong results, even if their shapes fit. Each model therefore holds a digest of its
frozen weights, and once it is loaded it refuses a checkpoint with another.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph.saved_model.protos import float_constants

IDENTIFIER = "tf_blocksparse.frozen_weights"


class _Digest(_internals.CheckedText):
    agree = staticmethod(operator.eq)


_internals.check_in_loaded_models(_Digest, IDENTIFIER)


def record_of(graph_defs: Iterable[Any], weights: Iterable[Any]) -> _internals.LoadedText:
    """The object that holds the digest of the graphs' constants and of these weights."""
    constants = [tf.make_ndarray(x) for each in graph_defs for x in float_constants(each)]
    # The order of a graph's functions differs from run to run, so its constants are sorted.
    digests = [*sorted(map(_digest, constants)), *map(_digest, weights)]
    return _internals.LoadedText(_Digest, hashlib.sha256(b"".join(digests)).hexdigest())


def _digest(values: Any) -> bytes:
    return hashlib.sha256(np.asarray(values).ravel().view(np.uint8).data).digest()
