"""The ops' Python wrappers and gradients. Private: `tf_blocksparse` exports the public names.

A public function converts its arguments with `Arguments`, and calls an `Op` (`_op.py`) with named
inputs and attributes. `_l2_normalize.py` is the smallest whole example.
"""
