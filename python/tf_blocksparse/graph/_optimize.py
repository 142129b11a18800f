"""`optimize`, and the callable that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_blocksparse import _internals
from tf_blocksparse.graph import _declared_shapes, _export, _trial
from tf_blocksparse.graph._calls import (
    Call,
    Declared,
    StandIn,
    as_plain_arrays,
    original_of,
    positional_parameters,
)
from tf_blocksparse.graph._context import TARGETS, Context, Int8Choices
from tf_blocksparse.graph._pipeline import FROZEN, Pass
from tf_blocksparse.graph._traces import Trace, Traces
from tf_blocksparse.graph.rules.weights import NewWeights
from tf_blocksparse.ops._arguments import Arguments
from tf_blocksparse.ops._payoff import has_gpu
from tf_blocksparse.ops._portable import is_portable

Report = Callable[[str], Any] | None
_PREPROCESS = "Pass inputs through the model's preprocessor first, as for the model's own call."
_MOST_SHORTCUTS = 1024

DEFAULT_TOLERANCE = 0.05


def optimize(
    model: Any,
    *,
    quantize: str | None = None,
    examples: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
    target: str | None = None,
    report: Report = print,
) -> Optimized:
    """A faster function for inference, made by rewriting what `model` traces.

    It is called as `model` is. A model that declares its inputs is rewritten once for all their
    shapes, and any other function once for each shape. It keeps the weights as they were at the
    first call. Only the variables that `model` itself writes stay variables.

    Args:
        model: a Keras or tf-keras model, a function, a `tf.function`, a concrete function or a
            loaded signature.
        quantize: None, or "int8" for the products' weights and large embeddings.
        examples: inputs on which to run the result beside `model`, in any form that `prune` takes.
            For a function of several arguments give a tuple, and for a signature a dict by name.
        tolerance: with `quantize` and `examples`, the most error that any output may have, relative
            to its spread about its mean. To meet it, the products whose int8 form adds the most
            error stay float.
        target: "cpu" or "gpu", by default what this machine has; or "stock" for TensorFlow's own
            ops alone, which TensorFlow Serving, LiteRT and tf2onnx take.
        report: a function that is called with a table of what was fused, packed or left, and why.
            With `examples`, the table ends with each output's error and the measured speed-up.
            Give None for no report.

    Returns:
        A callable that also has `get_concrete_function` and `export`.

    Raises:
        TypeError: if `model` is a class or is not callable, or if `report` is not a function.
        ValueError: if `target="stock"` comes with `quantize`, if a `tolerance` comes without
            `examples`, or if without `quantize` the result differs from `model` on the examples.

    Examples:
        >>> model = keras.Sequential([keras.Input([64]), keras.layers.Dense(256, "gelu")])
        >>> fast = bs.optimize(model, report=None)
        >>> x = np.ones((2, 64), np.float32)
        >>> bool(np.allclose(fast(x), model(x), atol=1e-4))
        True
    """
    arguments = Arguments("optimize")
    if not callable(model) or isinstance(model, type):
        expected = "a Keras model or a function; of a loaded SavedModel, give a signature"
        raise TypeError(arguments.message("model", expected, type(model).__name__))
    if report is not None and not callable(report):
        raise TypeError(arguments.message("report", "a function, such as print, or None", report))
    target, tolerance = check_options(quantize, target, tolerance, examples is not None)
    fast = Optimized(model, target, Int8Choices() if quantize else None, report)
    if examples is not None:
        fast._try_on(examples, tolerance)
    return fast


def check_options(
    quantize: str | None, target: str | None, tolerance: float, has_examples: bool
) -> tuple[str, float]:
    """Checks the options, and returns the target and the tolerance to use."""
    arguments = Arguments("optimize")
    arguments.choice("quantize", quantize, (None, "int8"))
    arguments.choice("target", target, (None, *TARGETS))
    if quantize and target == "stock":
        raise ValueError(
            'optimize: the target "stock" takes no quantize, as TensorFlow has no int8 product of '
            'this kind. Leave out quantize, or use the target "cpu".'
        )
    if not (tolerance := arguments.real("tolerance", tolerance)) > 0:
        raise ValueError(arguments.message("tolerance", "positive", tolerance))
    if quantize and tolerance != DEFAULT_TOLERANCE and not has_examples:
        raise ValueError("optimize: a tolerance needs examples, on which to measure the error")
    return target or ("gpu" if has_gpu() else "cpu"), tolerance


# Inside a user's `tf.function`, AutoGraph would try to convert this package too, and warn.
_not_converted: Callable[[Callable[..., Any]], Callable[..., Any]] = (
    tf.autograph.experimental.do_not_convert
)


class Optimized(_internals.PartOfSavedModels):
    """What `optimize` gives. It is called as the original model is."""

    def __init__(
        self,
        model: Any,
        target: str,
        int8: Int8Choices | None,
        report: Report,
        stages: Sequence[dict[str, Pass]] = (),
    ) -> None:
        self._model, self._owner = model, _owner_of(model)
        self._declared = Declared.of(model)
        has_preprocessor = getattr(model, "preprocessor", None) is not None
        self._reporter = _Reporter(title_of(model), report, _PREPROCESS if has_preprocessor else "")
        self._traces = Traces(model, target, int8, self._reporter.tell, stages)
        # `_as_call` compares the trace for the declared shapes with the model, unless those shapes
        # are trusted. We trust them for a signature, which is traced for them anyway, and for
        # keras-hub's generation, which keras-hub itself exports for them.
        is_generation = getattr(model, "__name__", "") == "generate_step"
        self._trusts_declared = self._declared.is_signature or is_generation
        self._compared: set[Hashable] = set()  # the keys of the traces that agreed
        self._last: Call | None = None
        self._concrete: dict[Hashable, tuple[Trace, Any]] = {}

    @_not_converted
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Matching arguments to a trace takes a tenth of a MobileNet's time, so it is remembered.
        is_usual = not kwargs and tf.executing_eagerly() and not is_portable()
        plain = as_plain_arrays(args) if is_usual else None
        shortcut_key, arrays = plain or (None, [])
        if known := self._traces.shortcuts.get(shortcut_key):
            self._last, trace = known
            return trace.call_eagerly(arrays)
        call = self._as_call(args, kwargs)
        trace = self._traces.get(call, is_handed_out=not tf.executing_eagerly())
        values = [each.value for each in call.inputs]
        for each in call.inputs:
            each.value = None  # `export` needs only their specs
        self._last = call
        if shortcut_key:
            if len(self._traces.shortcuts) < _MOST_SHORTCUTS:
                self._traces.shortcuts[shortcut_key] = call, trace
            return trace.call_eagerly(arrays)  # so that the first call has the bits of later ones
        return (trace.eager_function if tf.executing_eagerly() else trace.function)(*values)

    def get_concrete_function(self, *args: Any, **kwargs: Any) -> Any:
        """As `tf.function`'s. It holds the packed weights, and nothing of the original."""
        declared = None if args or kwargs else self._declared.call()
        if not (args or kwargs or declared) and Declared.of(self._model).call():
            raise ValueError(
                "get_concrete_function: give a spec with known sizes. This model's results change "
                "when it is traced for the shapes that it declares."
            )
        self._last = call = (declared or self._as_call(args, kwargs)).without_values()
        trace, key = self._traces.get(call, is_handed_out=True), call.key(lambda x: x.given)
        if key not in self._concrete or self._concrete[key][0] is not trace:
            function = tf.function(_export.with_arguments(trace.write), autograph=False)
            args, kwargs = call.with_inputs([each.given for each in call.inputs])
            self._concrete[key] = trace, function.get_concrete_function(*args, **kwargs)
        return self._concrete[key][1]

    def export(self, path: str | os.PathLike[str], input_signature: Any = None) -> None:
        """Writes a SavedModel with a `serve` endpoint.

        Args:
            path: the folder to write.
            input_signature: a spec for each argument. By default an input has the shape that the
                model declares, or else that of the last call with any batch size. Either way, the
                last call's other arguments keep their values.
        """
        call = _export.call_to_export(self._declared, self._last, input_signature)
        parameters = positional_parameters(self._model)
        _export.save(self._traces.get(call), call, self._owner, parameters, os.fspath(path))

    def _saved_children(self) -> dict[str, Any]:
        return _export.saved_with(self._traces.handed_out, self._owner)

    def _trace(self, *args: Any) -> Trace:
        return self._traces.get(self._as_call(args, {}))

    def _as_call(self, args: Any, kwargs: Any) -> Call:
        """Matches the arguments to the model's declared inputs.

        Before a trace for the declared shapes is first used, it is compared with the model itself.
        If they differ, the declaration is dropped and each shape gets its own trace.
        """
        call = Call.of(self._declared, args, kwargs)
        if self._trusts_declared or all(x.general == x.given for x in call.inputs):
            return call
        key = call.key(lambda x: x.general)
        if key in self._compared:
            return call
        if not tf.executing_eagerly() or any(x.value is None for x in call.inputs):
            return Call.of(Declared(), args, kwargs)  # There are no values to compare on.
        if not _declared_shapes.are_safe(self._traces.get(call), call, self._model):
            self._declared = Declared()
            return Call.of(self._declared, args, kwargs)
        self._compared.add(key)
        return call

    def _try_on(self, examples: Any, tolerance: float) -> None:
        """Runs the result beside the model, and reports once at the end."""
        report, self._reporter.report = self._reporter.report, None
        calls = [self._as_call(*each) for each in _trial.arguments_of(self._model, examples)]
        outcome = _trial.run(self._traces, calls, tolerance)
        self._reporter.report, self._last = report, calls[-1].without_values()
        contexts = [self._traces.get(call).context for call in calls]
        self._reporter.tell(*contexts, ending=outcome)


class Reweighted(Optimized, StandIn):
    """What `prune` returns for a function.

    It runs the original's graph with the new weights, and leaves its layers as stock ops.
    """

    def __init__(self, original: Any, new_weights: NewWeights) -> None:
        super().__init__(original, "cpu", None, None, [{"weights": new_weights}, FROZEN])
        self.original, self.new_weights = original, new_weights


class _Reporter:
    """Passes tables on to the user's `report`, each only once."""

    def __init__(self, title: str, report: Report, reminder: str) -> None:
        self._title, self.report, self._reminder = title, report, reminder
        self._told: set[str] = set()

    def tell(self, *contexts: Context, ending: str = "") -> None:
        tables = dict.fromkeys(context.notes.table(self._title) for context in contexts)
        new = [table for table in tables if table not in self._told]
        if self.report and (new or ending):
            self._told.update(new)
            self.report("\n".join(filter(None, [*new, self._reminder, ending])))


def _owner_of(model: Any) -> Any:
    """The object that a method belongs to, or else the model itself."""
    return getattr(original_of(model), "__self__", original_of(model))


def title_of(model: Any) -> str:
    """What the report calls the model."""
    owner = _owner_of(model)
    if isinstance(owner, tf.types.experimental.ConcreteFunction):  # Its name is a generated one.
        return "the signature"
    name = getattr(owner, "name", None) or getattr(owner, "__name__", None)
    return repr(name) if isinstance(name, str) and name != "<lambda>" else "the function"
