"""Checks that the images suit the default recipe, which the user did not choose and which aligns them to the lungs."""

from fastcxr._utils.messages import format_count, format_message, log, mark_public
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import InputError
from fastcxr.features.recipe_specs import DEFAULT_RECIPE, GENERIC_RECIPE
from fastcxr.recipes.recipe import Recipe
from fastcxr.workflows.data.prepared_dataset import PreparedDataset

_MAX_WITHHELD_FRACTION = 0.5


def validate_default_recipe(recipe: Recipe, prepared: PreparedDataset, answer_unsure: bool = False) -> None:
    """Raise InputError if `recipe` is the default and withholds most images of `prepared`; log a hint for fewer."""
    if not recipe.uses_default:
        return
    is_withheld = prepared.find_withheld(answer_unsure)
    if not is_withheld.any():
        return
    message = format_message(
        "The default recipe, {}, requires upright frontal chest radiographs, and withholds predictions for {} of {:,} "
        "because of their view or lung confidence. For other images or very small ones, use {}, which needs no lungs.",
        mark_public(DEFAULT_RECIPE),
        format_count(int(is_withheld.sum()), "image"),
        len(is_withheld),
        mark_public(format_parameter("recipe", GENERIC_RECIPE)),
    )
    if is_withheld.mean() > _MAX_WITHHELD_FRACTION:
        raise InputError(f"{message} To continue with these images, set {format_parameter('recipe', DEFAULT_RECIPE)}.")
    log.info(message)
