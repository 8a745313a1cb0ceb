"""Translates the library's parameter names and values into command-line options, for messages."""

import shlex
from collections.abc import Mapping

# Any other parameter has the option of the same name, with hyphens.
_OPTION_NAMES = {
    "exif": "--no-exif",
    "baselines": "--no-baselines",
    "labels": "--no-labels",
    "tags": "--no-tags",
    "feature_params": "--set",
    "map_labels": "--map-label",
    "n_jobs": "-j",  # --threads or --workers, depending on the command
    "random_state": "--seed",
    "recipes": "--recipe",
}


def get_option_name(parameter_name: str) -> str:
    """Return the option that sets the library parameter `parameter_name`."""
    return _OPTION_NAMES.get(parameter_name, "--" + parameter_name.replace("_", "-"))


def format_option(parameter_name: str, value: object) -> str:
    """Return the arguments that set `parameter_name` to `value`; only the option if `value` is `...` or a bool."""
    if parameter_name == "read_options" and isinstance(value, Mapping):
        return " ".join(format_option(str(name), item) for name, item in value.items())
    option_name = get_option_name(parameter_name)
    if value is ... or isinstance(value, bool):
        return option_name
    if isinstance(value, Mapping):
        arguments = [f"{key}={_format_value(item)}" for key, item in value.items()]
    else:
        arguments = [_format_value(value)]
    return " ".join(_join_argument(option_name, argument) for argument in arguments)


def _format_value(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _join_argument(option_name: str, argument: str) -> str:
    quoted_argument = shlex.quote(argument)
    # Quotes delimit labels and separators from the punctuation of the sentence, even if the shell needs none.
    # zsh also expands an unquoted argument that starts with "=".
    is_free_text = option_name in ("--map-label", "--label-separator")
    if is_free_text and quoted_argument == argument:
        quoted_argument = f"'{argument}'"
    separator = "=" if argument.startswith("-") else " "
    return f"{option_name}{separator}{quoted_argument}"
