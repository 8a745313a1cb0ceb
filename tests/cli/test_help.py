"""The help lists complete summaries, and groups long lists of options."""

import re

import click
import pytest

from fastcxr.cli import main


@pytest.mark.parametrize("width", [60, 110])
def test_main_help_lists_complete_summaries(width):
    listing = " ".join(main.get_help(click.Context(main, terminal_width=width)).split("Commands:")[1].split())
    for name, command in main.commands.items():
        first_sentence = re.match(r".*?\.(?= |$)", " ".join(command.help.split()))[0]
        assert f"{name} {first_sentence}".replace("- ", "-") in listing.replace("- ", "-")


@pytest.mark.parametrize("name", main.commands)
def test_command_help_lists_each_option_once_in_short_groups(name):
    command = main.commands[name]
    groups = re.split(r"\n\n[A-Z][\w ]+:\n", command.get_help(click.Context(command)))[1:]
    flags_by_group = [re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", group) for group in groups]

    options = [option for option in command.params if isinstance(option, click.Option)]
    expected_flags = ["--help", *(max(option.opts, key=len) for option in options)]
    assert sorted(flag for flags in flags_by_group for flag in flags) == sorted(expected_flags)
    assert max(map(len, flags_by_group)) <= 16
    assert all(option.help for option in options)
