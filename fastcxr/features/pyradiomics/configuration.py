"""The attributes and methods with which scripts configure pyradiomics' extractor. Their names are pyradiomics'."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastcxr._utils.typing import StrPath
from fastcxr.exceptions import ParameterError
from fastcxr.features.pyradiomics.parameters import (
    DEFAULT_FEATURES,
    IMAGE_TYPES,
    Document,
    Selection,
    load_document,
    make_plan,
)
from fastcxr.features.pyradiomics.settings import validate_name


class ConfigurationMethods:
    """Edits the attribute `parameters`, which first becomes a private `Document`."""

    parameters: StrPath | Mapping[str, Any] | None

    def _get_document(self) -> Document:
        document = self.parameters if isinstance(self.parameters, Document) else load_document(self.parameters)
        self.parameters = document
        return document

    def _update_section(self, section: str, values: Mapping[str, Any]) -> None:
        """Add `values` to `section`, unless they are invalid."""
        candidate = load_document(self._get_document())
        candidate[section].update(values)
        make_plan(load_document(candidate))
        self._get_document()[section].update(values)

    @property
    def settings(self) -> dict[str, Any]:
        """The section "setting", which may be changed in place."""
        return self._get_document()["setting"]

    @settings.setter
    def settings(self, values: Mapping[str, Any]) -> None:
        self._get_document()["setting"] = dict(values)

    @property
    def enabledImagetypes(self) -> dict[str, Any]:
        """The settings of each enabled image type, which may be changed in place."""
        return self._get_document()["imageType"]

    @enabledImagetypes.setter
    def enabledImagetypes(self, values: Mapping[str, Any]) -> None:
        self._get_document()["imageType"] = Selection(values)

    @property
    def enabledFeatures(self) -> dict[str, Any]:
        """The feature names of each enabled class, which may be changed in place. An empty list selects all."""
        return self._get_document()["featureClass"]

    @enabledFeatures.setter
    def enabledFeatures(self, values: Mapping[str, Any]) -> None:
        self._get_document()["featureClass"] = Selection(values)

    @property
    def featureClassNames(self) -> list[str]:
        """The names of all feature classes."""
        return list(DEFAULT_FEATURES)

    def loadParams(self, paramsFile: StrPath | Mapping[str, Any]) -> None:
        """Replace all settings, image types and features.

        Parameters
        ----------
        paramsFile : path or dict
            A parameter file, or its content.
        """
        document = load_document(paramsFile)
        make_plan(document)
        self.parameters = document

    def loadJSONParams(self, JSON_configuration: str) -> None:
        """Replace all settings, image types and features.

        Parameters
        ----------
        JSON_configuration : str
            The content of a parameter file, as JSON.
        """
        try:
            content = json.loads(JSON_configuration)
        except ValueError as error:
            raise ParameterError(f"JSON_configuration is not valid JSON: {error}.") from None
        self.loadParams(content)

    def addProvenance(self, provenance_on: bool = True) -> None:
        """Set `additionalInfo`.

        Parameters
        ----------
        provenance_on : bool
            Whether `execute` returns the `diagnostics_` entries.
        """
        self._update_section("setting", {"additionalInfo": provenance_on})

    def enableAllImageTypes(self) -> None:
        """Enable every image type, with no settings of its own."""
        self._update_section("imageType", {name: {} for name in IMAGE_TYPES})

    def disableAllImageTypes(self) -> None:
        """Disable every image type. Shape features do not need one."""
        self.enabledImagetypes = {}

    def enableImageTypeByName(
        self, imageType: str, enabled: bool = True, customArgs: Mapping[str, Any] | None = None
    ) -> None:
        """Enable or disable one image type.

        Parameters
        ----------
        imageType : str
            Its name, such as "Wavelet".
        enabled : bool
            False disables it.
        customArgs : dict, optional
            Settings that apply only to this image type.
        """
        if enabled:
            self._update_section("imageType", {imageType: customArgs or {}})
        elif imageType != "LBP3D":
            self.enabledImagetypes.pop(validate_name(imageType, "image type", IMAGE_TYPES), None)

    def enableImageTypes(self, **enabledImagetypes: Mapping[str, Any]) -> None:
        """Enable image types, and keep the others unchanged.

        Parameters
        ----------
        **enabledImagetypes : dict
            The settings of each, as in `LoG={"sigma": [2.0]}`.
        """
        self._update_section("imageType", enabledImagetypes)

    def enableAllFeatures(self) -> None:
        """Enable every feature of every class, except the deprecated ones."""
        self._update_section("featureClass", {name: [] for name in DEFAULT_FEATURES})

    def disableAllFeatures(self) -> None:
        """Disable every feature class."""
        self.enabledFeatures = {}

    def enableFeatureClassByName(self, featureClass: str, enabled: bool = True) -> None:
        """Enable or disable all features of one class.

        Parameters
        ----------
        featureClass : str
            Its name, such as "glcm".
        enabled : bool
            False disables it.
        """
        if enabled:
            self._update_section("featureClass", {featureClass: []})
        else:
            self.enabledFeatures.pop(validate_name(featureClass, "feature class", DEFAULT_FEATURES), None)

    def enableFeaturesByName(self, **enabledFeatures: Sequence[str] | None) -> None:
        """Select the features of some classes, and keep the other classes unchanged.

        Parameters
        ----------
        **enabledFeatures : list of str
            The names for each class, as in `firstorder=["Mean"]`. An empty list selects all.
        """
        self._update_section("featureClass", enabledFeatures)
