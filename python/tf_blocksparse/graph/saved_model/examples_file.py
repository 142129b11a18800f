"""Reads `--examples`: an `.npz` by input name, or the JSON body of a TensorFlow Serving request."""

from __future__ import annotations

import base64
import dataclasses
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tf_blocksparse.graph.ir.constants import Array
from tf_blocksparse.graph.saved_model.serving import Inputs, Specs


class _Base64(str):
    """Text that is still encoded. It is decoded later, so that an error can name its input."""

    def decoded(self, name: str) -> bytes:
        try:
            return base64.b64decode("".join(self.split()), validate=True)
        except ValueError:
            raise ValueError(f'{name!r} has a "b64" value that is not valid base64') from None


_UNNAMED = ""  # the name of the one input of a file that names none
_KINDS: dict[type, str] = {
    **dict.fromkeys((bool, int, float), "numbers"),
    **dict.fromkeys((str, bytes, _Base64), "text"),
    list: "rows",
    dict: "an object",
    type(None): "null",
}


@dataclasses.dataclass
class ExamplesFile:
    """The contents of such a file. Each method raises `ValueError` with the cause of a fault."""

    columns: dict[str, Any]  # arrays or nested lists, by input name
    signature: str | None = None  # the one that they are for, if the file says so

    @classmethod
    def read(cls, path: Path) -> ExamplesFile:
        if zipfile.is_zipfile(path) or path.suffix == ".npz":
            return cls(_read_npz(path))
        data = path.read_bytes()
        if not data.strip():
            raise ValueError("it is empty")
        try:
            body = json.loads(data, object_hook=_decoded)
        except (json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"it is neither an .npz file nor valid JSON: {error}") from None
        if not isinstance(body, dict) or ("instances" in body) == ("inputs" in body):
            raise ValueError('it must be a JSON object with either "instances" or "inputs"')
        columns = _of_rows(body["instances"]) if "instances" in body else body["inputs"]
        columns = columns if isinstance(columns, dict) else {_UNNAMED: columns}
        return cls(columns, body.get("signature_name") or None)

    def for_signatures(self, signatures: dict[str, Specs], must_fit: bool) -> dict[str, Inputs]:
        """The inputs of each signature that the examples fit, the likeliest first.

        With `must_fit`, it is an error if they fit none.
        """
        names = [name for name in signatures if self.signature in (None, name)]
        found, errors = {}, []
        # If they fit none, the error is about the signature that they are most likely for.
        names.sort(key=lambda name: name != "serving_default")
        names.sort(key=lambda name: -len(self.columns.keys() & signatures[name].keys()))
        for name in names:
            try:
                found[name] = self._for_signature(name, signatures[name])
            except ValueError as error:
                errors.append(error)
        if must_fit and not names:
            raise ValueError(
                f"it is for {self.signature!r}, and the model has {_listed(signatures)}"
            )
        if must_fit and not found:
            raise errors[0]
        return found

    def _for_signature(self, signature: str, specs: Specs) -> Inputs:
        columns = self.columns
        if list(columns) == [_UNNAMED] and len(specs) == 1:
            columns = dict.fromkeys(specs, columns[_UNNAMED])
        if not specs or specs.keys() - columns.keys():
            given = _listed(columns) if any(columns) else "no input names"
            raise ValueError(f"it has {given}, and {signature!r} takes {_listed(specs)}")
        return {name: _as_input(name, columns[name], spec) for name, spec in specs.items()}


def _listed(names: Any) -> str:
    return ", ".join(map(repr, sorted(names))) or "none"


def _read_npz(path: Path) -> dict[str, Any]:
    if not path.stat().st_size:
        raise ValueError("it is empty")
    columns = {}
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
            for name in file:
                try:
                    columns[name] = file[name]
                except ValueError as error:
                    cause = "is of Python objects, such as ragged rows, or is damaged"
                    raise ValueError(f"its array {name!r} {cause}: {error}") from None
    except (zipfile.BadZipFile, EOFError, zlib.error) as error:
        raise ValueError(f"it is a damaged .npz file: {error}") from None
    if not columns:
        raise ValueError("it has no examples")
    return {_UNNAMED: columns["arr_0"]} if list(columns) == ["arr_0"] else columns


def _decoded(value: dict[str, Any]) -> Any:
    """Marks the text of TensorFlow Serving's `{"b64": ...}`, and leaves any other object."""
    is_encoded = list(value) == ["b64"] and isinstance(value["b64"], str)
    return _Base64(value["b64"]) if is_encoded else value


def _of_rows(instances: Any) -> Any:
    """Turns a request's "instances" into columns, by input name if they have names."""
    if not isinstance(instances, list) or not instances:
        raise ValueError('it has no examples: "instances" must be a list of them')
    if not isinstance(instances[0], dict):
        return instances
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != instances[0].keys():
            names = instance.keys() if isinstance(instance, dict) else set()
            missing = instances[0].keys() ^ names
            raise ValueError(f"instances 0 and {index} differ in their inputs: {_listed(missing)}")
    return {name: [instance[name] for instance in instances] for name in instances[0]}


def _as_input(name: str, values: Any, spec: Any) -> Array:
    """Checks a column against the input's spec, and converts it to the spec's dtype."""
    if spec is None:
        raise ValueError(f"the input {name!r} is sparse or ragged, which a file cannot give")
    dtype, shape = spec.dtype, spec.shape
    array = values if isinstance(values, np.ndarray) else np.array(values, object)
    elements = array.flat if array.dtype == object else array.flat[:1].tolist()
    kinds = {_KINDS.get(type(element), "values of another kind") for element in elements}
    if "rows" in kinds:
        raise ValueError(f"{name!r} is ragged: its rows differ in length, so pad them")
    if array.shape[:1] == (0,):
        raise ValueError("it has no examples")
    # A signature with a fixed batch size takes more examples than that in several calls.
    one_call = array.shape
    if shape.rank and array.ndim and shape[0]:
        one_call = (min(len(array), shape[0]), *array.shape[1:])
    if not shape.is_compatible_with(one_call):
        raise ValueError(f"{name!r} has the shape {array.shape}, and the model takes {shape}")
    if wrong := kinds - {"text" if dtype == tf.string else "numbers"}:
        raise ValueError(f"{name!r} has {min(wrong)}, and the model takes {dtype.name}")
    if dtype == tf.string:
        texts = [x.decoded(name) if isinstance(x, _Base64) else x for x in array.flat]
        return np.array([*map(tf.compat.as_bytes, texts)], object).reshape(array.shape)
    if dtype.is_floating:
        return array.astype(np.float64).astype(dtype.as_numpy_dtype)
    low, high = (0, 1) if dtype.is_bool else (dtype.min, dtype.max)
    for value in np.unique(array).tolist():
        if not low <= value <= high or value != int(value):
            raise ValueError(f"{name!r} has {value}, which is no integer in {dtype.name}'s range")
    return array.astype(dtype.as_numpy_dtype)
