"""`prune`, and the order of its steps."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.graph import _comparison
from tf_blocksparse.graph._optimize import Optimized
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.pruning import _account, _statistics
from tf_blocksparse.pruning._blocks import choose_blocks
from tf_blocksparse.pruning._costs import Costs
from tf_blocksparse.pruning._examples import Examples
from tf_blocksparse.pruning._heads import find_heads
from tf_blocksparse.pruning._matrices import Matrix
from tf_blocksparse.pruning._narrowing import narrow
from tf_blocksparse.pruning._network import Network
from tf_blocksparse.pruning._plan import Plan
from tf_blocksparse.pruning._progress import Progress
from tf_blocksparse.pruning._refit import refit
from tf_blocksparse.pruning._structures import Structure, find_structures
from tf_blocksparse.pruning._subjects import Arrays, FunctionSubject, KerasSubject, Subject

# The most elements that the activations and the gradients of one batch may have together.
_BATCH_ELEMENTS = 1 << 27
# For the time that it saves, removing blocks harms more than narrowing does. So the structures
# give up more than their share, which spares the layers that can only lose blocks. They keep at
# least this much of what an even cut would leave them.
_NARROWEST = 0.75


def prune(
    model: Any,
    data: Any,
    density: float | None = None,
    *,
    speedup: float | None = None,
    block_size: int = 16,
    layer_filter: Callable[[Any], bool] | None = None,
    report: Callable[[str], Any] | None = print,
) -> Any:
    """A copy of a trained model with fewer units and blocks, refitted to give the same outputs.

    The removed weights are zeros in the copy. Pass it to `optimize`, which skips them.

    Args:
        model: anything that `optimize` takes.
        data: a few hundred unlabelled inputs, in any form that Keras's `predict` takes. For a
            function of several arguments give a tuple, and for a signature a dict by name.
        density: the share to keep of all the weights that may be pruned, in (0, 1].
        speedup: give this instead of `density`. It is how many times faster the result is to run
            than `model` on a batch of `data`, once both have gone through `optimize`.
        block_size: the side of a block, which is square.
        layer_filter: says whether a kernel may be pruned. It takes a Keras 3 model's layer, or else
            an object with the weight's `name`. By default, all but the last layers may be pruned.
        report: a function that is called with lines of progress, and then with a summary. That has
            the measured speed-up, and how the outputs changed on a random eighth of `data`, which
            is held out. Give None for no report.

    Returns:
        For a Keras 3 model, an uncompiled one with the same classes and shapes. Otherwise a
        function that is called as `model` is.

    Raises:
        TypeError: if an argument has the wrong type, or unless exactly one of `density` and
            `speedup` is given.
        ValueError: if an argument is out of range, if nothing can be pruned, or if the work that
            pruning cannot remove puts `speedup` out of reach.

    Examples:
        >>> model = keras.Sequential([keras.Input([32]), *map(keras.layers.Dense, (128, 32, 4))])
        >>> data = np.random.default_rng(0).normal(size=(256, 32))
        >>> pruned = bs.prune(model, data, density=0.5, report=None)
        >>> bool(np.mean(pruned.layers[0].kernel.numpy() != 0) <= 0.5)
        True
    """
    _check(model, density, speedup, block_size, layer_filter, report)
    subject = (KerasSubject if isinstance(model, keras.Model) else FunctionSubject)(model, data)
    return prune_subject(subject, density, speedup, block_size, layer_filter, report)


def prune_subject(
    subject: Subject,
    density: float | None,
    speedup: float | None,
    block_size: int,
    layer_filter: Callable[[Any], bool] | None,
    report: Callable[[str], Any] | None,
) -> Any:
    """`prune`, once its arguments are checked. The command calls this too."""
    examples = Examples(subject)
    network = Network(subject, examples, block_size, layer_filter, narrows_any=speedup is not None)
    if not network.matrices:
        reasons = "; ".join(_account.reasons(network.left))
        raise ValueError(f"prune: {subject.title} has no layer that it can prune. {reasons}")
    original, usual = _optimized(subject, subject.model, examples), examples.usual_batch()
    structures = find_structures(network, block_size)
    if speedup is None:
        costs, share = Costs.in_weights(network.matrices), density or 1.0
    else:
        costs, share = Costs.in_time(network.matrices, original._trace(*usual), usual), 1 / speedup
        _check_speedup(speedup, costs, structures, block_size)
    size = subject.fixed_batch or _batch_size(network, examples.fitted_alone())
    with Progress(report) as progress:
        job = _Job(network, examples.batches(examples.fitted, size), block_size, progress)
        plans = job.run(structures, costs, share, subject.title)
    pruned = subject.pruned(network.weights.by_source)
    if report:
        left = _left_as_they_were(network, structures, plans)
        lines = _account.summary(subject.title, list(plans.values()), left)
        fast = _optimized(subject, pruned, examples)
        lines.append(_speed(original, fast, usual, speedup))
        held_out = examples.batches(examples.held_out, size)
        report("\n".join(lines + _account.fidelity(subject.model, pruned, examples, held_out)))
    return pruned


def _left_as_they_were(
    network: Network, structures: list[Structure], plans: dict[Matrix, Plan]
) -> dict[str, str]:
    """By name, why each weight was not pruned."""
    unreached = {m.name: "no gradient reaches it" for m in network.matrices if m not in plans}
    # Depthwise filters are no matrix, but they lose their channels when their neighbours do.
    narrowed = {each.weight.name for s in structures for each in s.companions or ()}
    left = {name: reason for name, reason in network.left.items() if name not in narrowed}
    return left | unreached


@dataclasses.dataclass
class _Job:
    network: Network
    batches: list[Arrays]
    block_size: int
    progress: Progress

    def run(
        self, structures: list[Structure], costs: Costs, share: float, title: str
    ) -> dict[Matrix, Plan]:
        """Changes the network's weights so that they cost that share of what they did."""
        network, batches, phase = self.network, self.batches, self.progress.phase
        heads = find_heads(network, self.block_size)
        producers = {matrix for each in heads.values() for matrix in each.producers}
        statistics = _statistics.gather(network, batches, producers, phase("measuring", 0.3))
        plans = {matrix: Plan(matrix, self.block_size) for matrix in statistics}
        if not plans:
            raise ValueError(f"prune: no gradient leads from the outputs of {title} to a layer")
        if share == 1:
            return plans
        structures = [s for s in structures if all(matrix in plans for matrix in s.matrices)]
        of_structures, budget = _budgets(costs, share, list(plans), structures)
        tell = phase("choosing units", 0.2)
        new_orders = narrow(
            network, structures, heads, plans, statistics, batches[-1], costs, of_structures, tell
        )
        choose_blocks(plans, statistics, costs, budget, phase("choosing blocks", 0.1))
        fits = refit(network, plans, statistics, batches, phase("refitting", 0.35))
        for matrix, (weights, shift) in fits.items():
            inputs, outputs = plans[matrix].orders
            matrix.kernel.write(weights.reshape(matrix.shape)[..., inputs, :][..., outputs])
            if matrix.bias:
                matrix.bias.write(matrix.bias.read().ravel() + shift * matrix.bias_scale)
        for stored, order in new_orders:
            stored.write(stored.read().reshape(-1, len(order))[:, order])
        return plans


def _budgets(
    costs: Costs, share: float, matrices: list[Matrix], structures: list[Structure]
) -> tuple[float, float]:
    """Two budgets: for the structures after narrowing, and for all these matrices in the end.

    `even` is what the structures would keep if all matrices gave up the same share of their time.
    """
    whole = costs.whole(matrices)
    structured = costs.whole({matrix: None for each in structures for matrix in each.matrices})
    if not costs.is_time:  # `density` is a share of these matrices alone.
        return share * structured, share * whole
    budget = share * costs.total - (costs.total - whole)
    even = budget / whole * structured
    return max(budget - (whole - structured), _NARROWEST * even), budget


def _check_speedup(
    speedup: float, costs: Costs, structures: list[Structure], block_size: int
) -> None:
    """Refuses a speed-up that even the smallest model would not reach.

    That model keeps one block of each matrix, and one block's width of units in each structure.
    """
    narrowed = {(m, 0) for each in structures for m in each.consumers}
    narrowed |= {(m, 1) for each in structures for m in each.producers}
    least = costs.fixed
    for matrix, cost in costs.matrices.items():
        inputs, outputs = (
            min(size, block_size) if (matrix, axis) in narrowed else size
            for axis, size in enumerate(matrix.shape[-2:])
        )
        kept = (
            (min(inputs, block_size), min(outputs, block_size))
            if matrix.takes_blocks
            else (inputs, outputs)
        )
        weights = math.prod(matrix.shape[:-2]) * math.prod(kept)
        least += cost.per_weight * weights + cost.per_input * inputs + cost.per_output * outputs
    if speedup > (most := math.floor(100 * costs.total / least) / 100):
        raise ValueError(
            f"prune: speedup={speedup:g} cannot be had. The work that pruning cannot remove allows "
            f"at most {most:g}, and the outputs suffer long before that."
        )


def _optimized(subject: Subject, model: Any, examples: Examples) -> Optimized:
    def call(*arrays: tf.Tensor) -> list[tf.Tensor]:
        return list(subject.call(model, examples.pack(arrays)).values())

    return Optimized(call, "cpu", None, None)


def _speed(original: Optimized, fast: Optimized, batch: Any, asked: float | None) -> str:
    """The report's line on the measured speed-up."""
    runs = [functools.partial(each, *batch) for each in (original, fast)]
    for run in runs:
        run()
    measured = f"{_comparison.speed_up(*runs):.2f}x" + (f", for {asked:g}x asked" if asked else "")
    shapes = ", ".join("x".join(map(str, x.shape)) for x in batch)
    return f"Measured speed-up on the CPU, with both optimised, on inputs of {shapes}: {measured}"


def _check(
    model: Any, density: Any, speedup: Any, block_size: Any, layer_filter: Any, report: Any
) -> None:
    message = Arguments("prune").message
    if not callable(model) or isinstance(model, type):
        expected = "a Keras model or a function; of a loaded SavedModel, give a signature"
        raise TypeError(message("model", expected, type(model).__name__))
    check_amount(density, speedup)
    if isinstance(block_size, bool) or not isinstance(block_size, numbers.Integral):
        raise TypeError(message("block_size", "an integer", block_size))
    if int(block_size) < 1:
        raise ValueError(message("block_size", "positive", block_size))
    for name, function in ("layer_filter", layer_filter), ("report", report):
        if function is not None and not callable(function):
            raise TypeError(message(name, "a function or None", function))


def check_amount(density: Any, speedup: Any) -> None:
    message = Arguments("prune").message
    if (density is None) == (speedup is None):
        raise TypeError("prune: give one of density and speedup")
    name, amount = ("density", density) if speedup is None else ("speedup", speedup)
    expected = "in (0, 1]" if speedup is None else "of at least 1"
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(message(name, f"a number {expected}", amount))
    if not (0 < float(amount) <= 1 if speedup is None else float(amount) >= 1):
        raise ValueError(message(name, f"a number {expected}", amount))


def _batch_size(network: Network, singles: list[Arrays]) -> int:
    """As many examples as `_BATCH_ELEMENTS` allows, judging by the largest, and at most 64."""

    def size(example: Arrays) -> tuple[int, int]:
        """Ranks by elements, and then by those that are not zero, since padding is skipped."""
        return sum(x.size for x in example), sum(map(np.count_nonzero, example))

    largest = max(singles, key=size)
    xs, gradients, _ = network.gradients(largest, _statistics.kernels_of(network), 0)
    elements = sum(int(np.prod(x.shape)) for x in (*xs, *gradients))
    return int(np.clip(_BATCH_ELEMENTS // (2 * elements + 1), 1, 64))
