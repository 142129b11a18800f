"""Descriptions of which blocks of a weight matrix exist."""

from tf_blocksparse.layouts.block_layout import BlockLayout
from tf_blocksparse.layouts.channel_groups import ChannelGroups

__all__ = ["BlockLayout", "ChannelGroups"]
