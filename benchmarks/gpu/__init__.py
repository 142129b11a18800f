"""Checks and times the CUDA kernels on a real GPU, without TensorFlow; see docs/gpu.md."""
