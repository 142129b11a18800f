from ops.conftest import exact_float32  # noqa: F401
