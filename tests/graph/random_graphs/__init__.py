"""Seeded random graphs, on which `optimize` is compared with the original, element by element.

`program` composes the blocks of `products`, `norms`, `attention` and `control`, and `comparison`
judges the results. To search for failing seeds:

    PYTHONPATH=python:tests python -m graph.random_graphs --first 1000 --minutes 60
"""
