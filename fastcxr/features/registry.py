"""Finds feature types by name: built-in types, subclasses defined in this process, and entry points."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastcxr._utils.registration import Migration
from fastcxr._utils.validation import validate_choice, validate_names
from fastcxr.exceptions import InputError

# Importing these modules registers their feature types.
from fastcxr.features import aligned, anatomy, bag_of_features, chest, cnn, hog, lbp, radiomics  # noqa: F401
from fastcxr.features.base import FEATURE_TYPES, ImageTransformer
from fastcxr.features.pyradiomics.transformer import PyRadiomics  # noqa: F401
from fastcxr.features.recipe_specs import RECIPES
from fastcxr.features.union import Features

ParametersByName = Mapping[str, Mapping[str, Any]]

# Names that select a feature type with preset parameters.
_PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "pyramid": ("bof", {"encoding": "pyramid"}),
    "vlad": ("bof", {"encoding": "vlad", "n_words": 64}),
}


def find_feature_type(name: str) -> type[ImageTransformer]:
    """Return the feature type `name`, loading it from the entry point group "fastcxr.features" if necessary."""
    if name not in FEATURE_TYPES:
        from importlib.metadata import entry_points

        plugins = {entry_point.name: entry_point for entry_point in entry_points(group="fastcxr.features")}
        name = validate_choice(name, "features", sorted({*FEATURE_TYPES, *_PRESETS, *plugins}))
        if name not in FEATURE_TYPES and getattr(plugins[name].load(), "name", None) != name:
            raise InputError(f"The entry point {plugins[name].value} must be a fastcxr.Feature whose name is {name!r}.")
    return FEATURE_TYPES[name]


def get_feature_migrations(feature_type: type[ImageTransformer]) -> Mapping[int, Migration]:
    """Return the migrations of `feature_type`, keyed by the version that each one upgrades."""
    # A subclass that sets its own version must not inherit migrations between its parent's versions.
    declaring_type = next(base for base in feature_type.__mro__ if {"version", "migrations"} & set(vars(base)))
    return dict(vars(declaring_type).get("migrations", {}))


def parse_feature_names(names: str | Sequence[str]) -> list[str]:
    """Return `names` without surrounding whitespace. A string is split at commas and plus signs."""
    tokens = re.split("[,+]", names) if isinstance(names, str) else validate_names(names, "features")
    return [token.strip() for token in tokens]


def make_features(names: str | Sequence[str], defaults: ParametersByName | None = None) -> Any:
    """Return the transformer for one of `names`, or a `Features` union for several.

    `defaults` maps a name to the initial parameters of its transformer.
    """
    transformers = {}
    for name in parse_feature_names(names):
        type_name, preset_parameters = _PRESETS.get(name.lower(), (name, {}))
        feature_type = find_feature_type(type_name)
        canonical_name = name.lower() if preset_parameters else feature_type.name
        default_parameters = {
            key: tuple(value) if isinstance(value, list) else value  # JSON stores tuples as lists
            for key, value in (defaults or {}).get(canonical_name, {}).items()
            if key != "version"
        }
        transformers[canonical_name] = feature_type(**preset_parameters).set_params(**default_parameters)
    return Features(list(transformers.items())) if len(transformers) != 1 else transformers.popitem()[1]


def make_recipe_features(
    recipe_name: str, feature_names: str | Sequence[str] | None = None, defaults: ParametersByName | None = None
) -> Any:
    """Return the transformer of the recipe `recipe_name`. `feature_names` overrides its feature types."""
    spec = RECIPES[validate_choice(recipe_name, "recipe", RECIPES)]
    features = make_features(feature_names or spec.features, {**spec.feature_parameters, **(defaults or {})})
    for transformer in features.get_transformers():
        transformer.align = transformer.align or spec.align
    return features


def serialize_features(features: ImageTransformer) -> dict[str, dict[str, Any]]:
    """Return the parameters of each transformer in `features` for a store. A repeated name gets a suffix "#n"."""
    parameters_by_name: dict[str, dict[str, Any]] = {}
    for position, transformer in enumerate(features.get_transformers(), 1):
        name = transformer.name or f"{type(transformer).__module__}.{type(transformer).__qualname__}"
        unique_name = f"{name}#{position}" if name in parameters_by_name else name
        parameters_by_name[unique_name] = transformer.resolve_parameters().get_recorded_parameters()
    return parameters_by_name


def iterate_parameter_changes(old: object, new: object, name: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield (dotted name, old value, new value) for each difference between the nested dicts `old` and `new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        if name == "features" and list(old) != list(new):  # the key order determines the column order
            yield name, _summarize_value(old), _summarize_value(new)
            return
        for key in old | new:
            yield from iterate_parameter_changes(old.get(key), new.get(key), f"{name}.{key}".removeprefix("."))
    elif old != new:
        yield name, _summarize_value(old), _summarize_value(new)


def _summarize_value(value: object) -> object:
    """Return the comma-separated keys of a dict, None for an empty dict, and any other `value` unchanged."""
    return (",".join(value) or None) if isinstance(value, dict) else value
