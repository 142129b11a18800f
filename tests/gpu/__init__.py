"""The CUDA back end, tested with no GPU."""
