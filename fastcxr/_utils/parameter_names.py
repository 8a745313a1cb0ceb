"""Formatting of parameter names in messages, in Python or command-line syntax, depending on the caller.

A name is formatted when its message is built, so the result is ordinary text that nothing parses or substitutes later.
Do not call `format_parameter` at import time: a constant would keep the Python syntax on the command line.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import LiteralString

from fastcxr._utils.messages import Message

ParameterFormatter = Callable[[str, object], str]


def format_python_parameter(name: str, value: object) -> str:
    """Return `name`, or `name=value` unless `value` is `...`, in backticks."""
    return f"`{name}`" if value is ... else f"`{name}={value!r}`"


# A global and not a ContextVar, because the threads of a pool build messages too.
_formatter: ParameterFormatter = format_python_parameter


def format_parameter(name: LiteralString, value: object = ...) -> Message:
    """Return the Python parameter `name`, optionally with a `value`, as the caller would write it.

    The public version, for reports, omits any value other than a number or a bool.
    """
    public_value = value if isinstance(value, int | float) else ...
    return Message(_formatter(name, value), _formatter(name, public_value))


def get_parameter_formatter() -> ParameterFormatter:
    """Return the active formatter, to pass it to a worker process."""
    return _formatter


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Make `format_parameter` call `formatter`, in every thread of this process."""
    global _formatter
    previous_formatter, _formatter = _formatter, formatter
    try:
        yield
    finally:
        _formatter = previous_formatter
