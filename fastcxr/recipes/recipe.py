"""Recipes: specifications from which every pipeline is built, for `fit`, `train` and cross-validation."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import (
    Message,
    format_list,
    format_message,
    format_truncated_list,
    join_messages,
    log,
    mark_public,
)
from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.validation import validate_choice, validate_names
from fastcxr.datasets.dataset import Dataset
from fastcxr.datasets.public_values import format_parameter_value
from fastcxr.exceptions import ParameterError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.parameters import (
    apply_parameters,
    find_parameter_names,
    get_short_name,
    set_shared_parameters,
    to_json_value,
)
from fastcxr.features.recipe_specs import DEFAULT_RECIPE, GENERIC_RECIPE, RECIPES
from fastcxr.features.registry import make_recipe_features, parse_feature_names
from fastcxr.features.union import add_passthrough_columns
from fastcxr.kernels.device import should_use_gpu
from fastcxr.models.calibration import Calibrated
from fastcxr.models.calibrator import Calibrator
from fastcxr.models.fusion import LateFusion
from fastcxr.models.image_pipeline import ImagePipeline
from fastcxr.models.ridge import LinearRidge, RidgeRegressor
from fastcxr.preprocessing.combat import ComBat
from fastcxr.recipes.components import CLASSIFIERS, REDUCERS, SCALER, Steps
from fastcxr.recipes.parameter_checks import validate_sklearn_parameters
from fastcxr.recipes.stores import load_store_extractor
from fastcxr.store.migration import migrate_settings
from fastcxr.store.reader import FeatureStore

_STEP_NAMES = ("features", "reducer", "classifier")
_COMPONENT_NAMES = (*_STEP_NAMES, "clinical", "harmonise")
_SHARED_PARAMETER_NAMES = ("random_state", "device", "n_jobs", "read_options", "scheduler")
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Recipe:
    """A recipe name or a custom pipeline, with the components and parameters that the user set explicitly."""

    base: str | Pipeline | None = None  # None selects the default, see `get_name`
    explicit_parameters: tuple[tuple[str, Any], ...] = ()
    store: FeatureStore | None = None  # supplies the default feature parameters, or the extractor model
    calibrator: type[Calibrator] | None = None  # the last step, for a task that needs a specific calibrator

    @classmethod
    def from_spec(cls, recipe: Recipe | str | Pipeline | None, seed: int = 0) -> Recipe:
        """Convert a name or pipeline to a Recipe.

        Parameters changed after `make_recipe` count as explicit, as do all parameters of a custom pipeline.
        """
        if isinstance(recipe, Recipe):
            return recipe
        if isinstance(recipe, str | None):
            return cls(recipe).with_parameters(random_state=seed)
        if not (isinstance(recipe, Pipeline) and len(recipe) > 1 and isinstance(recipe[0], ImageTransformer)):
            raise ParameterError(
                f"{format_parameter('recipe')} must be a name, or a Pipeline that starts with a fastcxr feature "
                "transformer, such as HOG, and ends with a classifier."
            )
        if (original_recipe := getattr(recipe, "recipe", None)) is not None:
            original_params, current_params = (
                _get_pipeline_parameters(pipeline) for pipeline in (original_recipe.build(), recipe)
            )
            changes = {
                name: value
                for name, value in current_params.items()
                if to_json_value(value) != to_json_value(original_params.get(name))
            }
            replaces_step = any(hasattr(value, "fit") for value in changes.values())
            if list(original_params) == list(current_params) and not replaces_step:
                assigned = {
                    name: current_params[name]
                    for name in _get_explicit_parameter_names(recipe)
                    if name in current_params
                }
                return original_recipe.with_parameters(**assigned | changes)
        return cls(clone(recipe))

    @property
    def is_custom(self) -> bool:
        return isinstance(self.base, Pipeline)

    @property
    def uses_default(self) -> bool:
        """Whether this is DEFAULT_RECIPE although the user did not name it."""
        return self.base is None and self.get_name() == DEFAULT_RECIPE

    def get_name(self, varied_names: Collection[str] = ()) -> str:
        """Return the recipe's name, given the parameters `varied_names` that a grid will set.

        The default is DEFAULT_RECIPE, or GENERIC_RECIPE if `features` is varied, or it or a store has other features.
        """
        if self.is_custom:
            return "custom pipeline"
        if self.base is not None:
            return validate_choice(self.base, "recipe", RECIPES)
        sets_other_features = "features" in varied_names or self._overrides_features(DEFAULT_RECIPE)
        default_features = RECIPES[DEFAULT_RECIPE].features
        stores_other_features = self.store is not None and default_features not in self.store.settings["features"]
        return GENERIC_RECIPE if sets_other_features or stores_other_features else DEFAULT_RECIPE

    def _overrides_features(self, recipe_name: str) -> bool:
        """Return whether the explicit parameter `features` names other features than those of `recipe_name`."""
        default_features = RECIPES[recipe_name].features
        feature_names = parse_feature_names(dict(self.explicit_parameters).get("features", default_features))
        return [name.lower() for name in feature_names] != parse_feature_names(default_features)

    def format_label(self, varied_names: Collection[str] = ()) -> str:
        """Return the recipe's name and the components that the user replaced, as in "hog-dcv with features lbp"."""
        recipe_name = self.get_name(varied_names)
        overrides = [
            f"{name} {_format_component(value)}"
            for name, value in self.explicit_parameters
            if name in _STEP_NAMES and name not in varied_names
            if name != "features" or self.is_custom or self._overrides_features(recipe_name)
        ]
        return f"{recipe_name} with {format_list(overrides)}" if overrides else recipe_name

    def with_parameters(self, /, **parameters: object) -> Recipe:
        retained = [pair for pair in self.explicit_parameters if pair[0] not in parameters]
        unset = [
            name
            for name in (*_COMPONENT_NAMES, *_SHARED_PARAMETER_NAMES)
            if parameters.get(name, 0) in (None, "", (), [])
        ]
        return replace(
            self, explicit_parameters=(*retained, *(pair for pair in parameters.items() if pair[0] not in unset))
        )

    def with_inputs(self, *inputs: Dataset) -> Recipe:
        """Return a copy that takes its default parameters from the first of `inputs` that is a feature store."""
        return replace(self, store=next((data.stored[0] for data in inputs if data.stored), None))

    def build(self) -> Pipeline:
        """Return an unfitted pipeline. Its first step is "passthrough" if the store's model computes the features."""
        pipeline = self._assemble_pipeline()
        self._reject_parameters_of_other_recipes(pipeline)
        apply_parameters(pipeline, self._get_step_parameters())
        validate_sklearn_parameters(pipeline, dict(self.explicit_parameters))
        steps = dict(getattr(getattr(pipeline[-1], "estimator", None), "steps", ()))
        fusion = None if self.is_custom else steps.get("classifier")
        if isinstance(fusion, LateFusion) and fusion.blocks is None and "reducer" not in steps:
            extractor = load_store_extractor(self.store) or pipeline[:1]
            fusion.blocks = (
                tuple(block_extractor.n_features for block_extractor in extractor[0].get_extractors())
                if len(extractor) == 1
                else None
            )
        return pipeline

    def find_unused_parameters(self) -> set[str]:
        """Return the names of the explicit parameters that no step accepts."""
        pipeline = self._assemble_pipeline()
        return {name for name in self._get_step_parameters() if not find_parameter_names(pipeline, name)}

    def _reject_parameters_of_other_recipes(self, pipeline: Pipeline) -> None:
        """Raise ParameterError for an explicit parameter that `pipeline` lacks, but that another recipe accepts."""
        if self.is_custom or pipeline[0] == "passthrough":
            return
        for name in self._get_step_parameters():
            if not find_parameter_names(pipeline, name) and (owners := self._find_recipes_with_parameter(name)):
                raise ParameterError(
                    f"Unknown parameter {name!r} for the recipe {self.format_label()}: it belongs to "
                    f"{format_list(owners)}. {'Add' if self.base is None else 'Use'} "
                    f"{format_parameter('recipe', owners[0])}, or omit the parameter."
                )

    def _find_recipes_with_parameter(self, parameter_name: str) -> list[str]:
        """Return the recipes that accept `parameter_name` when they have the explicit components of this one."""
        components = {name: value for name, value in self.explicit_parameters if name in _COMPONENT_NAMES}
        owners = []
        for recipe_name in RECIPES:
            pipeline = Recipe(recipe_name).with_parameters(**components)._assemble_pipeline()
            with suppress(ParameterError):  # the name is ambiguous in that recipe
                if find_parameter_names(pipeline, parameter_name):
                    owners.append(recipe_name)
        return owners

    def _get_step_parameters(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.explicit_parameters
            if name not in (*_COMPONENT_NAMES, *_SHARED_PARAMETER_NAMES)
        }

    def _assemble_pipeline(self) -> Pipeline:
        explicit_params = dict(self.explicit_parameters)
        has_store_model = self.store is not None and self.store.settings["model"] is not None
        if has_store_model and (conflicts := {"features", "read_options"} & set(explicit_params)):
            raise ParameterError(
                f"Cannot set {format_truncated_list(conflicts)}: the store was extracted by a model, which "
                "determines it. Omit that parameter, or pass the manifest."
            )
        if not self.is_custom:
            pipeline = self._build_named_pipeline(explicit_params, has_store_model)
        elif components := set(_COMPONENT_NAMES) & set(explicit_params):
            raise ParameterError(
                f"Cannot replace the {format_truncated_list(components)} of a custom pipeline. Use `make_recipe`."
            )
        elif has_store_model:
            raise ParameterError(
                "A custom pipeline cannot be used with a store that was extracted by a model. Use `make_recipe`."
            )
        else:
            pipeline = clone(self.base)
        if self.calibrator and not isinstance(pipeline[-1], self.calibrator):
            pipeline = _wrap_in_calibrator(self.calibrator, pipeline)
        if "scheduler" in explicit_params and not find_parameter_names(pipeline, "scheduler"):
            raise ParameterError(
                f"{format_parameter('scheduler')} is set, but only ridge and DCV steps support a cluster. Omit it, "
                "or use a recipe with one of them."
            )
        should_use_gpu(explicit_params.get("device", "cpu"))
        set_shared_parameters(
            pipeline, **{name: explicit_params[name] for name in _SHARED_PARAMETER_NAMES if name in explicit_params}
        )
        return pipeline

    def _build_named_pipeline(self, explicit_params: dict[str, Any], has_store_model: bool) -> Pipeline:
        recipe_name = self.get_name()
        spec = RECIPES[recipe_name]
        stored = migrate_settings(self.store.description) if self.store else {"features": {}, "reading": None}
        features = make_recipe_features(recipe_name, explicit_params.get("features"), stored["features"])
        features.read_options = stored["reading"]
        transformers, reducer, classifier = features.get_transformers(), spec.reducer, spec.classifier
        # DCV needs far more features than images, so other feature types use their default steps.
        if (
            reducer == "dcv"
            and "reducer" not in explicit_params
            and all(transformer.suits[0] != "dcv" for transformer in transformers)
        ):
            reducer, classifier = transformers[0].suits if len(transformers) == 1 else ImageTransformer.suits
        clinical = validate_names(explicit_params.get("clinical", ()), "clinical", separator=",")
        site = explicit_params.get("harmonise")
        if not isinstance(site, str | None):
            raise ParameterError(f"{format_parameter('harmonise')} must be a single column name, got {site!r}.")
        has_mixed_units = len(transformers) > 1 or transformers[0].mixed_units
        estimator_steps = [
            *_resolve_steps("reducer", explicit_params.get("reducer", reducer), REDUCERS),
            *_resolve_steps("classifier", explicit_params.get("classifier", classifier), CLASSIFIERS),
        ]
        steps: Steps = [("harmoniser", ComBat(site))] if site else []
        # Standardise mixed units, or the largest features would dominate. Ridge standardises internally.
        if has_mixed_units and not isinstance(estimator_steps[0][1], LinearRidge | RidgeRegressor):
            steps += SCALER
        steps += estimator_steps
        table_columns = [*clinical, *filter(None, [site])]
        feature_step = "passthrough" if has_store_model else add_passthrough_columns(features, table_columns)
        return Pipeline([("features", feature_step), ("model", Calibrated(clone(Pipeline(steps)), clinical=clinical))])


def make_recipe(
    name: str | None = None,
    *,
    features: str | Sequence[str] | None = None,
    reducer: str | BaseEstimator | None = None,
    classifier: str | BaseEstimator | None = None,
    clinical: str | Sequence[str] = (),
    harmonise: str | None = None,
    random_state: int = 0,
    device: str = "cpu",
    n_jobs: int | None = None,
    **settings: Any,
) -> Pipeline:
    """Return an unfitted Pipeline from images to calibrated probabilities, with the steps "features" and "model".

    Parameters
    ----------
    name : str, optional
        A recipe: "chest", "hog-dcv", "aligned", "bof", "cnn-sae", "fusion" or "anomaly". The default is "chest", or
        "hog-dcv" if `features` names anything but "chest".
    features : str or sequence of str, optional
        Comma-separated feature names that replace the recipe's default features.
    reducer, classifier : str or estimator, optional
        Steps that replace the recipe's defaults.
    clinical : str or sequence of str
        Columns to fuse with the image's score. The pipeline then takes a DataFrame with those and a column "path".
    harmonise : str, optional
        The site column, by which ComBat harmonises the features. The pipeline then takes a DataFrame.
    random_state : int
        Seeds every step.
    device : {"cpu", "cuda"}
        The device of the steps that support a GPU.
    n_jobs : int, optional
        Number of threads for every step.
    **settings
        Parameters of the steps, by their unprefixed names: `cell_size=8`, `alpha=0.2`, `n_words=150`.

    Returns
    -------
    Pipeline

    Notes
    -----
    Give `fit` the patient IDs, so that calibration keeps them together: as `model__groups=`, or as `groups=` under
    scikit-learn's metadata routing.

    Examples
    --------
    >>> import fastcxr
    >>> fastcxr.make_recipe("hog-dcv", cell_size=8)["features"].cell_size
    8
    """
    settings |= zip(_COMPONENT_NAMES, (features, reducer, classifier, clinical, harmonise), strict=True)
    recipe = Recipe(name).with_parameters(random_state=random_state, device=device, n_jobs=n_jobs, **settings)
    pipeline = ImagePipeline(recipe.build().steps)
    pipeline.recipe = recipe
    for transformer in _get_image_transformers(pipeline).values():
        transformer._explicit_parameters = ()  # parameters set by `build` are not explicit
    return pipeline


def _wrap_in_calibrator(calibrator: type[Calibrator], pipeline: Pipeline) -> Pipeline:
    """Return a pipeline in which `calibrator` wraps all steps of `pipeline` after the feature extractor."""
    feature_step, *middle_steps, (name, last_step) = pipeline.steps
    parameters = last_step.get_params(deep=False) if isinstance(last_step, Calibrator) else {"estimator": last_step}
    if middle_steps:
        parameters["estimator"] = Pipeline([*middle_steps, (name, parameters["estimator"])])
    return Pipeline([feature_step, (name, calibrator(**parameters))])


def expand_parameter_grid(
    recipes: Mapping[str, Recipe], grid: Grid | None, adapt_recipe: Callable[[Recipe], Recipe]
) -> list[tuple[str, dict[str, Any], Recipe]]:
    """Return `(name, grid parameters, recipe)` for each of `recipes` and each parameter combination in `grid`.

    An explicit parameter is dropped from the candidates that do not accept it. If none does, `build` rejects it.
    """
    if "features" in (grid or {}):  # a default recipe must not differ between the candidates
        recipes = {
            name: replace(recipe, base=GENERIC_RECIPE) if recipe.base is None else recipe
            for name, recipe in recipes.items()
        }
    value_lists = map(_to_value_list, (grid or {}).values())
    combinations = [dict(zip(grid or {}, values, strict=True)) for values in product(*value_lists)]
    candidates = [
        (name, grid_params, adapt_recipe(recipe.with_parameters(**grid_params)))
        for name, recipe in recipes.items()
        for grid_params in combinations
    ]
    if not candidates:
        raise ParameterError(f"Each parameter in the grid must have at least one value, but the grid is {grid!r}.")
    unused = [recipe.find_unused_parameters() for _, _, recipe in candidates]
    expanded = []
    for (name, grid_params, recipe), inapplicable in zip(candidates, unused, strict=True):
        if inapplicable := inapplicable - set.intersection(*unused) - set(grid_params):
            log.info(
                format_message(
                    "{} does not apply to {}.",
                    mark_public(format_truncated_list(sorted(inapplicable))),
                    format_candidate_name(name, grid_params),
                )
            )
        applicable = tuple(pair for pair in recipe.explicit_parameters if pair[0] not in inapplicable)
        expanded.append((name, grid_params, replace(recipe, explicit_parameters=applicable)))
    return expanded


def _format_component(component: object) -> str:
    """Return the name of a component, the comma-separated names of a sequence, or the class name of an estimator."""
    value = to_json_value(component)
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _to_value_list(values: Iterable[object]) -> list[Any]:
    """Return `values` as a list, treating a string or scalar as a single value."""
    return [values] if isinstance(values, str) or not np.iterable(values) else list(values)


def format_candidate_name(name: str, parameters: dict[str, Any]) -> Message:
    assignments = [
        format_message("{}={}", mark_public(key), format_parameter_value(value)) for key, value in parameters.items()
    ]
    return join_messages(" ", [mark_public(name), *assignments] if name else assignments)


def _resolve_steps(role: str, component: Any, steps_by_name: dict[str, Steps]) -> Steps:
    return (
        [(role, component)]
        if hasattr(component, "fit")
        else steps_by_name[validate_choice(component, role, steps_by_name)]
    )


def _get_pipeline_parameters(pipeline: Pipeline) -> dict[str, Any]:
    container_names = ("steps", "transformers")  # each of their items is a parameter too
    return {name: value for name, value in pipeline.get_params().items() if get_short_name(name) not in container_names}


def _get_image_transformers(pipeline: Pipeline) -> dict[str, ImageTransformer]:
    return {name: value for name, value in pipeline.get_params().items() if isinstance(value, ImageTransformer)}


def _get_explicit_parameter_names(pipeline: Pipeline) -> list[str]:
    """Return the transformer parameters that were passed to `set_params`, even with an unchanged value."""
    return [
        f"{name}__{parameter}"
        for name, transformer in _get_image_transformers(pipeline).items()
        for parameter in transformer._explicit_parameters
    ]
