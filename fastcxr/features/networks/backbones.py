"""Pretrained networks as ONNX sessions. A timm model is exported once, checked against PyTorch, and cached."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastcxr._utils.messages import format_message, log, mark_public, require_extra
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.networks.onnx_files import compute_onnx_hashes, get_onnx_cache_key
from fastcxr.features.networks.sessions import create_session, get_load_lock
from fastcxr.io import filesystem

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession

SHORT_NAMES = {
    "xception": "legacy_xception.tf_in1k",
    "inception-resnet-v2": "inception_resnet_v2.tf_in1k",
    "efficientnet-b0": "efficientnet_b0.ra_in1k",
    "resnet-101": "resnet101.a1h_in1k",
    "darknet-53": "darknet53.c2ns_in1k",
    "dinov2-small": "vit_small_patch14_dinov2.lvd142m",
    "convnext-tiny": "convnext_tiny.in12k_ft_in1k",
}
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_DEFAULT_INPUT_SIZE = 224
_EXPORT_VERSION = 1

ChannelValues = float | tuple[float, ...] | None  # one value for all channels, one per channel, or the default


class BackboneUnavailableError(InputError):
    """The weights of a network cannot be found, downloaded or exported."""


class BackboneConfig(NamedTuple):
    """The validated `CNNFeatures` parameters for one network."""

    spec: str  # a short name, timm name, directory or ONNX file, with an optional suffix "@SIZE"
    output: str
    int8: bool
    mean: ChannelValues = None
    std: ChannelValues = None


class _InputLayout(NamedTuple):
    shape: tuple[int, int]
    channel_count: int
    channels_last: bool


@dataclass(frozen=True, eq=False)
class Backbone:
    """An ONNX Runtime session with its input normalisation. Calling it returns the features of one prepared image."""

    session: InferenceSession
    shape: tuple[int, int]
    mean: NDArray[np.float32]  # per channel, shaped to broadcast over one input
    std: NDArray[np.float32]
    channels_last: bool
    weights_hash: str  # independent of the export options
    timm_arguments: tuple[str, int | None, str] | None  # for `load_timm_model`, if PyTorch gives the same values
    graph_hash: str = ""  # of a user's .onnx file without its external data, which is all that version 0.2.0 recorded

    def matches_hash(self, expected_hash: str) -> bool:
        """Return whether a model or store that recorded `expected_hash` may use this network."""
        if expected_hash != self.weights_hash and expected_hash == self.graph_hash:
            _warn_unverified_weights(expected_hash)
            return True
        return expected_hash == self.weights_hash

    @cached_property
    def n_features(self) -> int:
        return len(self(np.zeros(self.shape, dtype=np.float32)))

    def __call__(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        channels = image[..., None] if self.channels_last else image[None]
        normalized = (channels - self.mean) / self.std
        outputs = self.session.run(None, {self.session.get_inputs()[0].name: normalized[None]})
        features = np.asarray(outputs[0])[0]
        spatial_axes = (0, 1) if self.channels_last else (1, 2)
        return features.mean(axis=spatial_axes) if features.ndim == 3 else features.ravel()


@cache
def _warn_unverified_weights(graph_hash: str) -> None:
    log.warning(
        format_message(
            "The recorded hash {} covers the ONNX graph but not its external weights, so a change to them cannot be "
            "detected. Save or train the model again to record all weights.",
            mark_public(graph_hash[:12]),
        )
    )


def parse_backbone_spec(spec: str) -> tuple[str, int | None]:
    """Split a `spec` such as "name@384" into the name and the input size, which is None without a suffix."""
    name, _, size = spec.rpartition("@")
    return (name, int(size)) if name and size.isdecimal() else (spec, None)


def load_backbone(config: BackboneConfig) -> Backbone:
    """Return the cached, single-threaded `Backbone` for `config`. It is reloaded if its files have changed."""
    require_extra("deep", "onnxruntime", "A pretrained network")
    name, _ = parse_backbone_spec(config.spec)
    files = sorted(Path(name).iterdir()) if os.path.isdir(name) else [name]
    is_onnx_file = name.lower().endswith(".onnx") and os.path.isfile(name)
    with get_load_lock():
        file_stats = get_onnx_cache_key(Path(name)) if is_onnx_file else " ".join(map(filesystem.get_file_stat, files))
        return _load_cached_backbone(config, file_stats)


def get_cache_directory() -> Path:
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fastcxr")
    return Path(os.environ.get("FASTCXR_CACHE") or default_directory)


@lru_cache(maxsize=8)
def _load_cached_backbone(config: BackboneConfig, file_stats: str) -> Backbone:
    """Create the `Backbone` for `config`. `file_stats` is part of the cache key."""
    name, size = parse_backbone_spec(config.spec)
    is_onnx = name.lower().endswith(".onnx")
    if is_onnx and not os.path.isfile(name):
        raise BackboneUnavailableError(f"The ONNX file {name} does not exist. Correct its path in backbones.")
    if is_onnx and config.int8:
        raise ParameterError(f"int8=True applies only to timm models. Quantise {name} with ONNX Runtime's tools.")
    path = Path(name) if is_onnx else _export_to_cache(name, size, config.output, config.int8, file_stats)
    session = create_session(path)
    metadata = session.get_modelmeta().custom_metadata_map
    is_quantized = config.int8 and json.loads(metadata["int8"])
    if config.int8 and not is_quantized:
        log.info(format_message("Using float32 for {}: its int8 outputs correlate poorly with float32 outputs.", name))

    layout = _read_input_layout(session, path, size)
    graph_hash, weights_hash = compute_onnx_hashes(path) if is_onnx else ("", metadata["weights"])
    default_mean, default_std = (_IMAGENET_MEAN, _IMAGENET_STD) if layout.channel_count == 3 else (0, 1)
    mean = _select_channel_values("mean", config.mean, metadata, is_onnx)
    std = _select_channel_values("std", config.std, metadata, is_onnx)
    return Backbone(
        session=session,
        shape=layout.shape,
        mean=_broadcast_channel_values("mean", default_mean if mean is None else mean, layout, path),
        std=_broadcast_channel_values("std", default_std if std is None else std, layout, path),
        channels_last=layout.channels_last,
        weights_hash=weights_hash,
        timm_arguments=None if is_onnx or is_quantized else (_resolve_timm_source(name), size, config.output),
        graph_hash=graph_hash,
    )


def _read_input_layout(session: InferenceSession, path: Path, size: int | None) -> _InputLayout:
    """Validate the input of `session`, and return its layout. `size` is the length of any dynamic spatial axis."""
    inputs = session.get_inputs()
    dimensions = inputs[0].shape
    is_single_image_input = len(inputs) == 1 and len(dimensions) == 4 and inputs[0].type == "tensor(float)"
    if not (is_single_image_input and {1, 3} & set(dimensions[1::2])):
        raise InputError(
            f"The network {path} must have one float input of shape (batch, 1 or 3, rows, columns), not {dimensions}."
        )
    channels_last = dimensions[1] not in (1, 3)
    channel_count = dimensions[3] if channels_last else dimensions[1]
    spatial_dimensions = dimensions[1:3] if channels_last else dimensions[2:]
    height, width = (
        length if isinstance(length, int) else size or _DEFAULT_INPUT_SIZE for length in spatial_dimensions
    )
    if size and (height, width) != (size, size):
        raise ParameterError(
            f"The network {path} has a fixed input size of {height} × {width} pixels. Remove the suffix @{size}."
        )
    return _InputLayout((height, width), channel_count, channels_last)


def _select_channel_values(
    name: str, explicit_values: ChannelValues, metadata: Mapping[str, str], is_onnx: bool
) -> ChannelValues:
    """Return the values of `name` from `metadata`. `explicit_values` overrides them only for a user's ONNX file."""
    is_overridden = is_onnx and explicit_values is not None
    return json.loads(metadata[name]) if name in metadata and not is_overridden else explicit_values


def _broadcast_channel_values(
    name: str, values: float | tuple[float, ...], layout: _InputLayout, path: Path
) -> NDArray[np.float32]:
    """Return `values` with one element per channel, shaped to broadcast over one input of `layout`."""
    if np.size(values) not in (1, layout.channel_count):
        raise ParameterError(
            f"{name} has {np.size(values)} values, but {path} has {layout.channel_count} channels. Pass one value, or "
            "one per channel."
        )
    array = np.broadcast_to(np.asarray(values, dtype=np.float32), layout.channel_count)
    return array if layout.channels_last else array[:, None, None]


def _resolve_timm_source(name: str) -> str:
    return f"local-dir:{os.path.abspath(name)}" if os.path.isdir(name) else SHORT_NAMES.get(name.lower(), name)


def _export_to_cache(name: str, size: int | None, output: str, int8: bool, file_stats: str) -> Path:
    """Return the path of the cached ONNX export of the timm model `name`, exporting it first if necessary."""
    source = _resolve_timm_source(name)
    cache_key = hashlib.sha256(repr((_EXPORT_VERSION, source, size, output, int8, file_stats)).encode()).hexdigest()
    path = get_cache_directory() / f"{cache_key[:24]}.onnx"
    if path.exists():
        return path
    require_extra("deep", "timm", "Exporting a network")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(
            f"Cannot create the cache directory {path.parent}. Set FASTCXR_CACHE to a writable directory."
        ) from error
    log.info(format_message("Exporting {} to ONNX. The result is cached for later runs.", name))

    # Export in a subprocess, so that this process never holds PyTorch's memory and thread pools.
    arguments = {"source": source, "size": size, "output": output, "int8": int8, "path": str(path)}
    module = "fastcxr.features.networks.onnx_export"
    program = f"import sys; sys.path[:] = sys.argv[2:]; from {module} import main; main(sys.argv[1])"
    # PyTorch's exporter prints symbols that a Windows code page lacks.
    command = [sys.executable, "-X", "utf8", "-c", program, json.dumps(arguments), *sys.path]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    if process.returncode:
        cause = (process.stderr.strip().splitlines() or [f"exit status {process.returncode}."])[-1]
        repository = source if ":" not in source else "NAME"
        raise BackboneUnavailableError(
            f"Cannot download or export the network {name!r}: {cause} To supply it manually, save config.json and "
            f"model.safetensors from huggingface.co/timm/{repository} in a directory, and set "
            "backbones to that directory."
        )
    return path
