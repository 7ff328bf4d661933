"""The docstrings of the public API: their examples run, and they describe every parameter."""

import doctest
import inspect
import re
from annotationlib import Format
from pathlib import Path

import pytest

import steelyard as sy

PUBLIC_NAMES = [name for name in sy.__all__ if callable(getattr(sy, name))]
MANUAL = "".join(page.read_text(encoding="utf-8") for page in (Path(__file__).parents[1] / "docs").glob("*.md"))


def list_public_callables(name):
    """Return a public function or class, and those of steelyard's methods of that class that the manual shows."""
    value = getattr(sy, name)
    methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
    documented = [method for key, method in methods if re.search(rf"[`.]{key}[`(]", MANUAL)]
    return [value, *(method for method in documented if method.__module__.startswith("steelyard"))]


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_examples_print_their_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(getattr(sy, name), name, globs={}):
        assert runner.run(test).failed == 0


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_docstrings_name_every_parameter(name):
    undocumented = []
    for function in list_public_callables(name):
        if inspect.isclass(function) and issubclass(function, Warning | sy.ClosureReport):  # never built by users
            continue
        words = set(re.findall(r"\w+", inspect.getdoc(function) or ""))
        for other_name in words.intersection(PUBLIC_NAMES):  # "as in `Reweighter`" includes that docstring
            words |= set(re.findall(r"\w+", inspect.getdoc(getattr(sy, other_name))))
        signature = inspect.signature(function, annotation_format=Format.STRING)
        parameters = [key for key in signature.parameters if key != "self" and key[0] != "_"]
        if not words or set(parameters) - words:
            undocumented.append((function.__qualname__, set(parameters) - words))
    assert not undocumented
