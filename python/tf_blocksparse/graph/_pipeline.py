"""The passes, in order. `optimize` runs all three stages, and `prune` the first and `ROWS`."""

from __future__ import annotations

import os
from collections.abc import Callable

from tf_blocksparse.graph._context import Context
from tf_blocksparse.graph.ir.graph import Graph
from tf_blocksparse.graph.ir.verify import verify
from tf_blocksparse.graph.lowering import hiding, lower
from tf_blocksparse.graph.rules import (
    attention,
    bounds,
    branches,
    caches,
    chains,
    embeddings,
    empty_sums,
    epilogues,
    experts,
    heads,
    leftovers,
    merging,
    norms,
    products,
    recurrence,
    simplify,
    units,
    weighted_means,
    wide_softmax,
)
from tf_blocksparse.graph.rules.images import (
    convolutions,
    dilations,
    fusions,
    group_norms,
    layouts,
    padding,
    pools,
    sparse_layers,
    strides,
    transposed,
)
from tf_blocksparse.graph.rules.int8.rule import choose_precisions
from tf_blocksparse.graph.rules.masks.rule import split_masks
from tf_blocksparse.graph.rules.rows.rule import skip_rows

Pass = Callable[[Graph, Context], None]

# From TensorFlow's ops to typed operations, whose weights are still the model's own.
RECOGNISE: dict[str, Pass] = {
    "simplify": simplify.simplify,  # first, since every rule needs constants and symbolic sizes
    "caches": caches.split_loop_state,
    "weighted_means": weighted_means.RULE,
    "norms": norms.RULE,
    "wide_softmax": wide_softmax.RULE,
    "attention": attention.RULE,
    "experts": experts.RULE,  # before `products`, which would take the experts' first product
    "empty_sums": empty_sums.RULE,
    "products": products.RULE,
    "convolutions": convolutions.RULE,
    "sparse_layers": sparse_layers.RULE,
    "embeddings": embeddings.RULE,
    "tidy": simplify.tidy,  # merges equal nodes, so products of one input read the same value
}
TRANSFORM: dict[str, Pass] = {
    "compiled": convolutions.unwrap_compiled,
    "recurrence": recurrence.fuse_loops,  # before `epilogues`, as it takes plain products
    "transposed": transposed.RULE,
    "dilations": dilations.RULE,
    "pools": pools.RULE,
    "layouts": layouts.move_channels_last,  # before all that looks at a window's neighbours
    "pads": padding.RULE,
    "epilogues": epilogues.take_epilogues,
    "branches": branches.RULE,
    "units": units.remove_dead_units,
    "heads": heads.remove_dead_features,
    "masks": split_masks,
    "bounds": bounds.bound_scores,  # before `int8` and `merging`, which hide the norms' products
    "int8": choose_precisions,  # after narrowing, which may make a product too small for it
    "group_norms": group_norms.RULE,  # after `units` and `int8`, which read its arithmetic
    "means": pools.take_image_means,
    "strides": strides.move_strides_up,
    "fusions": fusions.fuse,  # after all that takes a convolution to have one input
    "expansions": fusions.take_expansions,  # after all that takes a convolution to be one layer
    "rows": skip_rows,  # after all that follows features, since its gathers hide where they lead
    "merging": merging.merge_products,  # late, since only products of one precision and rows merge
    "chains": chains.fuse_chains,  # last, since it takes only what the other rules have left
}
# The passes that skipping rows needs. `prune` runs them so that padding counts for nothing.
ROWS = {name: TRANSFORM[name] for name in ("masks", "bounds", "rows")}
# The passes that any graph with frozen weights needs, to give the results that it gave.
FROZEN: dict[str, Pass] = {"simplify": simplify.simplify, "hiding": hiding.hide_constants}
LOWER: dict[str, Pass] = {
    "leftovers": leftovers.note_leftovers,
    "lower": lower.lower,
    "hiding": hiding.hide_constants,
}


def run(graph: Graph, context: Context, *stages: dict[str, Pass]) -> None:
    """Runs these stages on the graph, or by default all three.

    docs/architecture.md describes `TF_BLOCKSPARSE_PASSES`, which helps to find a fault.
    """
    debug = os.environ.get("TF_BLOCKSPARSE_PASSES", "").split(",")
    graph.refresh()
    for stage in stages or (RECOGNISE, TRANSFORM, LOWER):
        for name, apply in stage.items():
            if f"-{name}" in debug:
                continue
            apply(graph, context)
            graph.refresh()
            if "print" in debug:
                print(f"After {name}: {graph}")
            if "verify" in debug:
                verify(graph)
