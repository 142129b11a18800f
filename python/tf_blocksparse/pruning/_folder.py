"""Prunes a SavedModel for the command: a copy of it in which only the weights differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Array, Constant
from tf_blocksparse.graph.saved_model.edit import copy_with_weights, float_constants
from tf_blocksparse.pruning._prune import check_amount, prune_subject
from tf_blocksparse.pruning._subjects import FunctionSubject

_BLOCK_SIZE = 16


def prune_folder(
    density: float | None,
    speedup: float | None,
    source: Path,
    folder: Path,
    tags: list[str],
    examples: dict[str, dict[str, Array]],
) -> None:
    """Writes a pruned copy of `source` to `folder`.

    `examples` has the inputs of each signature that they fit, the likeliest first.
    """
    check_amount(density, speedup)
    loaded = tf.saved_model.load(str(source), tags)
    first, data = next(iter(examples.items()))
    # Signatures of the same inputs are pruned together, so that the outputs of each are kept.
    names = [name for name, own in examples.items() if _have_same_shapes_and_dtypes(own, data)]
    signatures = [loaded.signatures[name] for name in names]

    def all_signatures(**inputs: tf.Tensor) -> list[Any]:
        return [signature(**inputs) for signature in signatures]

    all_signatures.structured_input_signature = loaded.signatures[first].structured_input_signature  # type: ignore[attr-defined]
    subject = FunctionSubject(all_signatures, data)
    subject.title = ", ".join(map(repr, names))
    changed = prune_subject(subject, density, speedup, _BLOCK_SIZE, None, print).new_weights.by_key
    if others := {name: each for name, each in loaded.signatures.items() if name not in names}:
        _check_other_signatures(others, signatures, set(changed))
    copy_with_weights(source, folder, changed)


def _have_same_shapes_and_dtypes(first: dict[str, Array], second: dict[str, Array]) -> bool:
    def kinds(inputs: dict[str, Array]) -> dict[str, Any]:
        return {name: (array.dtype, array.shape) for name, array in inputs.items()}

    return kinds(first) == kinds(second)


def _check_other_signatures(
    others: dict[str, Any], pruned: list[Any], changed: set[Hashable]
) -> None:
    """Refuses a signature that was not pruned, but that the new weights may break.

    It is safe if it reads no changed weight, or if it looks like the pruned signatures. For that,
    they must have each of its matrices, changed weights and widths of outputs too. Weights are
    replaced by their values, so one that merely equals a changed weight counts as a further one.
    """
    pruned_weights: Counter[Hashable] = Counter()
    for each in pruned:
        pruned_weights |= _count_weights(each, least_rank=1)
    pruned_widths = {width for each in pruned for width in _output_widths(each)}
    for name, signature in others.items():
        weights = _count_weights(signature, least_rank=1)
        matrices = _count_weights(signature, least_rank=2)
        has_own_weights = any(key in matrices or key in changed for key in weights - pruned_weights)
        is_alike = not has_own_weights and _output_widths(signature) <= pruned_widths
        if not is_alike and weights.keys() & changed:
            raise ValueError(
                f"the signature {name!r} uses pruned weights in another way, and the examples do "
                "not fit it. Export it in a SavedModel of its own."
            )


def _count_weights(signature: Any, least_rank: int) -> Counter[Hashable]:
    """Counts its float variables and constants that have so many axes, by their values' keys."""
    arrays = [each.numpy() for each in signature.variables if each.dtype.is_floating]
    arrays += map(tf.make_ndarray, float_constants(signature.graph.as_graph_def()))
    return Counter(Constant.of(array).key for array in arrays if array.ndim >= least_rank)


def _output_widths(signature: Any) -> set[Any]:
    return {y.shape[-1] for y in signature.outputs if y.dtype.is_floating and y.shape.rank}
