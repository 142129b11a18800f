"""`prune`: removes units and blocks from a trained model, and refits the weights that stay.

What is removed becomes zeros, so the layers keep their classes and shapes. `_prune.py` runs these
steps:

1. `_network.py` traces the model. `_matrices.py` finds the weights that can be pruned, and
   `_structures.py` the layers that can only get narrower together.
2. `_statistics.py` measures each matrix's inputs, and how sensitive the outputs are to its errors.
3. `_narrowing.py` chooses whole units to remove, and then `_blocks.py` chooses blocks. Both weigh
   the error of a removal against what it saves by `_costs.py`, and write into a `Plan`.
4. `_refit.py` fits the weights that stay by least squares, layer by layer.
5. `_account.py` reports what was removed, and how the outputs changed.
"""
