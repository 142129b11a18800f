"""Random small transformers, with many spellings of their masks and of what they return."""
