"""The graph that `optimize` and `prune` work on, and the ways into it and out of it.

Start with `graph.py`, which has values, nodes and graphs. `read.py` makes such a graph from
TensorFlow's, and `write.py` turns it back. Rules replace TensorFlow's own ops, which are called
stock ops here, with the typed operations of `operations.py`.
"""
