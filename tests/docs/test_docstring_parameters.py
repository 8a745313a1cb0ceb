"""Every public function, class and method documents its parameters and its return value, in numpydoc style."""

import inspect
import re

import pytest

import fastcxr
from fastcxr import kernels

# scikit-learn's protocol, and the methods that the manual shows. Other methods are public if they have a section.
PUBLIC_METHOD_NAMES = {
    *("fit", "fit_transform", "partial_fit", "forget", "transform", "inverse_transform", "reconstruction_error"),
    *("predict", "predict_proba", "decision_function", "score", "execute", "describe", "feature_names", "learn"),
    *("get_feature_names_out", "get_params", "set_params", "set_output"),
}


def parse_sections(public_object):
    """Return the text of each numpydoc section by title."""
    parts = re.split(r"\n(\w+)\n-{3,}\n", inspect.getdoc(public_object) or "")
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def list_public_callables():
    """Return the public functions and classes, and the public methods that fastcxr defines, by qualified name."""
    public_objects = {name: getattr(module, name) for module in (fastcxr, kernels) for name in module.__all__}
    callables = {
        name: value
        for name, value in public_objects.items()
        if callable(value) and value.__module__ != "fastcxr.exceptions"
    }
    for public_class in list(filter(inspect.isclass, callables.values())):
        for name, method in inspect.getmembers(public_class, inspect.isfunction):
            is_public = name in PUBLIC_METHOD_NAMES or (not name.startswith("_") and parse_sections(method))
            if is_public and method.__module__.startswith("fastcxr."):
                callables[method.__qualname__] = method
    return callables


def find_docstring_faults(public_object):
    """Yield a message for each parameter that is missing, unknown or without a description, and a missing return."""
    sections, signature = parse_sections(public_object), inspect.signature(public_object)
    documented_names = set()
    for names, type_text, description in re.findall(
        r"^([*\w, ]*\w)(?: : (.*))?$(\n +\S)?", sections.get("Parameters", ""), re.M
    ):
        documented_names |= {name.strip(" *") for name in names.split(",")}
        if not description and "shape" not in type_text:  # the axis names of an array describe it
            yield f"{names} has no description"
    expected_names = set(signature.parameters) - {"self"}
    yield from (f"{name} is not documented" for name in sorted(expected_names - documented_names))
    yield from (f"{name} is not a parameter" for name in sorted(documented_names - expected_names))
    returns_value = inspect.isfunction(public_object) and signature.return_annotation not in (None, "None")
    if returns_value and "Returns" not in sections:
        yield "the return value is not documented"


def test_public_names_document_their_parameters():
    faults = [
        f"{name}: {fault}" for name, value in list_public_callables().items() for fault in find_docstring_faults(value)
    ]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("parameters", "fault_count"),
    [
        ("a, b : int\n    Text.", 0),
        ("a : int\n    Text.", 1),
        ("a : int\nb : int\n    Text.", 1),
        ("a, b, c\n    Text.", 1),
    ],
)
def test_find_docstring_faults_counts_faults(parameters, fault_count):
    def add_numbers(a, b) -> None: ...

    add_numbers.__doc__ = f"Summary.\n\nParameters\n----------\n{parameters}"
    assert len(list(find_docstring_faults(add_numbers))) == fault_count
