"""Proves which tokens the outputs need, and computes only their rows."""
