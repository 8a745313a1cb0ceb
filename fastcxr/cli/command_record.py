"""The command line as a report records it, rebuilt from the parsed parameters."""

import shlex
from collections.abc import Sequence

import click

from fastcxr._utils.messages import OMITTED, Message
from fastcxr.cli.value_parsing import parse_grid, parse_value
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.filters import redact_filter
from fastcxr.datasets.public_values import format_parameter_value

# Text options whose values are labels, column names or keywords. The value of any other is replaced by its metavar.
_PUBLIC_OPTIONS = {
    *("--recipe", "--features", "--reducer", "--classifier", "--align", "--metric", "--threshold"),
    *("--positive", "--normal", "--findings", "--map-label", "--label-separator", "--encoding", "--date-format"),
    *("--by", "--clinical", "--harmonise", "--outcome", "--time", "--outcome-time", "--on", "--explain-labels"),
    *("--title", "--training-site", "--test-site"),
}
_PARAMETER_OPTIONS = {"--set", "--tune", "--vary"}


def format_command(context: click.Context, datasets: Sequence[Dataset]) -> Message:
    """Return the running command. `datasets` are its input and any test input, for the filters."""
    arguments: list[str] = []
    options: list[str] = []
    for parameter in context.command.params:
        name = parameter.name or ""
        if context.get_parameter_source(name) is not click.core.ParameterSource.COMMANDLINE:
            continue
        values = context.params[name] if parameter.multiple else [context.params[name]]
        if isinstance(values, dict):
            values = [f"{key}={value}" for key, value in values.items()]
        elif isinstance(values, float):  # the callback of --threshold returns a single probability as a scalar
            values = [values]
        for value in values:
            if not isinstance(parameter, click.Option):
                arguments.append(_format_value(parameter, value, datasets))
            elif parameter.is_flag:
                options.append(parameter.opts[0])
            else:
                options += [parameter.opts[0], _format_value(parameter, value, datasets)]
    public_command = shlex.join(["fastcxr", context.info_name or "", *arguments, *options])
    return Message(shlex.join(["fastcxr", *context.meta["arguments"]]), public_command)


def _format_value(parameter: click.Parameter, value: object, datasets: Sequence[Dataset]) -> str:
    """Return `value` if it cannot identify a patient, and otherwise a redacted version or the metavar."""
    flag = parameter.opts[0].replace("--test-", "--")
    text = str(value)
    if isinstance(value, int | float) or isinstance(parameter.type, click.Choice):
        return text
    if {flag, parameter.opts[0]} & _PUBLIC_OPTIONS or flag.endswith("-column"):
        return text
    if flag == "--where" and text:
        dataset = datasets[-1 if parameter.name == "test_where" else 0]
        return redact_filter(text, (dataset.unfiltered or dataset).table, dataset.roles).public
    if flag in _PARAMETER_OPTIONS:
        name, _, value_text = text.partition("=")
        parsed_value = parse_value(value_text.strip()) if flag == "--set" else parse_grid((text,))
        return f"{name}={OMITTED}" if format_parameter_value(parsed_value).public == OMITTED else text
    return parameter.metavar or OMITTED
