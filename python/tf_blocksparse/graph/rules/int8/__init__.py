"""Chooses what `quantize` turns into int8, with no examples to go by.

A product quantises each row of its input as it comes. So it needs features of similar scale
(`inputs.py`), and readers that can bear about 1% of noise (`readers.py`). `rule.py` leaves a layer
float where the graph or the weights put either in doubt, or where it is too small to gain, and
`tables.py` judges an embedding's values. Each `why_...` function gives such a reason for the
report, or None. Where only a few features are out of scale, `equalising.py` evens them out.
"""
