"""`examples=`: runs the result of `optimize` beside the original."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_blocksparse.graph import _batches, _comparison
from tf_blocksparse.graph._calls import Call
from tf_blocksparse.graph._comparison import Difference, Outputs
from tf_blocksparse.graph._context import Int8Choices
from tf_blocksparse.graph._tolerance import within_tolerance
from tf_blocksparse.graph._traces import Trace, Traces
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.lowering.switches import SWITCHES


def arguments_of(model: Any, examples: Any) -> list[tuple[Any, Any]]:
    """The positional and the keyword arguments of each call."""
    is_model = hasattr(model, "layers")
    if is_model or _batches.is_stream(examples):
        batches = _batches.batches_of(model, examples)
    else:
        batches = [examples]
    if not batches or not any(np.size(x) for x in tf.nest.flatten(batches[0], True)):
        raise ValueError("optimize: `examples` is empty")
    return [((batch,), {}) if is_model else _for_function(model, batch) for batch in batches]


def _for_function(function: Any, batch: Any) -> tuple[Any, Any]:
    if signature := getattr(function, "structured_input_signature", None):
        if isinstance(batch, Mapping) and signature[1]:
            if missing := sorted(signature[1].keys() - batch.keys()):
                raise ValueError(f"optimize: `examples` lacks the input {missing[0]!r}")
            return (), {name: batch[name] for name in signature[1]}
        count, names = len(signature[0]), []
    else:
        parameters = inspect.signature(function).parameters.values()
        names = [each.name for each in parameters]
        takes_any = any(each.kind is each.VAR_POSITIONAL for each in parameters)
        count = 2 if takes_any and not isinstance(function, keras.Layer) else len(names)
    if isinstance(batch, Mapping) and set(batch) <= set(names):
        return (), batch
    is_several = isinstance(batch, tuple | list) and all(map(_is_argument, batch)) and count > 1
    if is_several or (isinstance(batch, tuple) and len(batch) == 1):
        return batch, {}
    return (np.asarray(batch, np.float32) if _is_numbers(batch) else batch,), {}


def _is_numbers(batch: Any) -> bool:
    return isinstance(batch, list) and all(type(x) is float for x in tf.nest.flatten(batch))


def _is_argument(value: Any) -> bool:
    return not isinstance(value, list | float)


class _Attempt:
    def __init__(self, traces: Traces, calls: list[Call]) -> None:
        self._traces, self._calls = traces, calls
        for call in calls:  # A later call may change how an earlier one is rewritten.
            traces.get(call)
        self._dtype = traces.get(calls[0]).context.least_precise
        self._expected = self._run(lambda trace: trace.original)
        again = self._run(lambda trace: trace.original)
        self.steady = _comparison.steady_outputs(self._expected, again, self._dtype)

    def _run(self, function_of: Callable[[Trace], Any], most: int | None = None) -> list[Outputs]:
        """Each call starts from the variables as they were, and leaves them so."""
        results = []
        for call in self._calls[:most]:
            trace = self._traces.get(call)
            state = [(each, each.read_value()) for each in trace.live_variables()]
            try:
                results.append(_named(function_of(trace)(*(x.value for x in call.inputs))))
            finally:
                for variable, value in state:
                    variable.assign(value)
        return results

    def differences(self) -> dict[str, Difference]:
        actual = self._run(lambda trace: trace.function)
        return _comparison.differences(actual, self._expected, self._dtype)

    def worst_error(self) -> float:
        differences = self.differences()
        return max((differences[name].error for name in self.steady), default=0.0)

    def set_switches(self, values: Array) -> None:
        for call in self._calls:
            _ = self._traces.get(call).function  # Writing it makes the variable.
        self._traces.store.variables[SWITCHES.key].assign(values)

    def speed_up(self) -> float:
        return _comparison.speed_up(
            lambda: self._run(lambda trace: trace.original, 1),
            lambda: self._run(lambda trace: trace.function, 1),
        )


def _named(results: Any) -> Outputs:
    outputs = {}
    for path, value in keras.tree.flatten_with_path(results):
        name = "/".join(map(str, path))
        name = name if path and isinstance(path[0], str) else f"output {name}".strip()
        parts = [x for x in tf.nest.flatten(value, expand_composites=True) if x is not None]
        for index, part in enumerate(parts):
            outputs[f"{name}/{index}" if len(parts) > 1 else name] = np.asarray(part.numpy())
    return outputs


def run(traces: Traces, calls: list[Call], tolerance: float) -> str:
    """The end of the report. With int8, `traces` keeps the choices that meet the tolerance."""

    def build(choices: Int8Choices) -> _Attempt:
        traces.start_again(choices)
        return _Attempt(traces, calls)

    attempt = within_tolerance(build, tolerance) if traces.int8 else _Attempt(traces, calls)
    differences = attempt.differences()
    has_int8 = traces.int8 and traces.int8.candidates.keys() - traces.int8.floats
    lines = ["On the examples, against the original:"]
    for name, difference in differences.items():
        if name in attempt.steady and difference.fault and not has_int8:
            raise ValueError(
                f"optimize: on the examples, the result differs from the original: {name} "
                f"{difference.fault}. Keep using the original model."
            )
        lines.append(
            f"  {difference if name in attempt.steady else f'{name}: random, so not compared'}"
        )
    return "\n".join([*lines, f"  speed-up: {attempt.speed_up():.2f}x"])
