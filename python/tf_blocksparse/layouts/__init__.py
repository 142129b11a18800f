"""Descriptions of which blocks of a weight matrix exist."""

from tf_blocksparse.layouts.block_layout import BlockLayout

__all__ = ["BlockLayout"]
