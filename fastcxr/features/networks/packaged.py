"""The networks that ship in the package. Each is one .npz file, written by scripts/chest_training/export.py.

layers                      JSON: the fields of each `Layer`
input_size                  the side length of the input
graph                       the same layers as an ONNX model without weights, with standardisation and pooling
NAME.weight, NAME.bias      the parameters of each convolution, and of the linear layer "head"
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fastcxr._utils.validation import validate_choice
from fastcxr.features.networks.layers import Layer, Operator, run_layers, standardize_image
from fastcxr.features.networks.sessions import create_session, get_load_lock
from fastcxr.kernels.device import DeviceArray

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from onnxruntime import InferenceSession

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
GRAPH_INPUT, FEATURE_MAP_OUTPUT, EMBEDDING_OUTPUT = "image", "feature_map", "embedding"


@dataclass(frozen=True, eq=False)
class PackagedNetwork:
    """A network from a float32 image of `input_size` pixels per side to a feature map. Its methods are thread-safe."""

    path: Path
    input_size: int
    layers: tuple[Layer, ...]
    graph: bytes = field(repr=False)
    parameters: Mapping[str, NDArray[np.float32]] = field(repr=False)
    head_weight: NDArray[np.float32] = field(repr=False)  # (outputs, channels), from the embedding to training logits
    head_bias: NDArray[np.float32] = field(repr=False)
    # By process ID: another thread may have held the session's allocator mutex at the time of a fork.
    _sessions: dict[int, InferenceSession | None] = field(default_factory=dict, init=False, repr=False)

    @property
    def channel_count(self) -> int:
        return int(self.head_weight.shape[1])

    def compute_embedding(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the spatial mean of the feature map of `image`."""
        if session := self.get_session():
            return _run_session(session, EMBEDDING_OUTPUT, image).ravel()
        return self.compute_stack_embeddings(image[None])[0]

    def compute_feature_map(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the feature map of `image`, of shape (channels, rows, columns)."""
        if session := self.get_session():
            return _run_session(session, FEATURE_MAP_OUTPUT, image)
        return self.compute_stack_feature_maps(image[None])[0]

    def compute_stack_embeddings(self, stack: DeviceArray) -> DeviceArray:
        """Return the embedding of each image in a NumPy or CuPy `stack`, without ONNX Runtime."""
        return self.compute_stack_feature_maps(stack).mean(axis=(2, 3))

    def compute_stack_feature_maps(self, stack: DeviceArray) -> DeviceArray:
        """Return the feature map of each image in a NumPy or CuPy `stack`, without ONNX Runtime."""
        return run_layers(self.layers, self.parameters, standardize_image(stack))

    def get_session(self) -> InferenceSession | None:
        """Return the session of this process, or None if ONNX Runtime cannot be imported."""
        process_id = os.getpid()
        if process_id not in self._sessions:
            with get_load_lock():
                if process_id not in self._sessions:
                    self._sessions[process_id] = self._create_session()
        return self._sessions[process_id]

    def _create_session(self) -> InferenceSession | None:
        try:
            return create_session(self.path, self.graph, self.parameters)
        except ImportError:
            return None


def _run_session(session: InferenceSession, output_name: str, image: NDArray[np.float32]) -> NDArray[np.float32]:
    [output] = session.run([output_name], {GRAPH_INPUT: image[None, None]})
    return np.asarray(output)[0]


def read_network(path: Path) -> PackagedNetwork:
    with np.load(path) as arrays:
        layers = tuple(
            Layer(**fields | {"operator": Operator(fields["operator"]), "inputs": tuple(fields["inputs"])})
            for fields in json.loads(arrays["layers"].tobytes())
        )
        return PackagedNetwork(
            path=path,
            input_size=int(arrays["input_size"]),
            layers=layers,
            graph=arrays["graph"].tobytes(),
            parameters={name: arrays[name].astype(np.float32) for layer in layers for name in layer.parameter_names},
            head_weight=arrays["head.weight"],
            head_bias=arrays["head.bias"],
        )


@cache
def list_network_names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in WEIGHTS_DIRECTORY.glob("*.npz")))


def load_packaged_network(name: str) -> PackagedNetwork:
    """Return the cached network `name`, or raise ParameterError if the package has no such weights."""
    return _read_cached_network(validate_choice(name, "weights", list_network_names()))


@cache
def _read_cached_network(name: str) -> PackagedNetwork:
    return read_network(WEIGHTS_DIRECTORY / f"{name}.npz")
