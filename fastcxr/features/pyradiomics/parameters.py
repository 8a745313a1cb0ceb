"""Reads pyradiomics' parameter files, and converts their content to a validated `Plan`."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fastcxr import kernels
from fastcxr._utils.messages import JsonValue, format_list
from fastcxr.exceptions import ParameterError
from fastcxr.features.parameters import to_json_value
from fastcxr.features.pyradiomics.settings import Settings, validate_name

IMAGE_TYPES = ("Exponential", "Gradient", "LBP2D", "LoG", "Logarithm", "Original", "Square", "SquareRoot", "Wavelet")
_SECTIONS = ("setting", "imageType", "featureClass")
_MAX_FILE_BYTES = 2**20
_MAX_VALUE_COUNT = 10**5
# The settings that pyradiomics lists even if they are not set. Scripts read them.
_LISTED_DEFAULTS = {
    "minimumROIDimensions": 2,
    "minimumROISize": None,
    "normalize": False,
    "normalizeScale": 1,
    "removeOutliers": None,
    "resampledPixelSpacing": None,
    "interpolator": "sitkBSpline",
    "preCrop": False,
    "padDistance": 5,
    "distances": [1],
    "force2D": False,
    "force2Ddimension": 0,
    "resegmentRange": None,
    "label": 1,
    "additionalInfo": True,
}


def _list_default_features() -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {}
    for full_name in (*kernels.RADIOMICS_NAMES, *kernels.SHAPE_NAMES):
        _, feature_class, name = full_name.split("_")
        names[feature_class] = (*names.get(feature_class, ()), name)
    names["shape"] = (
        *("Elongation", "Flatness", "LeastAxisLength", "MajorAxisLength", "Maximum2DDiameterColumn"),
        *("Maximum2DDiameterRow", "Maximum2DDiameterSlice", "Maximum3DDiameter", "MeshVolume", "MinorAxisLength"),
        *("Sphericity", "SurfaceArea", "SurfaceVolumeRatio", "VoxelVolume"),
    )
    return dict(sorted(names.items()))


DEFAULT_FEATURES = _list_default_features()  # by feature class
# pyradiomics computes these only if they are listed.
_DEPRECATED_FEATURES = {
    "firstorder": ("StandardDeviation",),
    "shape": ("Compactness1", "Compactness2", "SphericalDisproportion"),
    "shape2D": ("SphericalDisproportion",),
}
# pyradiomics accepts these names, but outputs no value, because each equals another feature or a constant.
REMOVED_FEATURES = {
    "glcm": ("Dissimilarity", "Homogeneity1", "Homogeneity2", "SumVariance"),
    "gldm": ("DependencePercentage", "GrayLevelNonUniformityNormalized"),
}


class Document(dict[str, dict[str, Any]]):
    """The sections "setting", "imageType" and "featureClass", with their defaults. The last two are a `Selection`."""


class Selection(dict[str, Any]):
    """The enabled image types or feature classes. An empty one selects nothing, whereas `{}` selects the defaults.

    Stores and models record it as a list of pairs, which keeps both that meaning and the order of the columns.
    """


@dataclass(frozen=True, eq=False)
class Plan:
    """The validated content of a `Document`."""

    settings: Settings
    image_types: Mapping[str, Settings]
    features: Mapping[str, tuple[str, ...]]  # by feature class


def load_document(parameters: object) -> Document:
    """Return the content of `parameters`, which is a path, a mapping or None, as a new `Document` with the defaults."""
    if isinstance(parameters, str | os.PathLike):
        parameters = _read_parameter_file(os.fspath(parameters))
    if parameters is None:
        parameters = {"featureClass": {name: [] for name in DEFAULT_FEATURES if name != "shape2D"}}
    sections = _validate_mapping(parameters, "parameters")
    for name in sections:
        if name == "voxelSetting":
            raise make_voxel_error("the section 'voxelSetting'")
        validate_name(name, "section", _SECTIONS)
    return Document(
        setting=to_json_value(_LISTED_DEFAULTS | _validate_mapping(sections.get("setting"), "setting")),
        imageType=_load_selection(sections, "imageType", {"Original": {}}),
        featureClass=_load_selection(sections, "featureClass", {name: [] for name in DEFAULT_FEATURES}),
    )


def make_voxel_error(subject: str) -> ParameterError:
    return ParameterError(
        f"PyRadiomics does not support {subject}. Remove it; for a feature map, use fastcxr.kernels.texture_maps."
    )


def _read_parameter_file(path: str) -> object:
    from ruamel.yaml import YAML, YAMLError  # YAML 1.2, as in pyradiomics: it reads 1e-4 as a number, and JSON

    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it exceeds the limit of {_MAX_FILE_BYTES:,} bytes")
        content = json.loads(data) if path.lower().endswith(".json") else YAML(typ="safe", pure=True).load(data)
        _validate_value_count(content)
    except (OSError, ValueError, YAMLError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise ParameterError(
            f"Cannot read the parameter file {path}: {cause}. Set parameters to a pyradiomics YAML or JSON file."
        ) from None
    if not isinstance(content, dict):
        raise ParameterError(f"The parameter file {path} must contain some of the sections {', '.join(_SECTIONS)}.")
    return content


def _validate_value_count(content: object) -> None:
    """Raise ValueError if YAML aliases make `content` cyclic or huge."""
    pending, value_count = [content], 0
    while pending:
        value = pending.pop()
        items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
        if (value_count := value_count + len(items)) > _MAX_VALUE_COUNT:
            raise ValueError(f"it expands to more than {_MAX_VALUE_COUNT:,} values")
        pending += items


def _validate_mapping(value: object, name: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ParameterError(f"{name} must map names to values, not be {value!r}.")
    return dict(value or {})


def _load_selection(sections: Mapping[str, Any], name: str, defaults: dict[str, Any]) -> Selection:
    value = sections.get(name)
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = Selection((str(key), item) for key, item in value)
    selected = value if isinstance(value, Selection) else _validate_mapping(value, name) or defaults
    return Selection(to_json_value(selected))


def serialize_document(document: Document) -> dict[str, JsonValue]:
    """Return `document` as JSON values, which are equal only if they select the same columns in the same order."""
    return dict(
        to_json_value(
            {
                "setting": document["setting"],
                "imageType": [(name, values or {}) for name, values in document["imageType"].items()],
                "featureClass": [(name, names or []) for name, names in document["featureClass"].items()],
            }
        )
    )


def format_document(document: Document) -> str:
    """Return a phrase that lists the features, the image types and the non-default settings of a valid `document`."""

    def format_entry(name: str, details: Iterable[str]) -> str:
        return f"{name} [{text}]" if (text := ", ".join(details)) else name

    def format_settings(values: Mapping[str, object]) -> list[str]:
        return [f"{name} = {value}" for name, value in values.items()]

    features = format_list(format_entry(name, names or ()) for name, names in document["featureClass"].items())
    images = format_list(
        format_entry(name, format_settings(args or {})) for name, args in document["imageType"].items()
    )
    settings = {name: value for name, value in document["setting"].items() if value != _LISTED_DEFAULTS.get(name)}
    image_clause = f" of the image types {images}" if images else ""
    setting_clause = f", with {format_list(format_settings(settings))}" if settings else ""
    return f"pyradiomics' feature classes {features}{image_clause}{setting_clause}"


def make_plan(document: Document) -> Plan:
    """Validate `document`. The plan is cached by content, since scripts may change a document in place."""
    return _parse_plan(json.dumps(document))


@lru_cache(maxsize=32)
def _parse_plan(text: str) -> Plan:
    document = json.loads(text)
    settings = Settings().apply_values(document["setting"])
    image_types = {
        validate_name(name, "image type", IMAGE_TYPES): settings.apply_values(_validate_mapping(values, name), name)
        for name, values in document["imageType"].items()
    }
    features = {name: _validate_features(name, names) for name, names in document["featureClass"].items()}
    return Plan(settings, image_types, features)


def _validate_features(feature_class: str, names: object) -> tuple[str, ...]:
    defaults = DEFAULT_FEATURES[validate_name(feature_class, "feature class", DEFAULT_FEATURES)]
    if names is None:
        return defaults
    if not isinstance(names, list):
        raise ParameterError(f"The feature class {feature_class} must have a list of feature names, not {names!r}.")
    known_names = (*defaults, *_DEPRECATED_FEATURES.get(feature_class, ()), *REMOVED_FEATURES.get(feature_class, ()))
    return (
        tuple(dict.fromkeys(validate_name(name, f"{feature_class} feature", known_names) for name in names)) or defaults
    )
