"""Names the training and test sites of a held-out test."""

from dataclasses import replace
from itertools import product
from typing import TypeVar

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import ParameterError
from fastcxr.tables.values import normalize_category
from fastcxr.workflows.evaluation.result import Evaluation
from fastcxr.workflows.evaluation.sites import get_site_names

Result = TypeVar("Result")


def get_sites(result: Evaluation) -> tuple[list[str], list[str]]:
    """Return the names of the training sources and of the test sources. A list is empty if they are unknown."""
    return result.training_sources, [result.test_site] if result.test_site else get_site_names(
        result.study.dataset, result.test_rows
    )


def rename_sites(result: Result, training_site: str | None, test_site: str | None) -> Result:
    """Return `result` with the given site names instead of those of the source column."""
    if not (training_site or test_site):
        return result
    if not isinstance(result, Evaluation) or result.training_site is None:
        raise ParameterError(
            f"{format_parameter('training_site')} and {format_parameter('test_site')} require a result with a test "
            "set. Remove them."
        )
    sources = [training_site] if training_site else result.training_sources
    renamed_site = replace(result.training_site, sources=sources)
    return replace(result, training_site=renamed_site, test_site=test_site or result.test_site)


def is_external_test(result: Evaluation) -> bool:
    """Return whether both sets name their sites, and share none. A separate table may still be from the same site."""
    site_pairs = list(product(*get_sites(result)))
    return bool(site_pairs) and not any(_may_be_same_site(*pair) for pair in site_pairs)


def _may_be_same_site(first_name: str, second_name: str) -> bool:
    """Return whether one name has all the words of the other, as "NIH ChestX-ray14" has those of "nih"."""
    first_words, second_words = (set(normalize_category(name).split()) for name in (first_name, second_name))
    return first_words <= second_words or second_words <= first_words


def format_title(result: Evaluation) -> str:
    """Return the report's title, which names the type of test and its sites."""
    if not result.training_site:
        return "Evaluation, leaving out each source" if result.split.external else "Evaluation"
    sites = dict(zip(("trained", "tested"), get_sites(result), strict=True))
    phrases = ", ".join(f"{verb} on {format_truncated_list(names, 3)}" for verb, names in sites.items() if names)
    title = "External test" if is_external_test(result) else "Held-out test"
    return f"{title}: {phrases}" if phrases else title


def format_sites(result: Evaluation) -> str:
    """Return a sentence that names both sites, or an empty string for cross-validation."""
    if not result.training_site or not any(sites := get_sites(result)):
        return ""
    training_sites, test_sites = (format_truncated_list(names) or "an unnamed site" for names in sites)
    return f"The training images came from {training_sites}, and the test images from {test_sites}."
