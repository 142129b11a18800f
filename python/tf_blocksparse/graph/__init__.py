"""Rewrites a traced graph for inference."""
