"""The last step, which packs weights and chooses the ops that run on the target.

Lowering makes no op itself. It gives each typed operation an `emit` function, which `ir/write.py`
calls with a reader of constants and the node's input tensors.
"""
