"""Loads what the command wrote, and runs it beside the source."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import tensorflow as tf

from tf_blocksparse.graph import _comparison
from tf_blocksparse.graph._comparison import Difference, Outputs
from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.saved_model import serving
from tf_blocksparse.graph.saved_model.edit import Edited
from tf_blocksparse.graph.saved_model.made_up import made_up_inputs
from tf_blocksparse.graph.saved_model.serving import Inputs, Served

# By signature and then by output, with None for an output that is random.
_Differences = dict[str, dict[str, Difference | None]]
# What a signature raises for inputs that it does not take.
REFUSALS = (tf.errors.OpError, ValueError, TypeError)


def cause_of(error: BaseException) -> str:
    """The one line of an error that tells its cause.

    For an op that failed this is the last line, which TensorFlow puts after the node's stack trace.
    """
    text = getattr(error, "message", None) or getattr(error, "strerror", None) or str(error)
    lines = [line.strip() for line in text.split("Original stack trace")[0].splitlines()]
    causes = [line for line in lines if line and not line.startswith("[[")]
    if not causes:
        return type(error).__name__
    cause = causes[-1] if "Graph execution error" in text else causes[0]
    return cause[:300]


class Reference:
    """What one meta graph of the source gives, from a fresh start and in a fixed order of calls."""

    def __init__(self, source: Path, served: Served, examples: dict[str, Inputs]) -> None:
        """Chooses the inputs of each signature, and runs the source on them.

        `served` is used only to find inputs that work. Trying them may change its variables, so the
        expected outputs come from a fresh load.
        """
        self.tags, self.examples = list(served.meta_graph.meta_info_def.tags), examples
        self.batches: dict[str, list[Inputs]] = {}  # by signature
        self.untried: dict[str, str] = {}  # why each other signature cannot be run
        for name, specs in served.specs.items():
            if name in examples:
                self.batches[name] = serving.in_batches(examples[name], specs)
                try:
                    served.run(name, self.batches[name][0])
                except REFUSALS:  # Its first axis may count a graph's nodes, and not examples.
                    self.batches[name] = [examples[name]]
            else:
                self._find_inputs(served, name)
        self._source = source
        self.expected = self._run_source()
        self.reruns = [self._run_source()]  # An output that differs in one is random.

    def _find_inputs(self, served: Served, name: str) -> None:
        """Keeps the first made-up inputs that the signature takes, or else why there are none."""
        if served.writes_files(name):
            self.untried[name] = "it writes files"
            return
        self.untried[name] = "it has a sparse or ragged input"
        guesses = made_up_inputs(served.specs[name], served.meta_graph.graph_def)
        for index, inputs in enumerate(guesses):
            try:
                served.run(name, inputs)
            except REFUSALS as error:
                if index == 0:
                    self.untried[name] = f"the source refuses made-up inputs ({cause_of(error)})"
            else:
                self.batches[name] = [inputs]
                del self.untried[name]
                return

    def _run_source(self) -> dict[str, list[Outputs]]:
        results = {}
        with contextlib.closing(Served(self._source, self.tags)) as served:
            for name, batches in self.batches.items():
                try:
                    results[name] = [served.run(name, batch) for batch in batches]
                except REFUSALS as error:
                    cause = cause_of(error)
                    raise ValueError(
                        f"the source's {name!r} fails on its inputs: {cause}"
                    ) from None
        return results

    def run_again(self, times: int) -> None:
        self.reruns += [self._run_source() for _ in range(times)]

    def steady_outputs(self, name: str, dtype: tf.DType) -> set[str]:
        expected = self.expected[name]
        agreed = (_comparison.steady_outputs(expected, run[name], dtype) for run in self.reruns)
        return set.intersection(*agreed)


class Check:
    """A new folder, and how it compares. It is an `Attempt` for `within_tolerance`."""

    def __init__(self, folder: Path, edited: Edited, references: list[Reference]) -> None:
        self.folder, self.edited, self._references = folder, edited, references
        self._switches: Array | None = None

    def set_switches(self, values: Array) -> None:
        self._switches = values

    def _differences(self, reference: Reference) -> _Differences:
        dtype, found = self.edited.least_precise, {}
        with contextlib.closing(Served(self.folder, reference.tags)) as served:
            if self.edited.switches and self._switches is not None:
                served.assign(self.edited.switches, self._switches)
            for name, batches in reference.batches.items():
                actual = [served.run(name, batch) for batch in batches]
                steady = reference.steady_outputs(name, dtype)
                pairs = _comparison.differences(actual, reference.expected[name], dtype).items()
                found[name] = {key: each if key in steady else None for key, each in pairs}
        return found

    def worst_error(self) -> float:
        """The largest error of any output on the user's examples."""
        return max(
            (
                difference.error
                for reference in self._references
                for name, outputs in self._differences(reference).items()
                for difference in outputs.values()
                if difference and name in reference.examples
            ),
            default=0.0,
        )

    def _checked_differences(self, reference: Reference, has_int8: bool) -> _Differences:
        """Raises `ValueError` at a fault, unless more runs show that the output is random."""
        found = self._differences(reference)
        if _faults(found, has_int8):
            reference.run_again(_comparison.RUNS_BEFORE_REFUSING)
            found = self._differences(reference)
            if faults := _faults(found, has_int8):
                raise ValueError(faults[0])
        return found

    def lines(self, source: Path, has_int8: bool) -> list[str]:
        """The end of the report. Raises `ValueError` if the new model does not work."""
        lines = []
        for reference in self._references:
            for name, outputs in self._checked_differences(reference, has_int8).items():
                inputs = "the examples" if name in reference.examples else "made-up inputs"
                lines.append(f"{name!r} on {inputs}, against the source:")
                lines += [_comparison.report_line(key, each) for key, each in outputs.items()]
                if name in reference.examples:
                    lines.append(f"  speed-up: {self._speed_up(source, reference, name):.2f}x")
            for name, reason in reference.untried.items():
                lines.append(f"Could not try {name!r}, as {reason}.")
        return lines

    def _speed_up(self, source: Path, reference: Reference, name: str) -> float:
        with contextlib.ExitStack() as stack:
            runs = []
            for folder in source, self.folder:
                served = stack.enter_context(contextlib.closing(Served(folder, reference.tags)))
                runs.append(functools.partial(served.run, name, reference.batches[name][0]))
                runs[-1]()
            return _comparison.speed_up(*runs)


def _faults(found: _Differences, has_int8: bool) -> list[str]:
    """The messages for the outputs that differ by more than rounding explains.

    With int8 only a NaN or an infinity counts. Even a shape may then differ, as a detector's does.
    """
    return [
        f"in {name!r}, the output {each.name!r} {each.fault}"
        for name, outputs in found.items()
        for each in outputs.values()
        if each and each.fault and (not has_int8 or each.fault == _comparison.NOT_FINITE)
    ]
