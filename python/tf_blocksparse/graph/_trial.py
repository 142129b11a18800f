"""`examples=`: runs the result of `optimize` beside the original."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph import _batches, _comparison
from tf_blocksparse.graph._calls import (
    Call,
    Declared,
    infer,
    leaves_by_path,
    original_of,
    output_name,
)
from tf_blocksparse.graph._comparison import Difference, Outputs
from tf_blocksparse.graph._context import Int8Choices
from tf_blocksparse.graph._snapshots import table_contents
from tf_blocksparse.graph._tolerance import within_tolerance
from tf_blocksparse.graph._traces import Trace, Traces
from tf_blocksparse.graph.ir import variables
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.lowering.switches import SWITCHES

_TABLE_WRITES = ("LookupTableImport", "LookupTableInsert", "LookupTableRemove")


def arguments_of(model: Any, examples: Any, caller: str = "optimize") -> list[tuple[Any, Any]]:
    """Turns the user's examples into the positional and the keyword arguments of each call."""
    model, what = original_of(model), "`examples`" if caller == "optimize" else "`data`"
    calls: list[tuple[Any, Any]]
    if hasattr(model, "layers"):
        calls = [((batch,), {}) for batch in _batches.batches_of(model, examples)]
    else:
        batches = _batches.read_stream(examples) if _batches.is_stream(examples) else [examples]
        calls = [_for_function(model, batch, f"{caller}: {what}") for batch in batches]
    if not calls or not any(np.size(x) for x in tf.nest.flatten(calls[0], True)):
        raise ValueError(f"{caller}: {what} is empty")
    return calls


def _for_function(function: Any, batch: Any, what: str) -> tuple[Any, Any]:
    """The arguments for one batch. `what` names the data in an error.

    A dict holds keyword arguments if its keys are the function's names, and a tuple holds
    positional ones.
    """
    names, most = _parameters_of(function)
    if isinstance(batch, Mapping) and batch.keys() & set(names):
        declared = Declared.of(function)
        if declared.is_signature and (missing := [name for name in names if name not in batch]):
            raise ValueError(f"{what} lacks the input {missing[0]!r}")
        if declared.is_signature or batch.keys() <= set(names):
            return (), {name: batch[name] for name in names if name in batch}
    if isinstance(batch, tuple):  # Items beyond the function's parameters are labels.
        return batch[:most], {}
    if isinstance(batch, list) and most > 1 and all(hasattr(x, "shape") for x in batch):
        return batch, {}
    return (_batches.as_arrays(batch),), {}


def _parameters_of(function: Any) -> tuple[list[str], int]:
    """The names of a function's parameters, and how many it takes by position."""
    if not hasattr(function, "function_type") and (named := Declared.of(function).kwargs):
        return list(named), len(named)
    signature = getattr(function, "function_type", None) or inspect.signature(function)
    parameters = signature.parameters.values()
    names = [x.name for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    takes_any = any(x.kind is x.VAR_POSITIONAL for x in parameters)
    return names, sys.maxsize if takes_any else len(names)


class _Attempt:
    """The rewritten model with its examples. `steady` names the outputs that are not random."""

    def __init__(self, traces: Traces, calls: list[Call]) -> None:
        self._traces, self._calls = traces, calls
        for call in calls:  # A later call may change how an earlier one is rewritten.
            traces.get(call)
        self._dtype = traces.get(calls[0]).context.least_precise
        self._expected = self._run(lambda trace: trace.original)
        self.steady = set(self._expected[0])
        self.find_random_outputs(1)

    def find_random_outputs(self, runs: int) -> None:
        for _ in range(runs):
            again = self._run(lambda trace: trace.original)
            self.steady &= _comparison.steady_outputs(self._expected, again, self._dtype)

    def _run(self, function_of: Callable[[Trace], Any], most: int | None = None) -> list[Outputs]:
        """Runs the first `most` calls. Each leaves the variables as it found them."""
        results = []
        for call in self._calls[:most]:
            trace = self._traces.get(call)
            with _state_restored(trace):
                results.append(
                    _outputs_by_name(function_of(trace)(*(x.value for x in call.inputs)))
                )
        return results

    def differences(self) -> dict[str, Difference]:
        actual = self._run(lambda trace: trace.eager_function)
        return _comparison.differences(actual, self._expected, self._dtype)

    def worst_error(self) -> float:
        differences = self.differences()
        return max((differences[name].error for name in self.steady), default=0.0)

    def set_switches(self, values: Array) -> None:
        for call in self._calls:
            _ = self._traces.get(call).eager_function  # Writing it makes the variable.
        self._traces.store.variables[SWITCHES.key].assign(values)

    def speed_up(self) -> float:
        return _comparison.speed_up(
            lambda: self._run(lambda trace: trace.original, 1),
            lambda: self._run(lambda trace: trace.eager_function, 1),
        )


@contextlib.contextmanager
def _state_restored(trace: Trace) -> Iterator[None]:
    """Afterwards, restores the variables and the tables that the trace writes."""
    values = [(variable, variable.read_value()) for variable in trace.live_variables()]
    tables = []
    for value, handle in trace.outer.items():
        uses = variables.uses_of(value)
        if any(node.type.startswith(_TABLE_WRITES) for node in uses):
            tables.append((handle, table_contents(handle, uses)))
    try:
        yield
    finally:
        for variable, old in values:
            variable.assign(old)
        for handle, contents in tables:
            if contents:
                tf.raw_ops.LookupTableImportV2(
                    table_handle=handle, keys=contents[0], values=contents[1]
                )


def _outputs_by_name(results: Any) -> Outputs:
    outputs = {}
    for path, value in leaves_by_path(results):
        name = output_name(path)
        parts = [x for x in tf.nest.flatten(value, expand_composites=True) if x is not None]
        for index, part in enumerate(parts):
            part_name = f"{name}/{index}" if len(parts) > 1 else name
            outputs[part_name] = np.asarray(tf.convert_to_tensor(part).numpy())
    return outputs


def agrees_with_model(trace: Trace, call: Call, values: list[Any], model: Any) -> bool:
    """Whether the trace, before any rewrite, gives what the model does on this call with `values`.

    A layer's Python may do something else where a size is unknown, which no graph shows.
    """
    args, kwargs = call.with_inputs(values)
    with _state_restored(trace):
        expected = _outputs_by_name(infer(model, args, kwargs))
    try:
        with _state_restored(trace):
            actual = _outputs_by_name(trace.original(*values))
    except tf.errors.OpError:
        return False
    steady = _comparison.steady_outputs
    is_whole = actual.keys() == expected.keys()
    return is_whole and steady([expected], [actual], trace.context.least_precise) == set(expected)


def run(traces: Traces, calls: list[Call], tolerance: float) -> str:
    """Compares the result with the original, and returns the end of the report.

    With int8, `traces` is left with the choices that meet the tolerance.
    """

    def build(choices: Int8Choices) -> _Attempt:
        traces.start_again(choices)
        return _Attempt(traces, calls)

    attempt = within_tolerance(build, tolerance) if traces.int8 else _Attempt(traces, calls)
    differences = attempt.differences()
    has_int8 = traces.int8 is not None and traces.int8.has_int8
    if not has_int8 and any(differences[name].fault for name in attempt.steady):
        attempt.find_random_outputs(_comparison.RUNS_BEFORE_REFUSING)
    lines = ["On the examples, against the original:"]
    for name, difference in differences.items():
        if name in attempt.steady and difference.fault and not has_int8:
            raise ValueError(
                f"optimize: on the examples, the result differs from the original: {name} "
                f"{difference.fault}. Keep using the original model."
            )
        lines.append(_comparison.report_line(name, difference if name in attempt.steady else None))
    return "\n".join([*lines, f"  speed-up: {attempt.speed_up():.2f}x"])
