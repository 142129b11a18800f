"""On the CPU, the loop of an RNN becomes one product over all steps, and a `Recurrence`."""

from tf_blocksparse.graph.rules.recurrence.rule import RULE

__all__ = ["RULE"]
