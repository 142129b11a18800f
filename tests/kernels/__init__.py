"""Checks of the kernels through the pybind11 module alone, on any back end."""
