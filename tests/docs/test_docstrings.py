"""Every public name documents its return value, and has an example that runs."""

import doctest
import inspect

import pytest

import fastcxr
from fastcxr import kernels

PUBLIC_OBJECTS = [getattr(module, name) for module in (fastcxr, kernels) for name in module.__all__]
CASES = [
    pytest.param(
        public_object,
        id=public_object.__name__,
        marks=[pytest.mark.deep, pytest.mark.release] if public_object is fastcxr.CNNFeatures else [],
    )
    for public_object in filter(callable, PUBLIC_OBJECTS)
    if public_object.__module__ != "fastcxr.exceptions"
]


@pytest.mark.slow
@pytest.mark.parametrize("public_object", CASES)
def test_docstring_example_runs(public_object, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    returns_none = public_object is fastcxr.ImageError or (
        inspect.isfunction(public_object) and public_object.__annotations__["return"] in (None, "None")
    )
    assert returns_none or "Returns\n" in public_object.__doc__
    example = doctest.DocTestParser().get_doctest(
        public_object.__doc__, {"__name__": "example"}, public_object.__name__, None, 0
    )
    result = doctest.DocTestRunner().run(example)
    assert (result.failed, result.attempted > 1) == (0, True)
