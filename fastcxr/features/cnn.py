"""Features from pretrained neural networks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fastcxr._utils.messages import require_extra
from fastcxr._utils.registration import register_description
from fastcxr._utils.typing import StrPath
from fastcxr._utils.validation import validate_choice, validate_names
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.base import Feature, ImageTransformer
from fastcxr.features.networks.backbones import (
    Backbone,
    BackboneConfig,
    ChannelValues,
    load_backbone,
    parse_backbone_spec,
)
from fastcxr.kernels.device import DeviceArray


@register_description("the outputs ({output}) of the frozen pretrained networks {backbones}")
class CNNFeatures(ImageTransformer):
    """The concatenated outputs of frozen, pretrained networks. Needs the extra `deep`.

    Each image is resized to the input size of each network, min-max scaled to [0, 1], and normalised as in the
    network's training. A timm model is downloaded and exported once, into FASTCXR_CACHE or ~/.cache/fastcxr, and runs
    on ONNX Runtime.

    Parameters
    ----------
    backbones : str or sequence of str
        Each is a short name (xception, inception-resnet-v2, efficientnet-b0, resnet-101, darknet-53, dinov2-small,
        convnext-tiny), any timm name, a directory with timm's config.json and weights, or an .onnx file. A suffix such
        as "@384" sets the input size.
    output : {"logits", "pooled"}
        The output or the input of a timm model's last layer. For an ONNX file, the first output is used, averaged over
        any spatial axes.
    int8 : bool
        Whether to quantise timm models, which is faster and slightly less accurate.
    mean, std : float or sequence of float, optional
        The input of an ONNX file is (image - mean) / std. The defaults are the file's metadata of those names or, if
        there is none, ImageNet's values for three channels, and 0 and 1 for one channel.
    weights : sequence of str, optional
        The expected hash of each network's weights. `save_model` sets them.
    device : {"cpu", "cuda"}
        With "cuda", timm models run in batches on the GPU, in PyTorch. ONNX files and int8 networks stay on the CPU.
    align, read_options, n_jobs
        As for `HOG`.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Notes
    -----
    Departures from the references: the weights are timm's, not MATLAB's, so scores differ.

    References
    ----------
    .. [1] Gayathri JL, Abraham B, Sujarani MS, Nair MS. A computer-aided diagnosis system for the classification of
       COVID-19 and non-COVID-19 pneumonia on chest X-ray images by integrating CNN with sparse autoencoder and feed
       forward neural network. Comput Biol Med 2022;141:105134.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.CNNFeatures("efficientnet-b0").transform(images).shape
    (4, 1000)
    """

    name = "cnn"
    suits = ("dcv", "svm")

    backbones: StrPath | Sequence[StrPath] = ("inception-resnet-v2", "efficientnet-b0")
    _: KW_ONLY
    output: str = "logits"
    int8: bool = False
    mean: float | Sequence[float] | NDArray[Any] | None = None
    std: float | Sequence[float] | NDArray[Any] | None = None
    weights: Sequence[str] | None = None
    device: str = "cpu"

    def get_extractors(self) -> list[Feature]:
        return list(self._load_networks())

    def resolve_parameters(self) -> Self:
        networks = self._load_networks()
        return replace(
            super().resolve_parameters(),
            backbones=tuple(network.config.spec for network in networks),
            output=networks[0].config.output,
            weights=tuple(network.backbone.weights_hash for network in networks),
        )

    def _load_networks(self) -> list[NetworkFeatures]:
        """Validate the parameters, and return one extractor per backbone."""
        specs = _parse_backbones(self.backbones)
        mean, std = _validate_channel_values(self.mean, "mean"), _validate_channel_values(self.std, "std")
        output = validate_choice(self.output, "output", ("logits", "pooled"))
        configs = [BackboneConfig(spec, output, bool(self.int8), mean, std) for spec in specs]
        networks = [NetworkFeatures(config, align=self.align, size=load_backbone(config).shape) for config in configs]
        backbones = [network.backbone for network in networks]
        if self.weights is not None and not (
            len(self.weights) == len(backbones) and all(map(Backbone.matches_hash, backbones, self.weights))
        ):
            raise InputError(
                f"The weights of {', '.join(specs)} do not match the hashes recorded in this model or store. Set "
                "backbones to a directory with the original weights, or recreate the model or "
                "store."
            )
        return networks


def _parse_backbones(backbones: object) -> tuple[str, ...]:
    """Return the backbone specifications in a comma-separated string, a path, or an iterable of these."""
    if isinstance(backbones, str):
        items = re.split(r"\s*,\s*", backbones.strip())
    else:
        items = list(backbones) if np.iterable(backbones) else [backbones]
    specs = validate_names([os.fspath(item) if isinstance(item, os.PathLike) else item for item in items], "backbones")
    if not specs or not all(specs):
        raise ParameterError(
            "backbones must name at least one network, such as efficientnet-b0, and contain no "
            f"empty name, but is {backbones!r}."
        )
    return specs


def _validate_channel_values(value: Any, name: str) -> ChannelValues:
    """Return the `value` of the parameter `name` as a hashable number or tuple, or None."""
    if value is not None and (np.asarray(value).dtype.kind not in "iuf" or np.ndim(value) > 1):
        raise ParameterError(f"{name} must be a number, or one number per channel, not {value!r}.")
    return tuple(value) if np.ndim(value) else value


class NetworkFeatures(Feature):
    """The output of one network, computed at its input size."""

    config: BackboneConfig

    @cached_property
    def backbone(self) -> Backbone:
        return load_backbone(self.config)

    def feature_names(self) -> list[str]:
        name, _ = parse_backbone_spec(self.config.spec)
        prefix = os.path.basename(os.path.normpath(name))
        return [f"{prefix}_{index}" for index in range(self.backbone.n_features)]

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.backbone(image)

    @property
    def supports_gpu(self) -> bool:
        return self.backbone.timm_arguments is not None

    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        require_extra("deep", "timm", "Running a network on a GPU")
        from fastcxr.features.networks.torch_backend import run_backbone_on_gpu

        return run_backbone_on_gpu(self.backbone, stack)
