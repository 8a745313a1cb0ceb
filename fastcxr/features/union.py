"""Concatenates the features of several transformers, decoding each image once."""

import copy
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, Self

from fastcxr._utils.registration import register_estimator
from fastcxr.exceptions import ParameterError
from fastcxr.features.base import Feature, ImageTransformer
from fastcxr.features.parameters import RUNTIME_DEFAULTS


@register_estimator()
class Features(ImageTransformer):
    """Concatenates the features of several image transformers. Unlike FeatureUnion, it decodes each file once.

    Parameters
    ----------
    transformers : list of (name, transformer)
        Their parameters are accessed as `name__parameter`. They are fitted in place, like the steps of a Pipeline.
    columns : sequence of str
        Columns to pass to later steps, such as ComBat and Calibrated. The input must then be a DataFrame with these
        columns and "path".
    align : "lungs", optional
        Align the images for all transformers. Each transformer may also set `align` individually.
    read_options, device, n_jobs
        As for `HOG`. A value set here or on any of the transformers applies to all of them.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> union = fastcxr.Features([("hog", fastcxr.HOG(100)), ("lbp", fastcxr.LBP(grid=2))])
    >>> union.fit_transform(images).shape
    (4, 364)
    """

    transformers: Sequence[tuple[str, ImageTransformer]]
    _: KW_ONLY
    columns: Sequence[str] = ()
    device: str = "cpu"

    def get_transformers(self) -> list[ImageTransformer]:
        leaves = [leaf for _, transformer in self.transformers for leaf in transformer.get_transformers()]
        for index, leaf in enumerate(leaves):
            if self.align and not leaf.align:
                # Align a copy, so that the parameters of the caller's transformer do not change.
                leaves[index] = copy.copy(leaf).set_params(align=self.align)
                leaves[index]._original = getattr(leaf, "_original", leaf)
        return leaves

    def get_extractors(self) -> list[Feature]:
        return [extractor for transformer in self.get_transformers() for extractor in transformer.get_extractors()]

    def get_runtime_parameter(self, name: str) -> Any:
        values = [getattr(self, name)]
        values += [transformer.get_runtime_parameter(name) for _, transformer in self.transformers]
        selected, *others = [value for value in values if value != RUNTIME_DEFAULTS[name]] or values
        if name == "read_options" and (conflicting := next((value for value in others if value != selected), None)):
            raise ParameterError(
                f"The transformers have conflicting read_options, {selected} and {conflicting}, but each image is "
                "decoded once. Set read_options on only one of them."
            )
        return selected

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        params = super().get_params()
        if deep:
            for name, transformer in self._get_named_transformers().items():
                params[name] = transformer
                params |= {f"{name}__{key}": value for key, value in transformer.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        # Set `transformers` first and nested parameters last, so that they apply to the new transformers.
        for key in sorted(params, key=lambda key: (key != "transformers", "__" in key)):
            name, _, nested_key = key.partition("__")
            named_transformers = self._get_named_transformers()
            if name not in named_transformers:
                super().set_params(**{key: params[key]})
            elif nested_key:
                named_transformers[name].set_params(**{nested_key: params[key]})
            else:
                self.transformers = list((named_transformers | {name: params[key]}).items())
        return self

    def _get_named_transformers(self) -> dict[str, ImageTransformer]:
        """Return `transformers` as a dict, or {} if it is invalid: scikit-learn forbids validation in `set_params`."""
        try:
            return dict(self.transformers)
        except (TypeError, ValueError):
            return {}


def add_passthrough_columns(features: ImageTransformer, columns: Sequence[str]) -> ImageTransformer:
    """Return a transformer that computes `features` and also passes the input `columns` to later steps."""
    if not columns:
        return features
    params = features.get_params(False) if isinstance(features, Features) else {"transformers": [("image", features)]}
    return Features(**params | {"columns": tuple(dict.fromkeys(columns))})
