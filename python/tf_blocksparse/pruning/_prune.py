"""`prune`."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from tf_blocksparse.models._copy import copy_model
from tf_blocksparse.models._forms import Form, change, form
from tf_blocksparse.models._objects import walk
from tf_blocksparse.models._parents import mark_parents
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.pruning import _account, _statistics
from tf_blocksparse.pruning._blocks import choose_blocks
from tf_blocksparse.pruning._examples import Arrays, Examples
from tf_blocksparse.pruning._heads import find_heads
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._narrowing import narrow
from tf_blocksparse.pruning._network import Network
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._refit import refit

# Units and heads shrink until `density ** NARROWING` is left, and blocks take the rest. Leaving
# more to blocks gave larger errors, and was slower; the benchmark compares the two.
NARROWING = 1.0
_BATCH_ELEMENTS = 1 << 27  # of all the activations and gradients that one batch leaves


def prune(
    model: Any,
    data: Any,
    density: float,
    *,
    block_size: int = 16,
    layer_filter: Callable[[Any], bool] | None = None,
    report: Callable[[str], Any] | None = print,
) -> Any:
    """A copy of a trained model with zeros in whole blocks, refitted to give the same outputs.

    The copy has the same classes and shapes, and is not compiled. `optimize` makes it fast.

    Args:
        model: a built Keras model.
        data: a few hundred unlabelled inputs, in any form that `model.predict` takes.
        density: the share to keep of all the weights that may be pruned, in (0, 1].
        block_size: the side of a block.
        layer_filter: takes a layer, and says whether its kernel may be pruned. By default all may
            but the last.
        report: takes lines of progress, and then a table of each layer's density and of how the
            outputs changed on a random eighth of `data`, which is held out. None is silent.
    """
    _check(model, density, block_size, layer_filter, report)
    tell = report or (lambda text: None)
    pruned, progress = copy_model(model), _account.Progress(tell)
    examples, originals = Examples(model, data), dict(zip(walk(pruned), walk(model), strict=True))
    may_change = layer_filter and (lambda layer: layer_filter(originals[layer]))
    network = Network(pruned, examples, block_size, may_change)
    if not network.matrices:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in network.left.items())
        raise ValueError(f"prune: '{model.name}' has no layer that it can prune{reasons}")
    size = _batch_size(network, examples.batches(examples.fitted, 1))
    batches = examples.batches(examples.fitted, size)

    heads = find_heads(network, block_size)
    producers = {matrix for each in heads.values() for matrix in each.producers}
    statistics = _statistics.gather(network, batches, producers, progress.phase("measuring", 0.3))
    plans = {matrix: Plan(matrix, block_size) for matrix in statistics}
    if not plans:
        raise ValueError(f"prune: no gradient leads from the outputs of '{model.name}' to a layer")
    if density < 1:
        share, ranking = density**NARROWING, progress.phase("choosing units", 0.2)
        moves = narrow(network, heads, plans, statistics, batches[-1], share, block_size, ranking)
        choose_blocks(plans, statistics, density, progress.phase("choosing blocks", 0.1))
        fits = refit(network, plans, statistics, batches, progress.phase("refitting", 0.35))
        for matrix, (weights, shift) in fits.items():
            inputs, outputs = plans[matrix].orders
            matrix.kernel.write(weights.reshape(matrix.shape)[..., inputs, :][..., outputs])
            if matrix.bias:
                matrix.bias.write(matrix.bias.read().ravel() + shift)
        for stored, order in moves:
            stored.write(stored.read().ravel()[order])
        _drop_stale_masks(pruned, list(fits))
    if report:
        unreached = {m.name: "no gradient reaches it" for m in network.matrices if m not in plans}
        lines = _account.table(model.name, list(plans.values()), network.left | unreached)
        held_out = examples.batches(examples.held_out, size)
        report("\n".join(lines + _account.fidelity(model, pruned, examples, held_out)))
    return pruned


def _drop_stale_masks(model: Any, changed: list[Matrix]) -> None:
    """Those of an earlier `sparsify` would zero units that have moved."""
    kernels = {id(matrix.kernel.variable) for matrix in changed}
    for layer in walk(model):
        if form(layer).name == "masked" and id(layer.kernel) in kernels:
            change(layer, Form("stock"))
    mark_parents(model)


def _check(model: Any, density: Any, block_size: Any, layer_filter: Any, report: Any) -> None:
    message = Arguments("prune").message
    if not isinstance(model, keras.Model):
        raise TypeError(message("model", "a Keras model", type(model).__name__))
    if not model.built:
        raise ValueError(f"prune: '{model.name}' is not built, so it has no weights to prune")
    if isinstance(density, bool) or not isinstance(density, numbers.Real):
        raise TypeError(message("density", "a number in (0, 1]", density))
    if not 0 < float(density) <= 1:
        raise ValueError(message("density", "in (0, 1]", density))
    if isinstance(block_size, bool) or not isinstance(block_size, numbers.Integral):
        raise TypeError(message("block_size", "an integer", block_size))
    if int(block_size) < 1:
        raise ValueError(message("block_size", "positive", block_size))
    for name, function in ("layer_filter", layer_filter), ("report", report):
        if function is not None and not callable(function):
            raise TypeError(message(name, "a function or None", function))


def _batch_size(network: Network, singles: list[Arrays]) -> int:
    def size(example: Arrays) -> tuple[int, int]:
        """Of equal shapes, the one with the least padding computes the most rows."""
        return sum(x.size for x in example), sum(map(np.count_nonzero, example))

    largest = max(singles, key=size)
    xs, gradients, _ = network.gradients(largest, _statistics.kernels_of(network), 0)
    elements = sum(int(np.prod(x.shape)) for x in (*xs, *gradients))
    return int(np.clip(_BATCH_ELEMENTS // (2 * elements + 1), 1, 64))
