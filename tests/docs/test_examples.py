"""Runs what the manual tells users to run."""

import importlib.util
import itertools
import json
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks.__main__ import main as benchmark
from package.processes import output_of_script, run

from .blocks import python_of

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples"
PAGES = [
    page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]) if python_of(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    # A real file, because tf.function reads the source of what it traces.
    script = tmp_path / f"{page.stem}.py"
    script.write_text(python_of(page))
    spec = importlib.util.spec_from_file_location(f"manual_{page.stem}", script)
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_the_convolution_example_learns_with_each_layout(capsys):
    runpy.run_path(EXAMPLES / "conv_blocks.py", run_name="__main__")
    accuracies = re.findall(r"accuracy: (.*)", capsys.readouterr().out)
    assert len(accuracies) == 3 and min(map(float, accuracies)) > 0.9


def test_the_demo_compares_models_of_one_size_on_a_text_in_any_encoding(tmp_path):
    (tmp_path / "text").write_bytes(("déjà\r\n".encode("utf-16") * 200)[:1300])
    options = ["--text", tmp_path / "text", "--seconds", 1, "--plot", tmp_path / "plot.png"]
    result = run(EXAMPLES / "char_lm.py", *options)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.replace(",", "").splitlines()
    sparse, dense = (int(line.split()[-5]) for line in lines[-5:-3])
    assert sparse == pytest.approx(dense, rel=0.05)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["sparse, regrown at random", "sparse, pruned from dense"])
def test_the_demo_learns_while_its_layouts_change(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    models = importlib.import_module("byte_models")
    ticks = itertools.count()  # a step takes one, whatever the machine
    monkeypatch.setattr(models, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 30))
    monkeypatch.setattr(models, "DEPTH", 1)
    text = np.resize(np.frombuffer(b"sparse ", np.uint8), (2, 700))
    run = models.train(name, (text, text), 1, 0, 12)
    assert run.weights < 120_000 and run.losses[-1] < 0.1


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "No such file"), ("short", "too short"), ("", "directory")]
)
def test_the_demo_refuses_a_bad_text_in_one_line(tmp_path, name, message):
    (tmp_path / "short").write_bytes(b"x" * 1299)
    result = run(EXAMPLES / "char_lm.py", "--text", tmp_path / name)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def test_the_example_with_experts_learns(tmp_path):
    (tmp_path / "text").write_bytes(b"sparse " * 4000)
    options = ["--text", tmp_path / "text", "--steps", "30"]
    assert float(output_of_script(EXAMPLES / "experts_lm.py", *options).split()[-1]) < 1


def test_the_benchmark_prints_the_rows_asked_for(monkeypatch, capsys, tmp_path):
    name = "norm rms 1024x4096 float32 forward"
    monkeypatch.setattr(sys, "argv", ["benchmarks", name, "--rounds=1", f"--output={tmp_path}"])
    benchmark()
    header, rule, row, *_ = (line for line in capsys.readouterr().out.splitlines() if "|" in line)
    assert row.startswith(f"| {name} |")
    assert header.count("|") == rule.count("|") == row.count("|")
    assert list(json.loads((tmp_path / "results.json").read_text())["Norms"]) == [name]


def test_the_benchmark_plots_its_curves(monkeypatch, tmp_path):
    words = ["curve norm rms", "--rounds=1", f"--output={tmp_path}"]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *words])
    benchmark()
    assert (tmp_path / "width.png").read_bytes().startswith(b"\x89PNG")
