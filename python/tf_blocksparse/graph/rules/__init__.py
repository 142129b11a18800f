"""The rewrites, a file for each. None of them makes a TensorFlow op or packs a weight."""
