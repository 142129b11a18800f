"""The callbacks that change which blocks a model has while it trains.

`_pruning.py` has `BlockPruning`, which uses `_budget.py` to choose blocks and `_mask.py` to hold
the others at zero. `_regrowth.py` has `BlockRegrowth`, which uses `_probe.py` to measure gradients.
Both count their steps in `_callback.py`, hook into Keras through `_fit.py`, and find the weakest
blocks with `_ranking.py` and `_cover.py`.
"""
