"""On the CPU, a chain of elementwise ops becomes one pass, an `Elementwise`."""

from tf_blocksparse.graph.rules.chains.rule import fuse_chains

__all__ = ["fuse_chains"]
