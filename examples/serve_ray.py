"""Puts exports of a sentiment model behind Ray Serve, and measures each under load on loopback.

Run it with `make serve`. `Sentiment` is the whole deployment, and the rest is the measurement.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import http.client
import itertools
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# Ray reads these on import. Without the second, it replaces 127.0.0.1 with the address of the
# interface that leads to a public DNS server, and listens there.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import huggingface_hub
import numpy as np
import ray
import tensorflow as tf
import tokenizers
from pretrained import MODEL, built_in_text, download
from ray import serve

import tf_blocksparse as bs

HOST, BATCH, CLIENTS, ROUNDS = "127.0.0.1", 16, 32, 3
# How far the probabilities may be from the Keras model's, on average.
TOLERANCES = {"stock": 1e-5, "float32": 1e-5, "int8": 0.02}


class Sentiment:
    """Answers the text of a POST with the probability that it is positive."""

    def __init__(self, folder: str, vocabulary: str) -> None:
        # A replica is a process of its own, which must register the ops before it loads them.
        import tf_blocksparse  # noqa: F401

        self.model = tf.saved_model.load(folder)
        self.tokenizer = tokenizers.BertWordPieceTokenizer(vocabulary)
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(512)

    def predict(self, texts: list[str]) -> list[float]:
        rows = self.tokenizer.encode_batch(texts)
        ids = np.array([row.ids for row in rows], np.int32)
        mask = np.array([row.attention_mask for row in rows], bool)
        # A signature is one graph for every shape, so no batch waits for a trace.
        (logits,) = self.model.signatures["serve"](token_ids=ids, padding_mask=mask).values()
        return [float(positive) for _, positive in tf.nn.softmax(logits).numpy()]

    @serve.batch(max_batch_size=BATCH, batch_wait_timeout_s=0.005)  # type: ignore[untyped-decorator]
    async def batched(self, texts: list[str]) -> list[float]:
        # In a thread, so that the next batch gathers meanwhile.
        return await asyncio.to_thread(self.predict, texts)

    async def __call__(self, request: Any) -> Any:
        return await self.batched((await request.body()).decode(errors="replace"))


class LocalSentiment(Sentiment):
    """Ray Serve has each replica listen to the others on all interfaces, with no setting for it."""

    def __init__(self, folder: str, vocabulary: str) -> None:
        replica: Any = sys.modules["ray.serve._private.replica"]
        add_port = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add_port(server, f"{HOST}:0")
        super().__init__(folder, vocabulary)


def export(output: Path, texts: list[str]) -> Any:
    """Writes the three exports, and returns the Keras model's own answers."""
    model, preprocess = download()
    data = preprocess(texts)
    signature = [{name: tf.TensorSpec([None, None], x.dtype, name) for name, x in data.items()}]
    model.export(output / "stock", input_signature=signature, verbose=False)
    for name, quantize in ("float32", None), ("int8", "int8"):
        fast = bs.optimize(model, quantize=quantize, target="cpu", report=None)
        fast.export(output / name, signature)
    return tf.nn.softmax(model(data)).numpy()[:, 1]


@contextlib.contextmanager
def local_ray() -> Iterator[int]:
    """A new cluster of one machine, which talks only to itself. Yields its HTTP port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        # Even with statistics off, Ray asks the clouds' metadata addresses where it runs, unless
        # it finds this file in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = home
        # By default, replicas would yield to the clients, and their OpenMP would get one thread.
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
        os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))
        try:
            ray.init(
                "local",
                _node_ip_address=HOST,
                include_dashboard=False,
                num_gpus=0,
                resources={"TPU": 0},  # finding one would also query a metadata address
                log_to_driver=False,
            )
            serve.start(http_options={"host": HOST, "port": port})
            yield port
        finally:
            ray.shutdown()


def ask(connection: http.client.HTTPConnection, name: str, text: str) -> float:
    connection.request("POST", f"/{name}", text.encode())
    response = connection.getresponse()
    if response.status != 200:
        sys.exit(f"{name} answered {response.status}: {response.read().decode()}")
    return float(response.read())


def load(port: int, name: str, texts: list[str], seconds: float) -> tuple[Any, Any, float]:
    """Each client's answers and latencies, and the whole time. A client asks at least once."""
    start = time.perf_counter()

    def client(first: int) -> tuple[list[float], list[float]]:
        answers, latencies = [], []
        with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=60)) as connection:
            for index in itertools.count(first):
                sent = time.perf_counter()
                answers.append(ask(connection, name, texts[index % len(texts)]))
                latencies.append(time.perf_counter() - sent)
                if time.perf_counter() - start >= seconds:
                    break
        return answers, latencies

    with ThreadPoolExecutor(CLIENTS) as pool:
        answers, latencies = zip(*pool.map(client, range(CLIENTS)), strict=True)
    return answers, latencies, time.perf_counter() - start


def measure(port: int, texts: list[str], expected: Any, seconds: float) -> None:
    errors = {}
    for name, tolerance in TOLERANCES.items():  # which also warms each replica up
        answers, _, _ = load(port, name, texts, 0)
        errors[name] = np.abs(np.ravel(answers) - expected)
        if not errors[name].mean() <= tolerance:
            sys.exit(f"{name} differs from the Keras model by {errors[name].mean():.2g} on average")

    # The exports take turns, so that a slow spell of the machine does not fall on one alone.
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in TOLERANCES}
    for name in [*rounds] * ROUNDS:
        _, by_client, elapsed = load(port, name, texts, seconds)
        latencies = np.concatenate(by_client)
        rounds[name].append((len(latencies) / elapsed, float(np.median(latencies))))

    print(f"\n{CLIENTS} clients send one sentence a request, in batches of up to {BATCH}.")
    print(f"{'export':<10}{'requests/s':>12}{'median latency':>16}{'largest error':>15}")
    for name, own in rounds.items():
        rate, latency = map(statistics.median, zip(*own, strict=True))
        print(f"{name:<10}{rate:>12.0f}{1000 * latency:>13.0f} ms{errors[name].max():>15.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help=f"of each of {ROUNDS} rounds")
    parser.add_argument("--output", type=Path, default=Path("build/serve"))
    options = parser.parse_args()
    output, texts = options.output.resolve(), built_in_text()[:CLIENTS]
    expected = export(output, texts)
    vocabulary = huggingface_hub.hf_hub_download(MODEL, "vocab.txt")

    deployment = serve.deployment(
        LocalSentiment,
        max_ongoing_requests=2 * BATCH,  # the default of 5 would never fill a batch
        ray_actor_options={"num_cpus": 0},  # the three replicas take turns on the same cores
        logging_config={"enable_access_log": False},
    )
    with local_ray() as port:
        apps = {name: deployment.bind(str(output / name), vocabulary) for name in TOLERANCES}
        serve.run_many([serve.RunTarget(app, name, f"/{name}") for name, app in apps.items()])
        measure(port, texts, expected, options.seconds)


if __name__ == "__main__":
    main()
