"""examples/data_parallel.py has the losses of one device under each strategy."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from examples import data_parallel
from layers.checks import runs_natively

from .processes import run


@pytest.fixture(scope="module")
def expected():
    with tf.device("/CPU:0"), runs_natively("Matmul", "Conv", "AttentionGrad", "NormGrad"):
        losses = data_parallel.train(data_parallel.make_strategy("one"), seed=0)
    assert losses[-1] < 0.9 * losses[0]
    return losses


def losses_of(*arguments, **environment):
    result = run(data_parallel.__file__, *arguments, CUDA_VISIBLE_DEVICES="", **environment)
    assert result.returncode == 0, result.stderr
    replicas, losses = result.stdout.splitlines()[-2:]
    assert replicas == "replicas: 2"
    return [float(loss) for loss in losses.split()[1:]]


def test_mirrored(expected):
    np.testing.assert_allclose(losses_of("mirrored"), expected, rtol=1e-5)


def test_two_workers_that_were_seeded_apart(expected):
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in free]}

    def worker(index):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return losses_of("workers", "--seed", index, TF_CONFIG=config, no_grpc_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_allclose(list(pool.map(worker, range(2))), [expected] * 2, rtol=1e-5)
