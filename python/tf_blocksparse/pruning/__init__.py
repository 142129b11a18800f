"""Zeroes blocks of a model's weights, and leaves its layers as they are."""
