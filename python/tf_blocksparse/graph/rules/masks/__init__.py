"""Takes attention's masks apart, so that what follows from positions is never built.

A model often builds one large mask from a causal pattern and a padding mask. `terms.py` splits such
a mask into conditions. `bands.py` recognises those that depend only on positions, with the
arithmetic of `affine.py`, and `rule.py` gives them to the `Attention`.
"""
