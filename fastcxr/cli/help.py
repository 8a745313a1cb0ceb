"""The layout of --help: options in titled groups, and command summaries that are never truncated."""

import sys

import click

_MAX_UNGROUPED_OPTIONS = 12
_GENERAL_TITLE = "Options"
_TEST_TABLE_TITLE = "Test set table"

# An option that is in no group is specific to its command, and is listed first.
_OPTION_GROUPS = {
    "Labels": "--positive --normal --findings --score-column --map-label",
    "Recipe": "--recipe --features --model --reducer --classifier --clinical --harmonise --align --set --tune --vary",
    "Validation": "--folds --seed --test --test-where --leave-source-out --distinct-patients --no-baselines --by",
    "Decisions": "--target-sensitivity --target-specificity --threshold --answer-unsure",
    "Output": (
        "--details --predictions --json --report --plot --title --training-site --test-site --no-images --explain "
        "--explain-labels --show-identifiers --overwrite"
    ),
    "Input table": (
        "--where --root --join --on --path-column --label-column --patient-column --source-column --patient-pattern "
        "--columns --label-separator --encoding --no-tags --keep-ids --skip-missing"
    ),
    _TEST_TABLE_TITLE: "",
    "Image files": "--bits --no-exif --voi --window --skip-unreadable --strict --image-timeout",
    "Computation": "--device --threads --workers --shard --scheduler",
    "Help": "--help",
}
_TITLE_BY_FLAG = {flag: title for title, flags in _OPTION_GROUPS.items() for flag in flags.split()}


class GroupedHelpCommand(click.Command):
    """A command whose help groups its options by purpose."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """Return the complete first sentence of the help, which the list of commands wraps."""
        return super().get_short_help_str(sys.maxsize)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [option for option in self.get_params(ctx) if isinstance(option, click.Option)]
        if len(options) <= _MAX_UNGROUPED_OPTIONS:
            super().format_options(ctx, formatter)
            return
        records_by_title: dict[str, list[tuple[str, str]]] = {title: [] for title in (_GENERAL_TITLE, *_OPTION_GROUPS)}
        for option in options:
            if record := option.get_help_record(ctx):
                records_by_title[_get_group_title(option)].append(record)
        for title, records in records_by_title.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def _get_group_title(option: click.Option) -> str:
    flag = max(option.opts, key=len)
    if option.required:
        return _GENERAL_TITLE
    return _TITLE_BY_FLAG.get(flag, _TEST_TABLE_TITLE if flag.startswith("--test-") else _GENERAL_TITLE)
