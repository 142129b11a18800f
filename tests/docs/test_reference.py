"""Every public name is in the reference, with its arguments and an example that holds."""

import doctest
import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_blocksparse as bs

REFERENCE = Path(__file__).resolve().parents[2] / "docs" / "api"
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (bs, bs.layers, bs.masks, *bs.compat._MODULES)
    for name in module.__all__
    if callable(getattr(module, name))
}
COMPAT_METHODS = {
    f"{owner.__name__}.{name}": method
    for path, owner in PUBLIC.items()
    if path.startswith("tf_blocksparse.compat.") and inspect.isclass(owner)
    for name, method in vars(owner).items()
    if inspect.isfunction(method) and (name == "__call__" or not name.startswith("_"))
}


def described_arguments(text):
    section = text.partition("Args:\n")[2].partition("\n\n")[0]
    return re.findall(r"^    \**(\w+):", section, re.M)


def test_the_reference_has_every_public_name():
    pages = "".join(page.read_text() for page in REFERENCE.glob("*.md"))
    assert set(re.findall(r"^::: (.*)", pages, re.M)) >= PUBLIC.keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_names_each_argument_and_its_examples_hold(name):
    value = PUBLIC[name]
    text = inspect.getdoc(value)
    assert ">>>" in text
    if inspect.isfunction(value) or "Args:" in text:
        assert described_arguments(text) == list(inspect.signature(value).parameters)
    names = {"bs": bs, "keras": keras, "np": np, "tf": tf}
    results = [
        doctest.DocTestRunner().run(test)
        for test in doctest.DocTestFinder().find(value, name, globs=names)
    ]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("name", COMPAT_METHODS)
def test_a_method_in_compat_has_a_docstring_that_fits_its_signature(name):
    method = COMPAT_METHODS[name]
    assert method.__doc__
    text = inspect.getdoc(method)
    if "Args:" in text:
        assert ["self", *described_arguments(text)] == list(inspect.signature(method).parameters)
