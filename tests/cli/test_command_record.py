import click
import pytest

from fastcxr.cli import options
from fastcxr.cli.command_record import format_command


@pytest.mark.parametrize(
    "arguments",
    [
        "--threshold 0.3",
        "--threshold Effusion=0.3 --threshold Mass=0.2",
        "--target-specificity 0.9",
        "--answer-unsure",
    ],
)
def test_format_command_records_decision_options(arguments):
    command = click.Command("evaluate")
    for add_option in (options.threshold, options.target_specificity, options.answer_unsure):
        add_option(command)
    context = command.make_context("evaluate", arguments.split())
    context.meta["arguments"] = ["evaluate", *arguments.split()]
    assert format_command(context, []).public == f"fastcxr evaluate {arguments}"
