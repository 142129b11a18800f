"""Proves which tokens the outputs need, and computes only their rows.

A classifier reads one token, and a sentence embedding only the tokens that are not padding. A
token's row is all of a value's elements for that token. In the order of the work:

- `uses.py` finds the ops that pick or mask tokens, which is where a need starts.
- `needs.py` describes such a set of tokens.
- `analysis.py` passes the needs backwards. At an attention, `keys.py` adds the keys that are seen.
- `rule.py` copies the nodes onto the needed rows, which `rows.py` gathers and scatters.
- `report.py` says which products skip rows, or why the padding is computed.

The other files serve those. `origins.py` tells a padding mask from any other factor,
`generation.py` finds how much of its cache a decoding loop reads, and `regrouping.py` follows rows
through a reshape that changes the number of examples.
"""
