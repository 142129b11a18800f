"""Runs a SavedModel as its users do, and reads what it holds."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

v1 = tf.compat.v1


class Request(NamedTuple):
    signature: str
    inputs: dict
    tags: tuple = ("serve",)


def _by_tags(requests):
    return {tags: [r for r in requests if r.tags == tags] for tags in (r.tags for r in requests)}


def from_session(folder, requests):
    """The outputs of each request in turn, as TensorFlow Serving computes them."""
    results = []
    for tags, group in _by_tags(requests).items():
        with v1.Session(graph=tf.Graph()) as session:
            signatures = v1.saved_model.load(session, tags, str(folder)).signature_def
            results += [_run(session, signatures[r.signature], r.inputs) for r in group]
    return results


def _run(session, signature, inputs):
    find = v1.saved_model.get_tensor_from_tensor_info
    feeds = {find(signature.inputs[key]): value for key, value in inputs.items()}
    return session.run({key: find(info) for key, info in signature.outputs.items()}, feeds)


def from_python(folder, requests):
    """The same, through `tf.saved_model.load`."""
    results = []
    for tags, group in _by_tags(requests).items():
        loaded = tf.saved_model.load(str(folder), tags)
        for request in group:
            outputs = loaded.signatures[request.signature](**_keywords(request.inputs))
            results.append({key: value.numpy() for key, value in outputs.items()})
    return results


def _keywords(inputs):
    """The loader makes three arguments of a sparse input."""
    keywords = {}
    for key, value in inputs.items():
        if isinstance(value, v1.SparseTensorValue):
            keywords |= {f"{key}_{name}": part for name, part in value._asdict().items()}
        else:
            keywords[key] = value
    return {key: tf.constant(value) for key, value in keywords.items()}


def assert_same(actual, expected, tolerance=1e-4):
    """Element by element. Floats may differ by this share of their output's largest value."""
    tf.nest.assert_same_structure(actual, expected)
    for got, wanted in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        if wanted.dtype.kind == "f":
            limit = tolerance * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def _meta_graphs(folder):
    return SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs


def interface(folder):
    """All that a client can depend on, which leaves out the names of tensors."""

    def described(tensors):
        return {
            key: (info.WhichOneof("encoding"), info.dtype, str(tf.TensorShape(info.tensor_shape)))
            for key, info in tensors.items()
        }

    return {
        frozenset(graph.meta_info_def.tags): {
            name: (signature.method_name, described(signature.inputs), described(signature.outputs))
            for name, signature in graph.signature_def.items()
        }
        for graph in _meta_graphs(folder)
    }


def custom_ops(folder):
    """This package's ops, in every graph and function."""
    graphs = [each.graph_def for each in _meta_graphs(folder)]
    bodies = [graph.node for graph in graphs]
    bodies += [function.node_def for graph in graphs for function in graph.library.function]
    return {node.op for body in bodies for node in body if node.op.startswith("TfBlocksparse")}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
