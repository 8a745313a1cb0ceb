"""scikit-learn's protocol for parameters, cloning and output containers, implemented without importing it."""

from __future__ import annotations

import sys
from dataclasses import Field, dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, dataclass_transform

import numpy as np

from fastcxr._utils.messages import format_truncated_list
from fastcxr._utils.optional_types import is_instance
from fastcxr.exceptions import ParameterError
from fastcxr.features.preprocessing import ImageCollection, is_dataframe

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

# A NumPy or CuPy array, `Samples` if there are passthrough columns, or the DataFrame that `set_output` selects.
TransformOutput: TypeAlias = Any


@dataclass_transform(eq_default=False)
class DataclassEstimator:
    """Makes each subclass a dataclass, so that its annotated attributes are its constructor parameters."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]
    # The names passed to set_params, which a store's parameters must not override.
    _explicit_parameters: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        # A subclass may override the default of an inherited parameter, with or without repeating its annotation.
        for name, inherited in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls) and inherited in fields(cls):
                cls.__annotations__[name] = inherited.type
                setattr(cls, name, field(default=vars(cls)[name], kw_only=inherited.kw_only))
        dataclass(cls, eq=False, repr=False)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        raise NotImplementedError

    def set_output(self, *, transform: str | None = None) -> Self:
        """Set the container type that `transform` returns, as in scikit-learn.

        Parameters
        ----------
        transform : {"default", "pandas", "polars"}, optional
            None keeps the current type.

        Returns
        -------
        self
        """
        self._container = transform or getattr(self, "_container", None)
        return self

    def _convert_to_output_container(self, features: NDArray[np.float32], X: ImageCollection) -> TransformOutput:
        sklearn = sys.modules.get("sklearn")
        global_container = sklearn.get_config()["transform_output"] if sklearn else "default"
        container = getattr(self, "_container", None) or global_container
        if container == "default":
            return features
        from sklearn.preprocessing import FunctionTransformer

        wrapper = FunctionTransformer(feature_names_out=lambda *_: self.get_feature_names_out())
        table = wrapper.set_output(transform=container).fit_transform(features)
        has_index = is_dataframe(X) or is_instance(X, "pandas", "Series")
        return table.set_axis(X.index) if container == "pandas" and has_index else table

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor parameters.

        Parameters
        ----------
        deep : bool
            Include the parameters of nested transformers, as `name__parameter`.

        Returns
        -------
        dict
        """
        return {parameter.name: getattr(self, parameter.name) for parameter in fields(self)}

    def set_params(self, **params: object) -> Self:
        """Set constructor parameters.

        Parameters
        ----------
        **params
            Values by the names that `get_params` returns.

        Returns
        -------
        self
        """
        valid_names = self.get_params(False)
        for name, value in params.items():
            if name not in valid_names:
                raise ParameterError(
                    f"{type(self).__name__} has no parameter {name!r}. Valid parameters: "
                    f"{format_truncated_list(valid_names, 60)}."
                )
            setattr(self, name, value)
        self._explicit_parameters = tuple(sorted({*self._explicit_parameters, *params}))
        return self

    def __setattr__(self, name: str, value: object) -> None:
        """Set the attribute `name`, and clear all cached properties, which may depend on it."""
        object.__setattr__(self, "__dict__", self.__getstate__() | {name: value})

    def __getstate__(self) -> dict[str, Any]:
        """Return the instance attributes without the values of cached properties."""
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }

    def __repr__(self) -> str:
        arguments = [
            f"{parameter.name}={getattr(self, parameter.name)!r}"
            for parameter in fields(self)
            if repr(getattr(self, parameter.name)) != repr(parameter.default)
        ]
        return f"{type(self).__name__}({', '.join(arguments)})"

    def __sklearn_clone__(self) -> Self:
        from sklearn.base import clone

        cloned = replace(self, **{name: clone(value, safe=False) for name, value in self.get_params(False).items()})
        return cloned.set_output(transform=self._container) if hasattr(self, "_container") else cloned
