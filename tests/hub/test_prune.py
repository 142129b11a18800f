"""`prune` on keras-hub's models."""

import numpy as np
import pytest
import tensorflow as tf
from keras_hub import models

import tf_blocksparse as bs
from layers.checks import assert_close, normal
from tf_blocksparse.pruning import _statistics

from . import tiny
from .test_optimize import error

LENGTHS = [2 + index % 6 for index in range(96)]


@pytest.mark.parametrize("name", ["distilbert", "gpt2", "llama", "t5", "mixtral", "vit"])
def test_each_family_beats_zeroing_and_is_optimised_rightly(name):
    model = tiny.vision(name) if name == "vit" else tiny.backbone(name)
    x = normal(96, 8, 8, 3) if name == "vit" else tiny.inputs_of(model, LENGTHS)
    pruned = bs.prune(model, x, 0.5, block_size=8, report=None)
    x = (
        normal(48, 8, 8, 3, seed=1)
        if name == "vit"
        else tiny.inputs_of(model, LENGTHS[:48], seed=1)
    )
    actual, expected = pruned(x), model(x)
    tf.nest.map_structure(assert_close, bs.optimize(pruned, report=None)(x), actual)
    for old, new in zip(model.weights, pruned.weights, strict=True):
        old.assign(tf.where(new == 0, 0.0, old))
    assert error(actual, expected) < 0.85 * error(model(x), expected)


def test_padding_counts_for_nothing():
    model = models.DistilBertTextClassifier(tiny.backbone("distilbert"), 3, preprocessor=None)
    x = tiny.inputs_of(model, LENGTHS)
    other = x | {"token_ids": np.where(x["padding_mask"], x["token_ids"], 9)}
    other = {name: np.pad(ids, [(0, 0), (0, 20)]) for name, ids in other.items()}
    first, second = (bs.prune(model, each, 0.5, block_size=8, report=None) for each in (x, other))
    assert error(first(x), second(x)) < 1e-3


def test_only_real_tokens_reach_the_statistics(monkeypatch):
    """Trimming the batches cannot remove padding that is on the left."""
    model = models.DistilBertTextClassifier(tiny.backbone("distilbert"), 3, preprocessor=None)
    x = {name: ids[:, ::-1] for name, ids in tiny.inputs_of(model, LENGTHS).items()}
    x["padding_mask"][:, 0] = 1
    counts, add = {}, _statistics._Sums.add

    def counting(self, node, inputs, gradient):
        counts[node] = counts.get(node, 0) + len(gradient)
        add(self, node, inputs, gradient)

    monkeypatch.setattr(_statistics._Sums, "add", counting)
    bs.prune(model, x, 0.5, block_size=8, report=None)
    assert max(counts.values()) < x["padding_mask"].sum() < 84 * 7
    assert min(counts.values()) == 84  # one for each example that is fitted
