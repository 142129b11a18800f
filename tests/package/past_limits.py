"""Run by test_limits.py: caps this process, and then asks for more than docs/limits.md allows."""

import base64
import functools
import json
import resource
import time
import zlib
from pathlib import Path

import numpy as np
import scipy.sparse
import tensorflow as tf

import tf_blocksparse as bs
from tf_blocksparse import BlockLayout, masks
from tf_blocksparse._library import RAW_OPS

SPARE_BYTES, SPARE_SECONDS = 128 << 20, 10
ONE = BlockLayout([[1]], 1)
WIDE = (2**24, 2**24)


@functools.cache
def zeros_as_text():
    """Twice the spare memory, in 350 kB. After a full flush, a piece can be repeated."""
    stream = zlib.compressobj()
    first, next_ = (stream.compress(bytes(1 << 20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in "12")
    return base64.b64encode(first + next_ * 255).decode()


def empty(*shape):
    return tf.zeros((0, *shape))


def attend(length=1, heads=1, size=1, mask=None):
    return bs.attention(*[empty(length, heads, size)] * 3, mask)


def doubled(combine):
    return functools.reduce(lambda mask, _: combine(mask), range(100), masks.Causal())


def nested_config():
    config = masks.Causal().get_config()
    for _ in range(100_000):
        config = {"version": 1, "kind": "AnyOf", "masks": [config]}
    return config


def words(magic, *numbers):
    return magic + np.array([1, *numbers], "<i4").tobytes()


def raw_layout(encoded):
    return RAW_OPS.TfBlocksparseL2Normalize(weights=empty(), gain=[], Ty="float32", layout=encoded)


def raw_mask(encoded):
    absent = dict.fromkeys(("key_mask", "segment_ids", "query_offset", "bias", "seed", "keep"), ())
    data = dict.fromkeys(("query", "key", "value"), empty(1, 1, 1))
    return RAW_OPS.TfBlocksparseAttention(
        **data, **absent, Toutput="float32", Tlogsumexp="float32", mask=encoded
    )


def program(terms, operators):
    """All the terms, and then all the operators."""
    nodes = [2, 0, 0, 0] * terms + [0, 0, 0, 0] * operators
    return words(b"BSMK", 0, terms + operators, 0, 0, terms + operators, *nodes)


# Each with a part of the message that it must raise.
REQUESTS = [
    (lambda: BlockLayout.random((2**30 + 1, 1), 128, 1), "shape must be from 0 to 1073741824"),
    (lambda: BlockLayout.random((2**24 + 1, 1), 1, 1), "block rows must be from 0 to 16777216"),
    (lambda: BlockLayout([[1]], 2**15 + 1), "elements in a block must be from 1 to 1073741824"),
    (lambda: BlockLayout.random(WIDE, 1, 0.5), "blocks must be from 0 to 268435456"),
    (lambda: BlockLayout.banded(WIDE, 1, 2**20), "blocks must be from 0 to 268435456"),
    (lambda: BlockLayout.block_diagonal(WIDE, 1, 2), "blocks must be from 0 to 268435456"),
    (lambda: BlockLayout.small_world(WIDE, 1, 64, 0.1), "blocks must be from 0 to 268435456"),
    (lambda: BlockLayout.scale_free(WIDE, 1, 64), "blocks must be from 0 to 268435456"),
    (
        lambda: BlockLayout(np.broadcast_to(True, (2**14, 2**14 + 1)), 1),
        "blocks must be from 0 to 268435456",
    ),
    (lambda: BlockLayout(scipy.sparse.coo_array((2**30, 1)), 1), "from 0 to 16777216"),
    (lambda: BlockLayout.from_scipy(scipy.sparse.coo_array((2**30, 1)), 1), "from 0 to 16777216"),
    (lambda: BlockLayout.from_config(ONE.get_config() | {"blocks": zeros_as_text()}), "at most 8"),
    (lambda: bs.layers.BlockSparseDense(2**24, density=1.0)(empty(2**24)), "to 268435456"),
    (lambda: raw_layout(words(b"BSLY", 2**30, 1, 1, 1, 0)), "block rows must be from 0 to"),
    (lambda: raw_layout(words(b"BSLY", 1, 1, 1, 1, 2**28 + 1)), "blocks must be from 0 to"),
    (lambda: raw_layout(words(b"BSLY", *WIDE, 1, 1, 2**28)), "the layout is damaged"),
    (lambda: raw_layout(words(b"BSCG", 2**22 + 1, 1, 0)), "inputs must be from 0 to 4194304"),
    (lambda: raw_layout(words(b"BSCG", 1, 1, 1, 2**30, 2**30)), "cut short"),
    (
        lambda: raw_layout(words(b"BSCG", *[2**14] * 2, 1, *[2**14] * 2, *[*range(2**14)] * 2)),
        "weights for one tap must be from 0 to 67108864",
    ),
    (lambda: bs.layer_norm(empty(2**30, 2**30)), "x is too large"),
    (lambda: attend(length=2**28 + 1), "length of query must be from 0 to 268435456"),
    (lambda: attend(heads=2**20 + 1), "heads of query must be from 1 to 1048576"),
    (lambda: attend(size=257), "head size of query must be from 1 to 256"),
    (lambda: masks.Chunked(2**30 + 1), "size must be from 1 to 1073741824"),
    (lambda: masks.Causal().to_dense(2**28 + 1, 1), "length must be from 0 to 268435456"),
    (lambda: masks.FromFunction(np.less, (1, 2**22 + 1)), "lengths must be from 1 to 4194304"),
    (lambda: masks.FromFunction(np.less, 2**18 + 1), "cells must be from 1 to 68719476736"),
    (lambda: masks.Blocks(scipy.sparse.coo_array((2**30, 1)), 1), "from 1 to 4194304"),
    (lambda: doubled(lambda m: m & masks.Window(1) | m & masks.Global(1)), "may have 128 terms"),
    (lambda: attend(mask=doubled(lambda m: masks.PerHead([m, m]))), "is for 2 heads"),
    (lambda: masks.Mask.from_config(nested_config()), "the config is damaged"),
    (
        lambda: masks.Mask.from_config(
            masks.Blocks([[1]], 1).get_config() | {"pattern": zeros_as_text()}
        ),
        "at most 132 bytes",
    ),
    (lambda: raw_mask(program(7, 6)), "nesting must be from 1 to 6"),
    (lambda: raw_mask(program(129, 128)), "terms and operators must be from 1 to 255"),
    (lambda: raw_mask(words(b"BSMK", 2**30, 2**28, 2**30)), "do not match its header"),
]


def outcome(request):
    try:
        return f"gave {request()}"
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        return f"refused: {error}"
    except Exception as error:
        return f"failed with {error!r}"


if __name__ == "__main__":
    attend()  # TensorFlow starts its threads, whose stacks would count
    pages = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, [pages * resource.getpagesize() + SPARE_BYTES] * 2)
    resource.setrlimit(resource.RLIMIT_CPU, [int(time.process_time()) + SPARE_SECONDS] * 2)
    capped = outcome(lambda: np.ones(2 * SPARE_BYTES, np.uint8).size)
    print(json.dumps([capped, *(outcome(request) for request, _ in REQUESTS)]))
