"""Generates the API reference from the public names of `fastcxr` and `fastcxr.kernels`."""

import inspect
import re
import sys
from collections import defaultdict
from functools import cached_property
from types import FunctionType, ModuleType

import fastcxr

# The page of each subpackage, in the order of the reference. Any other subpackage gets a page under its own name.
PAGE_TITLES = {
    "kernels": "Kernels",
    "features": "Feature extractors",
    "anatomy": "Anatomy",
    "io": "Images and datasets",
    "datasets": "Images and datasets",
    "phantoms": "Images and datasets",
    "extraction": "Feature stores",
    "store": "Feature stores",
    "workflows": "Workflows",
    "recipes": "Workflows",
    "persistence": "Workflows",
    "report": "Workflows",
    "reduction": "Reduction and preprocessing",
    "preprocessing": "Reduction and preprocessing",
    "models": "Classifiers and regressors",
    "exceptions": "Exceptions",
}
RESULT_TYPES_TITLE = "Result types"
FEATURE_HOOKS = ("feature_names", "describe", "learn", "check")  # which only a subclass's author needs


def find_returned_classes(function: FunctionType) -> list[type]:
    """Return the classes of fastcxr that the return annotation of `function` names."""
    function = inspect.unwrap(function)
    namespace = vars(sys.modules[function.__module__])
    candidates = [namespace.get(word) for word in re.findall(r"\w+", str(function.__annotations__.get("return")))]
    return [value for value in candidates if inspect.isclass(value) and value.__module__.startswith("fastcxr.")]


def group_public_objects() -> dict[str, dict[str, object]]:
    """Return the objects of each page by qualified name. The classes that public functions return are included."""
    pages: dict[str, dict[str, object]] = defaultdict(dict, {title: {} for title in PAGE_TITLES.values()})
    returned_classes = []
    for module in (fastcxr, fastcxr.kernels):
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if isinstance(value, ModuleType):
                continue
            package = "kernels" if module is fastcxr.kernels else value.__module__.split(".")[1]
            pages[PAGE_TITLES.get(package, package.capitalize())][f"{module.__name__}.{name}"] = value
            if inspect.isfunction(value):
                returned_classes += find_returned_classes(value)
    for result_type in sorted(returned_classes, key=lambda value: value.__name__):
        if result_type.__name__ not in fastcxr.__all__:
            pages[RESULT_TYPES_TITLE][f"{result_type.__module__}.{result_type.__name__}"] = result_type
    return pages


def list_public_members(public_class: type) -> list[str]:
    """Return the documented properties of `public_class`, and its own or inherited methods with numpydoc sections."""
    names = [
        name
        for name, member in vars(public_class).items()
        if isinstance(member, property | cached_property) and member.__doc__
    ]
    for name, method in inspect.getmembers(public_class, inspect.isfunction):
        is_unused_hook = name in FEATURE_HOOKS and public_class is not fastcxr.Feature
        if (
            method.__module__.startswith("fastcxr.")
            and "\n---" in (inspect.getdoc(method) or "")
            and not is_unused_hook
        ):
            names.append(name)
    return [name for name in names if not name.startswith("_")]


def format_directive(qualified_name: str, value: object) -> str:
    """Return the directive that documents `value`."""
    if not callable(value):
        return f".. py:data:: {qualified_name}\n\n   A constant of type {type(value).__name__}.\n"
    if not inspect.isclass(value):
        return f".. autofunction:: {qualified_name}\n"
    if issubclass(value, Exception):
        return f".. autoexception:: {qualified_name}\n   :show-inheritance:\n"
    members = ", ".join(list_public_members(value))
    return f".. autoclass:: {qualified_name}\n" + (f"   :members: {members}\n" if members else "")


def generate_api_pages() -> dict[str, str]:
    """Return the text of each page by file name. docs/api.md includes api.inc, which lists every name."""
    pages, overview, toctree = {}, "", ":::{toctree}\n:hidden:\n\n"
    for title, objects in group_public_objects().items():
        page_name = "api-" + title.lower().replace(" ", "-")
        directives = [format_directive(name, value) for name, value in objects.items()]
        pages[f"{page_name}.rst"] = "\n".join([title, "=" * len(title), "", *directives])
        names = "".join(f"   ~{name}\n" for name, value in objects.items() if callable(value))
        overview += f"## {title}\n\n```{{eval-rst}}\n.. autosummary::\n   :nosignatures:\n\n{names}```\n\n"
        toctree += f"generated/{page_name}\n"
    return pages | {"api.inc": f"{toctree}:::\n\n{overview}"}
