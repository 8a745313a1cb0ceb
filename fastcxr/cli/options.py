"""Options that several commands share. A command receives each bundle of options as one factory function."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import click

from fastcxr.cli.outputs import ResultWriter
from fastcxr.cli.value_parsing import add_parameter, parse_assignments
from fastcxr.exceptions import ParameterError
from fastcxr.features.recipe_specs import DEFAULT_RECIPE, GENERIC_RECIPE, RECIPES

if TYPE_CHECKING:
    from fastcxr.recipes.recipe import Recipe

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]
ReadOptionValues = dict[str, Any]  # keyword arguments of ReadOptions
ReadOptionsFactory = partial[ReadOptionValues | None]
RecipeFactory = partial["Recipe"]
ResultWriterFactory = partial[ResultWriter]


overwrite = click.option("--overwrite", is_flag=True, help="Overwrite existing outputs.")
show_identifiers = click.option(
    "--show-identifiers", is_flag=True, help="Include file names, paths and IDs in the report."
)
threads = click.option(
    "--threads", "-j", type=click.IntRange(min=1), help="Number of threads.  [default: all available CPUs]"
)
assignments = click.option(
    "--set", "assignments", metavar="NAME=VALUE", multiple=True, help="Set a parameter, as in penalty=10; repeatable."
)
folds = click.option(
    "--folds",
    type=click.IntRange(min=2),
    default=10,
    show_default=True,
    help="Number of cross-validation folds, grouped by patient.",
)
tune = click.option(
    "--tune", metavar="NAME=A,B", multiple=True, help="Select among these parameter values by nested cross-validation."
)
no_baselines = click.option(
    "--no-baselines", is_flag=True, help="Skip the baselines that detect shortcuts, such as the image border."
)
harmonise = click.option(
    "--harmonise", metavar="COLUMN", help="Harmonise features with ComBat across the sites in this column."
)
align = click.option("--align", metavar="lungs", help="Align each image to its lungs, for all features.")
device = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", show_default=True, help="Compute device."
)
positive = click.option(
    "--positive", metavar="LABEL", multiple=True, help="Positive label, classified against all others; repeatable."
)
findings = click.option(
    "--findings",
    metavar="all|A,B",
    help="Findings to predict (multilabel): label values, or binary columns.",
)
score_column = click.option(
    "--score-column", metavar="NAME", help="Numeric column to predict by regression, such as a severity."
)
map_labels = click.option(
    "--map-label",
    "map_labels",
    metavar="OLD=NEW",
    multiple=True,
    callback=lambda context, option, texts: _parse_label_map(texts),
    help="Rename a label; repeatable. An empty NEW excludes the label's rows, and an empty OLD matches empty labels.",
)
target_sensitivity = click.option(
    "--target-sensitivity",
    type=click.FloatRange(0, 1, min_open=True),
    help="Set thresholds to reach this sensitivity.",
)
target_specificity = click.option(
    "--target-specificity",
    type=click.FloatRange(0, 1, min_open=True),
    help="Set thresholds to reach this specificity.",
)
threshold = click.option(
    "--threshold",
    metavar="[FINDING=]P",
    multiple=True,
    callback=lambda context, option, texts: _parse_thresholds(texts),
    help="Predict positive above this probability; repeatable.  [default: the model's threshold]",
)
answer_unsure = click.option(
    "--answer-unsure",
    is_flag=True,
    help="Also predict for images with a rejected view or low lung confidence, which are withheld by default.",
)
explain_labels = click.option(
    "--explain-labels", metavar="all|A,B", multiple=True, help="Classes or findings to draw attribution maps for."
)
by = click.option(
    "--by",
    metavar="COLUMN",
    multiple=True,
    help="Report metrics for each subgroup of this column; repeatable.  [default: view, sex, age, source]",
)
distinct_patients = click.option(
    "--distinct-patients",
    is_flag=True,
    help="Treat equal patient IDs in the training and test sets as different patients.",
)
training_site = click.option(
    "--training-site", metavar="NAME", help="Name of the training site.  [default: from the source column]"
)
test_site = click.option(
    "--test-site", metavar="NAME", help="Name of the test site.  [default: from the source column]"
)
details = click.option("--details", is_flag=True, help="Print every table: cohort, flow, classes, subgroups.")
predictions = click.option("--predictions", metavar="FILE.csv", help="Write the held-out predictions to this file.")
seed = click.option(
    "--seed",
    type=click.IntRange(0, 2**31 - 1),
    default=0,
    show_default=True,
    help="Seed of all random number generators.",
)
skip_unreadable = click.option(
    "--skip-unreadable", is_flag=True, help="Exclude images that cannot be processed; the exit status is then 1."
)


def bundle_options(argument_name: str, factory: Callable[..., object], options: dict[str, Decorator]) -> Decorator:
    """Return a decorator that adds `options`, and passes `factory`, bound to their values, as `argument_name`."""

    def decorate_command(command: Callback) -> Callback:
        @wraps(command)
        def run_command(*args: object, **kwargs: object) -> None:
            option_values = {name: kwargs.pop(name) for name in options}
            kwargs[argument_name] = partial(factory, **option_values)
            command(*args, **kwargs)

        for add_option in reversed(options.values()):
            add_option(run_command)
        return run_command

    return decorate_command


def _parse_label_map(texts: tuple[str, ...]) -> dict[str, str]:
    """Return the library's `map_labels` parameter."""
    label_map: dict[str, str] = {}
    for text in texts:
        old_label, separator, new_label = map(str.strip, text.rpartition("="))
        if not separator:
            raise click.BadParameter(f"expected OLD=NEW, or OLD= to exclude the label's rows, not {text!r}.")
        if label_map.setdefault(old_label, new_label) != new_label:
            raise click.BadParameter(
                f"{old_label!r} is mapped to both {label_map[old_label]!r} and {new_label!r}. Remove one of them."
            )
    return label_map


def _parse_thresholds(texts: tuple[str, ...]) -> float | dict[str, float] | None:
    """Return the library's `threshold` parameter. A value without a name applies to all other findings."""
    probability_type = click.FloatRange(0, 1, min_open=True, max_open=True)
    thresholds: dict[str, float] = {}
    for text in texts:
        finding, separator, number_text = map(str.strip, text.rpartition("="))
        probability = probability_type(number_text)
        if thresholds.setdefault(finding if separator else "all", probability) != probability:
            raise click.BadParameter(f"expected one probability between 0 and 1 per finding, not {text!r}.")
    if thresholds.keys() == {"all"}:
        return thresholds["all"]
    return thresholds or None


outputs = bundle_options(
    "build_writer",
    ResultWriter,
    {
        "json_path": click.option(
            "--json", "json_path", metavar="FILE", help="Write the results and parameters to this file."
        ),
        "report": click.option(
            "--report", metavar="FILE.html", help="Write a self-contained HTML report to this file."
        ),
        "title": click.option("--title", metavar="TEXT", help="Heading of the report."),
        "no_images": click.option("--no-images", is_flag=True, help="Omit patient images from the report."),
        "show_identifiers": show_identifiers,
        "overwrite": overwrite,
    },
)


def _build_read_options(
    bits: int | None, no_exif: bool, voi: str | None, window: int | None
) -> ReadOptionValues | None:
    """Return the library's `read_options` parameter, or None if no option was passed."""
    values = {"bits": bits, "exif": False if no_exif else None, "voi": voi, "window": window}
    explicit_values = {name: value for name, value in values.items() if value is not None}
    return explicit_values or None


read_options = bundle_options(
    "build_read_options",
    _build_read_options,
    {
        "bits": click.option(
            "--bits", type=click.IntRange(8, 16), help="Number of significant bits in 16-bit PNG and TIFF files."
        ),
        "no_exif": click.option("--no-exif", is_flag=True, help="Ignore EXIF and DICOM orientation."),
        "voi": click.option(
            "--voi",
            type=click.Choice(["auto", "window", "none"]),
            help="DICOM value-of-interest (VOI) transform to apply.",
        ),
        "window": click.option(
            "--window", type=click.IntRange(min=0), help="Zero-based index of the DICOM window to apply."
        ),
    },
)


def build_recipe_from_options(
    seed: int,
    read_options: ReadOptionValues | None,
    varied_names: Collection[str],
    recipe_name: str | None,
    assignments: tuple[str, ...],
    threads: int | None,
    **overrides: str | None,
) -> Recipe:
    """Return the recipe `recipe_name` with the parameters of --set and of the dedicated options."""
    from fastcxr.recipes.recipe import Recipe

    explicit_params = parse_assignments(assignments)
    option_values = overrides | {"n_jobs": threads, "read_options": read_options}
    for option_name, value in option_values.items():
        if value and (option_name, value) != ("device", "cpu"):
            add_parameter(explicit_params, option_name, value)
    if conflicts := sorted(set(varied_names) & set(explicit_params) - {"device"}):
        raise ParameterError(f"{conflicts[0]} is both fixed and varied. Remove its fixed value or its list of values.")
    return Recipe(recipe_name).with_parameters(**{"random_state": seed, "device": "cpu"} | explicit_params)


recipe = bundle_options(
    "build_recipe",
    build_recipe_from_options,
    {
        "recipe_name": click.option(
            "--recipe",
            "recipe_name",
            metavar="NAME",
            help=f"Preset of features and classifier: {', '.join(RECIPES)}.  [default: {DEFAULT_RECIPE}, or "
            f"{GENERIC_RECIPE} if --features or a store has other features]",
        ),
        "features": click.option("--features", metavar="NAMES", help="Override the recipe's features, as in hog,vlad."),
        "reducer": click.option("--reducer", metavar="NAME", help="Override the recipe's reducer; none removes it."),
        "classifier": click.option("--classifier", metavar="NAME", help="Override the recipe's classifier."),
        "clinical": click.option(
            "--clinical", metavar="COLUMNS", default="", help="Columns to use as covariates, as in age,sex."
        ),
        "harmonise": harmonise,
        "align": align,
        "assignments": assignments,
        "device": device,
        "scheduler": click.option(
            "--scheduler", metavar="ADDRESS", help="Distribute the fit of ridge or DCV over this Dask cluster."
        ),
        "threads": threads,
    },
)
