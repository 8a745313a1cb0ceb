"""Detects options that have no effect in combination with the other arguments of a command."""

import os
from collections.abc import Collection, Iterator

import click
from click.core import ParameterSource

from fastcxr._utils.messages import format_message, log, mark_public
from fastcxr.exceptions import ParameterError

# By parameter name. A rule applies to each command that has all of the parameters that it names.
_REQUIRES_ANY = {
    "no_images": ("report",),
    "title": ("report",),
    "training_site": ("test", "test_where"),
    "test_site": ("test", "test_where"),
    "sheet": ("report",),
    "distinct_patients": ("test", "test_where"),
}
_OVERRIDDEN_BY = {"workers": "scheduler", "explain_labels": "no_images"}
_UNUSED_FOR_STORE = ("columns", "path_column")
_UNUSED_FOR_DIRECTORY = ("columns", "root")


def get_explicit_options(context: click.Context) -> dict[str, str]:
    """Return the flag of each option that was passed on the command line, by parameter name."""
    return {
        option.name: option.opts[0]
        for option in context.command.params
        if isinstance(option, click.Option)
        and option.name
        and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    }


def reject_options(parameter_names: Collection[str], reason: str) -> None:
    """Raise ParameterError if the running command was passed any of `parameter_names`."""
    explicit_options = get_explicit_options(click.get_current_context())
    if flags := [flag for name, flag in explicit_options.items() if name in parameter_names]:
        raise ParameterError(f"{reason} Remove {', '.join(flags)}.")


def warn_about_unused_options(context: click.Context) -> None:
    """Log a warning for each explicit option that cannot affect the result."""
    explicit_options = get_explicit_options(context)
    for name, condition in _find_unused_parameters(context):
        if name in explicit_options:
            log.warning(
                format_message("{} has no effect {}.", mark_public(explicit_options[name]), mark_public(condition))
            )


def _find_unused_parameters(context: click.Context) -> Iterator[tuple[str, str]]:
    """Yield each parameter that the command will not use, and the condition that causes this."""
    params = context.params
    flags = {option.name: option.opts[0] for option in context.command.params}
    for name, required_names in _REQUIRES_ANY.items():
        if all(other_name in params and not params[other_name] for other_name in required_names):
            yield name, "without " + " or ".join(flags[other_name] for other_name in required_names)
    for name, other_name in _OVERRIDDEN_BY.items():
        if params.get(other_name):
            yield name, f"with {flags[other_name]}"
    if context.command.name == "predict" and not params.get("threshold"):
        yield "positive", "without --threshold"
    map_output = "explain" if "explain" in params else "report"
    if "explain_labels" in params and not params[map_output]:
        yield "explain_labels", f"without {flags[map_output]}"
    if paper := params.get("paper"):
        yield ("normal" if paper == "gayathri2021" else "backbones"), f"for {paper}"
    source = params.get("source")
    if source and os.path.isdir(source) and not params.get("test"):
        if os.path.isfile(os.path.join(source, "zarr.json")):
            yield from ((name, "when INPUT is a feature store") for name in _UNUSED_FOR_STORE)
        else:
            yield from ((name, "when INPUT is a directory") for name in _UNUSED_FOR_DIRECTORY)
