"""On the CPU, the loop of an RNN becomes one product over all steps, and a `Recurrence`."""

from tf_blocksparse.graph.rules.recurrence.rule import fuse_loops

__all__ = ["fuse_loops"]
