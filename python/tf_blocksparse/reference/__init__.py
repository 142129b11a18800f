"""Each native op in plain TensorFlow, for float64 and for derivatives of the fused gradients.

Private. A function takes its op's inputs and attributes by name, already checked, and gives a dict
that holds at least the op's outputs, unrounded: float64 for float64 data, and otherwise float32.
"""
