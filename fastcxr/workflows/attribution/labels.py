"""Matches the names that a user gives to the classes or findings of a model."""

from collections.abc import Sequence

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.validation import validate_names
from fastcxr.exceptions import ParameterError
from fastcxr.tables.values import normalize_category, normalize_name

_ALL_LABELS = "all"


def _find_label_index(label: object, names: Sequence[str]) -> int | None:
    """Return the index of the only one of `names` that matches `label`, ignoring case, spaces and punctuation."""
    # The strictest comparison comes first, since "+" and "-" are different classes.
    for normalize in (str, normalize_category, normalize_name):
        key = normalize(str(label))
        indices = [index for index, name in enumerate(names) if normalize(name) == key]
        if key and len(indices) == 1:
            return indices[0]
    return None


def resolve_label_index(label: object, names: Sequence[str], parameter_text: str) -> int:
    """Return the index of `label` in `names`, or raise a ParameterError that cites `parameter_text`."""
    index = _find_label_index(label, names)
    if index is None:
        raise ParameterError(
            f"The parameter {parameter_text} has the unknown name {label!r}. "
            f"The valid names are: {format_truncated_list(map(repr, names), 30)}."
        )
    return index


def resolve_labels(explain_labels: str | Sequence[str], names: Sequence[str]) -> list[str]:
    """Return the distinct `names` that `explain_labels` selects. An item is a comma-separated list, or "all"."""
    selected: list[str] = []
    for item in validate_names(explain_labels, "explain_labels"):
        key = normalize_category(item)
        if key in map(normalize_category, names):  # a name may contain a comma, or be "all"
            labels: Sequence[str] = [item]
        else:
            labels = names if key == _ALL_LABELS else validate_names(item, "explain_labels", separator=",") or [item]
        selected += [names[resolve_label_index(label, names, format_parameter("explain_labels"))] for label in labels]
    return list(dict.fromkeys(selected))
