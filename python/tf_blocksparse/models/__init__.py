"""Whole Keras models: converting their layers, and pruning them. Private."""
