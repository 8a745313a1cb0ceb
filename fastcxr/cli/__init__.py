"""The command line: parsing and printing. Commands import the library lazily, which keeps --help fast."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from functools import wraps
from typing import TextIO

import click

from fastcxr import __version__
from fastcxr._utils.messages import log, show_progress
from fastcxr._utils.parameter_names import use_parameter_formatter
from fastcxr.cli import evaluation, extraction, info, lungs, manifest, modelling, monitoring, neighbors
from fastcxr.cli.console import EXIT_INTERNAL_ERROR, EXIT_INTERRUPTED, EXIT_INVALID_INPUT, LogCollector
from fastcxr.cli.help import GroupedHelpCommand
from fastcxr.cli.option_checks import warn_about_unused_options
from fastcxr.cli.option_names import format_option
from fastcxr.exceptions import InputError, MissingDependencyError, StorageError


class _CommandGroup(click.Group):
    """Converts exceptions into a message and an exit status, which distinguish bad input from a bug."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)  # reports record the command
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        log_collector = ctx.obj = LogCollector()
        previous_level = log.level
        progress_token = show_progress.set(True)
        log.addHandler(log_collector)
        log.setLevel(logging.INFO)
        try:
            with use_parameter_formatter(format_option), warnings.catch_warnings():
                warnings.showwarning = _log_warning
                return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            sys.exit(EXIT_INTERRUPTED)
        except MemoryError as error:
            message = f"not enough memory: {error}"
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
        except (InputError, MissingDependencyError, StorageError) as error:
            message = str(error)
        except Exception as error:
            _report_bug(error, log_collector)
            sys.exit(EXIT_INTERNAL_ERROR)
        finally:
            log.removeHandler(log_collector)
            log.setLevel(previous_level)
            show_progress.reset(progress_token)
        log_collector.echo_stderr(f"Error: {message}")
        sys.exit(EXIT_INVALID_INPUT)


def _log_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """Replace `warnings.showwarning`, so that a warning is printed and recorded like a log message."""
    log.warning(str(message))


def _report_bug(error: Exception, log_collector: LogCollector) -> None:
    if os.environ.get("FASTCXR_TRACEBACK", "0") not in ("", "0"):
        log_collector.echo_stderr("".join(traceback.format_exception(error)).rstrip())
        request = "Please report it, with the traceback above and the output of `fastcxr info`."
    else:
        request = "Please run the command again with FASTCXR_TRACEBACK=1, and report the output."
    log_collector.echo_stderr(f"Internal error: {type(error).__name__}: {error}")
    log_collector.echo_stderr(f"This is a bug in fastcxr {__version__}, or in a package that extends it. {request}")


def _add_option_checks(callback: Callable[..., None]) -> Callable[..., None]:
    @wraps(callback)
    def run_command(*args: object, **kwargs: object) -> None:
        warn_about_unused_options(click.get_current_context())
        callback(*args, **kwargs)

    return run_command


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="fastcxr")
def main() -> None:
    """Features and classifiers for chest X-rays. Research software, not a diagnostic device.

    INPUT is a manifest (CSV), a directory with one subdirectory per label, or a feature store. The exit status is 0
    for success, 1 if some rows failed, 2 for invalid input, and 3 for an internal error.
    """


for module in (evaluation, extraction, info, lungs, manifest, modelling, monitoring, neighbors):
    for command in vars(module).values():
        if isinstance(command, click.Command) and command.callback:
            callback = _add_option_checks(command.callback)
            main.add_command(
                GroupedHelpCommand(command.name, callback=callback, params=command.params, help=command.help)
            )
