"""Logging, message formatting and progress bars.

The terminal prints every log message. Reports copy only those built by `format_message`, without private arguments.
"""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.util import find_spec
from numbers import Number
from typing import Any, LiteralString, TypeAlias

from fastcxr.exceptions import MissingDependencyError

log = logging.getLogger("fastcxr")
show_progress = ContextVar("show_progress", default=False)

OMITTED = "..."

JsonValue: TypeAlias = Any  # nested dicts, lists and scalars


class Message(str):
    """Text for the terminal. Its `public` attribute is the version for reports, without paths or identifiers.

    String operations return a plain `str`, which has no public version.
    """

    public: str

    def __new__(cls, text: str, public: str = OMITTED) -> "Message":
        message = super().__new__(cls, text)
        message.public = public
        return message


def mark_public(value: object) -> Message:
    """Return `value` as a `Message` that reports may show. It must not identify a patient."""
    return Message(str(value), str(value))


def get_public_text(value: object) -> str:
    """Return the text of `value` for a report: `OMITTED`, unless it is a `Message`."""
    return value.public if isinstance(value, Message) else OMITTED


def select_public_text(content: JsonValue) -> JsonValue:
    """Return nested lists and dicts with the public version of each `Message`. Other values are unchanged."""
    if isinstance(content, Message):
        return content.public
    if isinstance(content, dict):
        return {select_public_text(key): select_public_text(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return list(map(select_public_text, content))
    return content


def format_message(template: LiteralString, *values: object) -> Message:
    """Return `template.format(*values)` as a `Message`, whose public version shows only numbers and public text.

    `template` must be a string literal. Pass identifiers as `str`, never as numbers.
    """
    public_values = (value if isinstance(value, Number) else get_public_text(value) for value in values)
    return Message(template.format(*values), template.format(*public_values))


def join_messages(separator: LiteralString, messages: Iterable[str]) -> Message:
    """Join `messages`, and their public versions, with `separator`."""
    messages = list(messages)
    return Message(separator.join(messages), separator.join(map(get_public_text, messages)))


def format_count(count: int, noun: str, plural: str = "") -> Message:
    """Format `count` with the singular or plural of `noun`, such as "1 row" or "1,200 rows"."""
    inflected_noun = noun if count == 1 else plural or f"{noun}s"
    return mark_public(f"{count:,} {inflected_noun}")


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> Message:
    """Format the first `max_count` of `items` as a comma-separated list, followed by the count of the remainder."""
    items = list(items)
    shown_items, omitted_count = items[:max_count], len(items) - max_count
    text = join_messages(", ", (item if isinstance(item, str) else str(item) for item in shown_items))
    if not any(isinstance(item, Message) for item in shown_items):
        text = Message(text, OMITTED if items else "")
    return format_message("{} and {:,} more", text, omitted_count) if omitted_count > 0 else text


def format_list(items: Iterable[object]) -> str:
    """Format `items` as an English enumeration, such as "a, b and c"."""
    *leading_items, last_item = list(map(str, items)) or [""]
    return f"{', '.join(leading_items)} and {last_item}" if leading_items else last_item


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` with two significant digits and a decimal unit, such as "9.3 GB"."""
    units = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6))
    rounded_count = float(f"{byte_count:.2g}")
    unit, unit_size = next(((name, size) for name, size in units if rounded_count >= size), ("kB", 1e3))
    return f"{rounded_count / unit_size:g} {unit}"


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise MissingDependencyError, naming `purpose` and `extra`, unless `module` is installed."""
    if find_spec(module) is None:
        raise MissingDependencyError(
            f"{purpose} requires the extra '{extra}'. In fastcxr's source directory, run: pip install \".[{extra}]\""
        )


@contextmanager
def suppress_repeated_messages() -> Iterator[None]:
    """Drop log messages that differ from an earlier one only in their numbers, as those of successive batches do."""
    seen_keys: set[str] = set()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        key = re.sub(r"\d+", "", record.getMessage())
        is_repeat = key in seen_keys
        seen_keys.add(key)
        return not is_repeat

    log.addFilter(is_first_occurrence)
    try:
        yield
    finally:
        log.removeFilter(is_first_occurrence)


@contextmanager
def track_progress(label: str, total: int, unit: str, initial: int = 0) -> Iterator[Callable[[int], object]]:
    """Yield a thread-safe function that advances a progress bar of `total` steps. The bar appears after a delay."""
    if not show_progress.get():
        yield lambda step_count: None
        return
    import sys

    from tqdm import tqdm

    # If stderr is a log file, write at most one line every 30 seconds.
    timing_options = {"delay": 0.5, "leave": False} if sys.stderr.isatty() else {"delay": 30, "mininterval": 30}
    token = show_progress.set(False)  # disable nested progress bars
    try:
        with tqdm(total=total, initial=initial, desc=label, unit=f" {unit}", smoothing=0.05, **timing_options) as bar:

            def advance_progress(step_count: int) -> None:
                with bar.get_lock():
                    bar.update(step_count)

            yield advance_progress
    finally:
        show_progress.reset(token)
