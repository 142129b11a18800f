"""`--examples FILE` reads an ordinary file however it was saved, and names a bad one's fault.

The models here write down each example that they are given, so a test sees what the command read.
"""

import base64
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow as tf

from tf_blocksparse.__main__ import main

from .saved_models import DEFAULT, WIDTH, matrix
from .serving import Request, from_session

X = np.random.default_rng(0).integers(-8, 8, (3, WIDTH)).astype(np.float32) / 4
IDS = np.int32([4, 0, 2])
TEXT = ["naïve café", "日本語", ""]
COLUMNS = {"x": X.tolist(), "ids": IDS.tolist(), "text": TEXT}
ARRAYS = {"x": X, "ids": IDS, "text": np.array(TEXT)}
BINARY = [b"\xff\x00\xfe", b"\x89PNG\r\n", b"ends in zero\x00"]


class Recorder(NamedTuple):
    folder: Path
    log: Path

    def examples_seen(self, action):
        self.log.write_text("")
        action()
        return set(self.log.read_text().splitlines())


def write_down(log, label, *columns):
    """Adds a line to the log for each example."""
    rows = tf.strings.reduce_join(tf.concat(columns, 1), 1, separator=" ")
    lines = tf.strings.reduce_join(label + " " + rows, separator="\n")
    tf.print(lines, output_stream=f"file://{log}")


@pytest.fixture(scope="module")
def three_inputs(tmp_path_factory):
    root, module = tmp_path_factory.mktemp("three_inputs"), tf.Module()
    module.w = tf.Variable(matrix(1))

    def serve(x, ids, text):
        others = tf.stack([tf.as_string(ids), tf.io.encode_base64(text)], 1)
        write_down(root / "log", DEFAULT, tf.as_string(x), others)
        return {"y": x @ module.w + tf.cast(ids + tf.strings.length(text), tf.float32)[:, None]}

    specs = tf.TensorSpec([None, WIDTH]), *(tf.TensorSpec([None], t) for t in (tf.int32, tf.string))
    tf.saved_model.save(module, root / "model", tf.function(serve, specs))
    return Recorder(root / "model", root / "log")


@pytest.fixture(scope="module")
def one_input(tmp_path_factory):
    root, module = tmp_path_factory.mktemp("one_input"), tf.Module()
    module.w = tf.Variable(matrix(1))

    def signature(name):
        def serve(x):
            write_down(root / "log", name, tf.as_string(x))
            return {"y": x @ module.w}

        return tf.function(serve, [tf.TensorSpec([None, WIDTH])])

    signatures = {name: signature(name) for name in (DEFAULT, "other")}
    tf.saved_model.save(module, root / "model", signatures)
    return Recorder(root / "model", root / "log")


def npz(*arrays, save=np.savez, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return "examples.npz", file.getvalue()


def body(encoding="utf-8", newline="\n", **fields):
    text = json.dumps(fields, indent=1, ensure_ascii=False).replace("\n", newline)
    return "examples.json", text.encode(encoding)


def rows(**changes):
    columns = COLUMNS | changes
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def optimize(model, file, folder):
    name, data = file
    if data is not None:
        (folder / name).write_bytes(data)
    options = "--examples", str(folder / name)
    assert main(["optimize", str(model.folder), str(folder / "new"), *options]) == 0


def assert_read_as(request, model, file, folder):
    expected = model.examples_seen(lambda: from_session(model.folder, [request]))
    assert len(expected) == len(X)
    assert expected <= model.examples_seen(lambda: optimize(model, file, folder))
    assert (folder / "new" / "saved_model.pb").exists()


THREE_INPUTS = {
    "npz": npz(**ARRAYS),
    "compressed": npz(save=np.savez_compressed, **ARRAYS),
    "float64 and int64": npz(**ARRAYS | {"x": np.float64(X), "ids": np.int64(IDS)}),
    "narrow types": npz(**ARRAYS | {"x": np.float16(X), "ids": np.uint8(IDS)}),
    "bytes": npz(**ARRAYS | {"text": np.char.encode(TEXT, "utf-8")}),
    "column-major and big-endian": npz(**ARRAYS | {"x": np.asfortranarray(X, ">f4")}),
    "rows": body(instances=rows()),
    "columns": body(inputs=COLUMNS),
    "whole numbers as floats": body(inputs=COLUMNS | {"ids": [4.0, 0.0, 2.0]}),
    "escaped": ("examples.json", json.dumps({"inputs": COLUMNS}).encode("ascii")),
    "byte order mark": body("utf-8-sig", instances=rows()),
    "UTF-16": body("utf-16", instances=rows()),
    "CRLF": body(newline="\r\n", instances=rows()),
    "no extension": ("request", body(instances=rows())[1]),
}


@pytest.mark.parametrize("form", THREE_INPUTS)
def test_inputs_by_name(form, three_inputs, tmp_path):
    assert_read_as(Request(DEFAULT, COLUMNS), three_inputs, THREE_INPUTS[form], tmp_path)


@pytest.mark.parametrize("form", ["rows", "columns"])
def test_binary_strings(form, three_inputs, tmp_path):
    text = [{"b64": base64.b64encode(each).decode()} for each in BINARY]
    files = {
        "rows": body(instances=rows(text=text)),
        "columns": body(inputs=COLUMNS | {"text": text}),
    }
    request = Request(DEFAULT, COLUMNS | {"text": np.array(BINARY, object)})
    assert_read_as(request, three_inputs, files[form], tmp_path)


ONE_INPUT = {
    "positional": npz(X),
    "bare rows": body(instances=X.tolist()),
    "named rows": body(instances=[{"x": row} for row in X.tolist()]),
    "a bare column": body(inputs=X.tolist()),
    "an empty signature name": body(signature_name="", instances=X.tolist()),
}


@pytest.mark.parametrize("form", ONE_INPUT)
def test_a_single_input_needs_no_name(form, one_input, tmp_path):
    assert_read_as(Request(DEFAULT, {"x": X}), one_input, ONE_INPUT[form], tmp_path)


def test_a_request_names_its_signature(one_input, tmp_path):
    file = body(signature_name="other", instances=X.tolist())
    assert_read_as(Request("other", {"x": X}), one_input, file, tmp_path)


def test_the_report_gives_the_error_and_the_speed_up(one_input, tmp_path, capsys):
    optimize(one_input, npz(x=X), tmp_path)
    report = capsys.readouterr().out.lower()
    assert "error" in report and any(word in report for word in ("speed", "fast"))


DAMAGED = "damaged|not an? |not valid|invalid|neither|cannot read"
NO_EXAMPLES = "no examples|empty"
RAGGED = [*X[:2].tolist(), [1.0]]
# The file, and patterns that the line must match.
BAD = {
    "missing": (("absent.npz", None), "absent.npz", "no such|not exist|not found"),
    "empty npz": (("examples.npz", b""), "examples.npz", "empty"),
    "empty JSON": (("examples.json", b""), "examples.json", "empty"),
    "npz cut short": (("examples.npz", npz(**ARRAYS)[1][:500]), "examples.npz", DAMAGED),
    "JSON cut short": (("examples.json", body(inputs=COLUMNS)[1][:500]), "examples.json", DAMAGED),
    "another format": (("examples.png", b"\x89PNG\r\n\x1a\n\xff\x00"), "examples.png", DAMAGED),
    "pickled arrays": (npz(**ARRAYS | {"text": np.array(TEXT, object)}), "text", "object|pickle"),
    "not a request": (body(data=rows()), "instances", "inputs"),
    "both forms": (body(instances=rows(), inputs=COLUMNS), "instances", "inputs"),
    "wrong signature": (body(signature_name="absent", inputs=COLUMNS), "absent", DEFAULT),
    "wrong name": (npz(x=X, labels=IDS, text=TEXT), "labels", r"\bids\b"),
    "missing name": (npz(x=X, text=TEXT), r"\bids\b"),
    "a row without a name": (
        body(instances=[*rows(), {"x": X[0].tolist(), "text": ""}]),
        r"\bids\b",
    ),
    "no names": (npz(X, IDS, TEXT), r"\bids\b"),
    "wrong size": (npz(**ARRAYS | {"x": X[:, :100]}), r"\bx\b", "100", str(WIDTH)),
    "wrong rank": (npz(**ARRAYS | {"x": X[..., None]}), r"\bx\b", "shape"),
    "ragged rows": (body(instances=rows(x=RAGGED)), r"\bx\b", "ragged|length|shape"),
    "a ragged column": (body(inputs=COLUMNS | {"x": RAGGED}), r"\bx\b", "ragged|length|shape"),
    "fractions in npz": (npz(**ARRAYS | {"ids": IDS + 0.5}), r"\bids\b", "int|whole"),
    "fractions in JSON": (body(instances=rows(ids=[1, 2.5, 3])), r"\bids\b", "int|whole"),
    "too large an integer": (npz(**ARRAYS | {"ids": [1, 2, 1 << 40]}), r"\bids\b", "int32"),
    "words for numbers": (body(instances=rows(ids=["a", "b", "c"])), r"\bids\b", "int|number"),
    "null for a number": (body(instances=rows(ids=[1, None, 3])), r"\bids\b"),
    "bad base64": (body(instances=rows(text=[{"b64": "a"}] * 3)), r"\btext\b", "b64|base64"),
    "no instances": (body(instances=[]), NO_EXAMPLES),
    "no arrays": (npz(), NO_EXAMPLES),
    "no rows": (npz(**{name: array[:0] for name, array in ARRAYS.items()}), NO_EXAMPLES),
}


@pytest.mark.parametrize("fault", BAD)
def test_a_bad_file_gets_one_line_and_leaves_nothing(fault, three_inputs, tmp_path_factory):
    file, *patterns = BAD[fault]
    folder = tmp_path_factory.mktemp("case")  # a path that cannot match a pattern by its name
    with pytest.raises(SystemExit) as caught:
        optimize(three_inputs, file, folder)
    assert isinstance(caught.value.code, str) and "\n" not in caught.value.code
    for pattern in patterns:
        caught.match(f"(?i){pattern}")
    assert {each.name for each in folder.iterdir()} <= {file[0]}
