"""The supported settings of pyradiomics: their names, defaults and valid values."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

from fastcxr._utils.validation import validate_choice, validate_int, validate_positive_float
from fastcxr.exceptions import ParameterError
from fastcxr.kernels.internal import MAX_NATIVE_LEVELS, WEIGHTING_NORMS, Interpolator

Validator = Callable[[Any, str], object]  # takes a value and its name, and returns the normalised value

_MAX_DISTANCE = 100
_MAX_WAVELET_LEVEL = 32
# SimpleITK's constants. That of the B-spline changed between versions.
_INTERPOLATOR_CODES = {1: Interpolator.NEAREST, 2: Interpolator.LINEAR, 3: Interpolator.SPLINE, 23: Interpolator.SPLINE}


def _validate_bool(value: object, name: str) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise ParameterError(f"{name} must be true or false, not {value!r}.")
    return bool(value)


def _validate_number(value: object, name: str) -> float:
    """Return the finite `value` unchanged: whether it is an int affects feature names."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ParameterError(f"{name} must be a finite number, not {value!r}.")
    return value


def _validate_threshold(value: object, name: str) -> float:
    return value if isinstance(value, float) and math.isinf(value) else _validate_number(value, name)


def _validate_sigma(value: object, name: str) -> float:
    validate_positive_float(value, name)
    return _validate_number(value, name)


def _make_list_validator(validate_item: Validator, min_length: int, max_length: int) -> Validator:
    def validate_list(value: object, name: str) -> tuple[object, ...]:
        if not isinstance(value, list) or not min_length <= len(value) <= max_length:
            raise ParameterError(f"{name} must be a list of {min_length} to {max_length} numbers, not {value!r}.")
        return tuple(validate_item(item, f"Each value of {name}") for item in value)

    return validate_list


def _validate_interpolator(value: object, name: str) -> Interpolator:
    if isinstance(value, int) and value in _INTERPOLATOR_CODES:
        return _INTERPOLATOR_CODES[value]
    return Interpolator(validate_choice(value, name, [interpolator.value for interpolator in Interpolator]))


def _validate_wavelet(value: object, name: str) -> str:
    import pywt

    if value not in pywt.wavelist(kind="discrete"):
        raise ParameterError(f"{name} must name a discrete wavelet of PyWavelets, such as 'coif1', not {value!r}.")
    return str(value)


def _declare_setting(name: str, default: object, validate: Validator, per_image_type: bool = False) -> Any:
    return field(default=default, metadata={"name": name, "validate": validate, "per_image_type": per_image_type})


_declare_type_setting = partial(_declare_setting, per_image_type=True)
_validate_count = partial(validate_int, min_value=0)


@dataclass(frozen=True)
class Settings:
    """The validated settings of an extraction, or of one image type."""

    # The mask
    label: int = _declare_setting("label", 1, validate_int)
    label_channel: int = _declare_setting("label_channel", 0, _validate_count)
    min_region_dimensions: int = _declare_setting("minimumROIDimensions", 2, partial(validate_int, max_value=2))
    min_region_size: int = _declare_setting("minimumROISize", 0, _validate_count)
    geometry_tolerance: float = _declare_setting("geometryTolerance", 0.0, validate_positive_float)
    corrects_mask: bool = _declare_setting("correctMask", False, _validate_bool)
    resegment_range: tuple[float, ...] = _declare_setting(
        "resegmentRange", (), _make_list_validator(_validate_threshold, 1, 2)
    )
    resegment_mode: str = _declare_setting(
        "resegmentMode", "absolute", partial(validate_choice, choices=("absolute", "relative", "sigma"))
    )
    resegments_shape: bool = _declare_setting("resegmentShape", False, _validate_bool)
    adds_diagnostics: bool = _declare_setting("additionalInfo", True, _validate_bool)

    # The image
    normalizes: bool = _declare_setting("normalize", False, _validate_bool)
    normalize_scale: float = _declare_setting("normalizeScale", 1.0, validate_positive_float)
    outlier_limit: float = _declare_setting("removeOutliers", math.inf, validate_positive_float)
    resampled_spacing: tuple[float, ...] = _declare_setting(
        "resampledPixelSpacing", (), _make_list_validator(partial(validate_positive_float, allow_zero=True), 2, 3)
    )
    interpolator: Interpolator = _declare_setting(  # noqa: RUF009
        "interpolator", Interpolator.SPLINE, _validate_interpolator
    )
    pad_distance: int = _declare_setting("padDistance", 5, _validate_count)
    crops_first: bool = _declare_setting("preCrop", False, _validate_bool)

    # The filters
    sigmas: tuple[float, ...] = _declare_type_setting("sigma", (), _make_list_validator(_validate_sigma, 0, 100))
    wavelet: str = _declare_type_setting("wavelet", "coif1", _validate_wavelet)
    wavelet_start: int = _declare_type_setting("start_level", 0, partial(_validate_count, max_value=_MAX_WAVELET_LEVEL))
    wavelet_level_count: int = _declare_type_setting("level", 1, partial(validate_int, max_value=_MAX_WAVELET_LEVEL))
    gradient_uses_spacing: bool = _declare_type_setting("gradientUseSpacing", True, _validate_bool)
    lbp_radius: float = _declare_type_setting("lbp2DRadius", 1.0, partial(validate_positive_float, max_value=1000))
    lbp_point_count: int = _declare_type_setting("lbp2DSamples", 8, partial(validate_int, max_value=32))
    lbp_method: str = _declare_type_setting(
        "lbp2DMethod", "uniform", partial(validate_choice, choices=("default", "ror", "uniform"))
    )

    # The features
    bin_width: float = _declare_type_setting("binWidth", 25.0, validate_positive_float)
    bin_count: int | None = _declare_type_setting("binCount", None, partial(validate_int, max_value=MAX_NATIVE_LEVELS))
    intensity_shift: float = _declare_type_setting("voxelArrayShift", 0, _validate_number)
    distances: tuple[int, ...] = _declare_type_setting(
        "distances", (1,), _make_list_validator(partial(validate_int, max_value=_MAX_DISTANCE), 1, _MAX_DISTANCE)
    )
    forces_2d: bool = _declare_type_setting("force2D", False, _validate_bool)
    forced_axis: int = _declare_type_setting("force2Ddimension", 0, partial(_validate_count, max_value=2))
    weighting_norm: str | None = _declare_type_setting(
        "weightingNorm", None, partial(validate_choice, choices=WEIGHTING_NORMS)
    )
    is_glcm_symmetric: bool = _declare_type_setting("symmetricalGLCM", True, _validate_bool)
    dependence_tolerance: int = _declare_type_setting("gldm_a", 0, _validate_count)

    def apply_values(self, values: Mapping[str, object], image_type: str | None = None) -> Self:
        """Return a copy with `values`, by pyradiomics' names, in which None selects the default."""
        changes: dict[str, Any] = {}
        for name, value in values.items():
            setting = _FIELDS[validate_name(name, "setting", _FIELDS)]
            if image_type and not setting.metadata["per_image_type"]:
                raise ParameterError(
                    f"The setting {name!r} has no effect under the image type {image_type}. Move it to 'setting'."
                )
            changes[setting.name] = setting.default if value is None else setting.metadata["validate"](value, name)
        if values.get("interpolator", "") is None:  # disables resampling
            changes["resampled_spacing"] = ()
        return replace(self, **changes)


_FIELDS = {setting.metadata["name"]: setting for setting in fields(Settings)}


def validate_name(name: str, description: str, supported_names: Collection[str]) -> str:
    """Return `name`, or raise ParameterError if it is not among `supported_names`."""
    if name in supported_names:
        return name
    if matches := difflib.get_close_matches(str(name), supported_names, 1, 0.8):
        hint = f"The nearest supported name is {matches[0]!r}."
    else:
        hint = f"Remove it, or use one of {', '.join(supported_names)}."
    raise ParameterError(f"PyRadiomics does not support the {description} {name!r}. {hint}")
