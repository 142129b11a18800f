"""`portable()`: a scope in which every op is made of stock TensorFlow ops."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.saved_model import save

_ACTIVE = contextvars.ContextVar("tf_blocksparse.portable", default=False)
is_portable = _ACTIVE.get


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Ops called or traced in here, by this thread, are stock TensorFlow ops.

    A SavedModel written in here loads without this package. A `tf.function` is traced anew inside
    the scope, and goes back to its native traces afterwards.
    """
    _hook_tensorflow()
    token = _ACTIVE.set(True)
    try:
        yield
    finally:
        _ACTIVE.reset(token)


@functools.cache
def _hook_tensorflow() -> None:
    """TensorFlow has no public way to do either of these. Outside the scope they change nothing."""
    make_context, verify_ops = function_context.make_function_context, save._verify_ops

    def keyed_context(*args: Any, **kwargs: Any) -> Any:
        key = make_context(*args, **kwargs)  # under which a tf.function caches its traces
        return key._replace(context=(key.context, "portable")) if is_portable() else key

    def verify_stock_ops(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if is_portable():
            _refuse_native_ops(graph)
        return verify_ops(graph, *args, **kwargs)

    function_context.make_function_context = keyed_context
    save._verify_ops = verify_stock_ops


def _refuse_native_ops(graph: Any) -> None:
    for function in graph.library.function:
        for node in function.node_def:
            if node.op.startswith("TfBlocksparse"):
                raise ValueError(
                    f"portable: '{function.signature.name}' holds the native op {node.op}. A "
                    "concrete function or a loaded SavedModel cannot be traced again: call "
                    "get_concrete_function inside portable(), or export the Keras model."
                )
