"""The graph that `optimize` and `prune` work on, and the ways into it and out of it."""
