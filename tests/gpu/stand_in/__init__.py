"""Tests for a process of its own, in which libcuda.so.1 is the stand-in."""
