"""The layers of a plain convolutional network, and their evaluation with NumPy or CuPy array operations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

import numpy as np

from fastcxr.kernels import project
from fastcxr.kernels.device import DeviceArray, get_namespace, is_on_gpu, to_same_device

if TYPE_CHECKING:
    from numpy.typing import NDArray

INPUT_NAME = "standardized"
BORDER_DIVISOR = 8  # the statistics of an image exclude this fraction of its side length at each edge
DEVIATION_EPSILON = 1e-6
# Anatomy lies well within this limit. It bounds the effect of a bright marker next to a low-contrast centre.
MAX_STANDARD_SCORE = 10.0


class Operator(StrEnum):
    CONVOLUTION = "convolution"
    DEPTHWISE_CONVOLUTION = "depthwise_convolution"
    RELU = "relu"
    ADD = "add"
    UPSAMPLE = "upsample"  # nearest neighbour


@dataclass(frozen=True)
class Layer:
    """One operation. The weight of a convolution has shape (outputs, inputs or 1 if depthwise, rows, columns)."""

    name: str
    operator: Operator
    inputs: tuple[str, ...]  # names of earlier layers, or INPUT_NAME
    stride: int = 1  # of a convolution, or the scale factor of an upsampling
    padding: int = 0

    @property
    def parameter_names(self) -> tuple[str, ...]:
        is_convolution = self.operator in (Operator.CONVOLUTION, Operator.DEPTHWISE_CONVOLUTION)
        return (f"{self.name}.weight", f"{self.name}.bias") if is_convolution else ()


def standardize_image(image: DeviceArray) -> DeviceArray:
    """Scale a square float32 `image`, or each of a stack, to zero mean and unit variance in its central region."""
    xp = get_namespace(image)
    border = image.shape[-1] // BORDER_DIVISOR
    center = (..., slice(border, -border), slice(border, -border))
    centered = image - image[center].mean(axis=(-2, -1), keepdims=True)
    deviation = xp.sqrt((centered[center] * centered[center]).mean(axis=(-2, -1), keepdims=True))
    return xp.clip(centered / (deviation + DEVIATION_EPSILON), -MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


def run_layers(
    layers: Sequence[Layer], parameters: Mapping[str, NDArray[np.float32]], stack: DeviceArray
) -> DeviceArray:
    """Return the last layer's output, of shape (images, channels, rows, columns), on the device of `stack`."""
    last_consumers = {name: layer.name for layer in layers for name in layer.inputs}
    activations = {INPUT_NAME: stack[..., None]}  # channels last, which gives elementwise operations long inner loops
    for layer in layers:
        arguments = [activations[name] for name in layer.inputs]
        arguments += [to_same_device(stack, parameters[name]) for name in layer.parameter_names]
        activations = {name: value for name, value in activations.items() if last_consumers.get(name) != layer.name}
        activations[layer.name] = _run_layer(layer, *arguments)
    return activations[layers[-1].name].transpose(0, 3, 1, 2)


def _run_layer(layer: Layer, values: DeviceArray, *operands: DeviceArray) -> DeviceArray:
    match layer.operator:
        case Operator.CONVOLUTION:
            return _convolve(layer, values, *operands)
        case Operator.DEPTHWISE_CONVOLUTION:
            return _convolve_depthwise(layer, values, *operands)
        case Operator.RELU:
            return get_namespace(values).maximum(values, 0)
        case Operator.ADD:
            return values + operands[0]
        case Operator.UPSAMPLE:
            return _upsample(values, layer.stride)


def _convolve(layer: Layer, values: DeviceArray, weight: DeviceArray, bias: DeviceArray) -> DeviceArray:
    shifted_views = _get_shifted_views(layer, values, weight.shape[-1])
    patches = get_namespace(values).concatenate(shifted_views, axis=-1) if len(shifted_views) > 1 else shifted_views[0]
    patch_matrix = patches.reshape(-1, patches.shape[-1])
    filter_matrix = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
    # The caller parallelises over images, so the threads of the host's BLAS would oversubscribe the CPUs.
    output = patch_matrix @ filter_matrix.T if is_on_gpu(values) else project(patch_matrix, filter_matrix, n_threads=1)
    output += bias
    return output.reshape(*patches.shape[:-1], len(weight))


def _convolve_depthwise(layer: Layer, values: DeviceArray, weight: DeviceArray, bias: DeviceArray) -> DeviceArray:
    shifted_views = _get_shifted_views(layer, values, weight.shape[-1])
    element_weights = weight.reshape(len(weight), -1).T.copy()
    output = shifted_views[0] * element_weights[0] + bias
    for index in range(1, len(shifted_views)):
        output += shifted_views[index] * element_weights[index]
    return output


def _get_shifted_views(layer: Layer, values: DeviceArray, kernel_size: int) -> list[DeviceArray]:
    """Return the input of each kernel element at every output position, in row-major order of the kernel."""
    image_count, height, width, channel_count = values.shape
    padding = layer.padding
    if padding:
        padded_shape = (image_count, height + 2 * padding, width + 2 * padding, channel_count)
        padded = get_namespace(values).zeros(padded_shape, values.dtype)
        padded[:, padding:-padding, padding:-padding] = values
        values = padded
    row_span, column_span = (length - kernel_size + 1 for length in values.shape[1:3])
    return [
        values[:, row : row + row_span : layer.stride, column : column + column_span : layer.stride]
        for row, column in np.ndindex(kernel_size, kernel_size)
    ]


def _upsample(values: DeviceArray, factor: int) -> DeviceArray:
    image_count, height, width, channel_count = values.shape
    output = get_namespace(values).empty((image_count, height, factor, width, factor, channel_count), values.dtype)
    output[...] = values[:, :, None, :, None]
    return output.reshape(image_count, height * factor, width * factor, channel_count)
