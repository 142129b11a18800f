"""The rewrites, a file for each. None of them makes a TensorFlow op or packs a weight.

Most are a `Rule`, which `rule.py` describes. `_pipeline.py` says in which order they run, and why.
"""
