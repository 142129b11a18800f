"""`portable()`: a scope in which every op is made of stock TensorFlow ops."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from tf_blocksparse import _internals
from tf_blocksparse.ops._signature import NATIVE

_SCOPE: contextvars.ContextVar[object] = contextvars.ContextVar("portable", default=None)
# The scopes of all threads. A task that copied a scope's context may outlive the scope.
_OPEN: set[object] = set()
_LOCK = threading.Lock()
_HOOKS = contextlib.ExitStack()


def is_portable() -> bool:
    return _SCOPE.get() in _OPEN


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Ops called or traced in here, by this thread, are stock TensorFlow ops.

    A SavedModel written in here loads without this package. A `tf.function` is traced anew inside
    the scope, and goes back to its native traces afterwards.

    Raises:
        ValueError: if a concrete function or a loaded SavedModel that holds native ops is saved in
            the scope, since those cannot be traced again.

    Examples:
        >>> with bs.portable():
        ...     graph = tf.function(bs.rms_norm).get_concrete_function(tf.ones((2, 8))).graph
        >>> any(op.type.startswith("TfBlocksparse") for op in graph.get_operations())
        False
    """
    scope = object()
    token = _SCOPE.set(scope)
    try:
        with _LOCK:
            if not _OPEN:
                _hook(*_internals.TRACE_KEY, _key_traces)
                _hook(*_internals.SAVED_OPS, _refuse_native_ops)
            _OPEN.add(scope)
        yield
    finally:
        with _LOCK:
            _OPEN.discard(scope)
            if not _OPEN:
                _HOOKS.close()
        _SCOPE.reset(token)


def _hook(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces a function of TensorFlow with `wrapper` round it, until the last scope closes."""
    original = getattr(module, name)
    _HOOKS.callback(setattr, module, name, original)
    setattr(module, name, functools.partial(wrapper, original))


def _key_traces(make_context: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    key = make_context(*args, **kwargs)  # under which a tf.function caches its traces
    return key._replace(context=(key.context, "portable")) if is_portable() else key


def _refuse_native_ops(verify: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    functions = graph.library.function if is_portable() else ()
    for function in functions:
        for node in function.node_def:
            if node.op.startswith(NATIVE):
                raise ValueError(
                    f"portable: '{function.signature.name}' holds the native op {node.op}. A "
                    "concrete function or a loaded SavedModel cannot be traced again: call "
                    "get_concrete_function inside portable(), or export the Keras model."
                )
    return verify(graph, *args, **kwargs)
