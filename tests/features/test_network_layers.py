"""The array runner and the packaged ONNX graph, against the definitions in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from sample_data import load_xray

from fastcxr import kernels
from fastcxr.features.networks.layers import INPUT_NAME, Layer, Operator, run_layers, standardize_image
from fastcxr.features.networks.packaged import load_packaged_network


def run_reference_layers(layers, parameters, image):
    activations = {INPUT_NAME: image[None].astype(np.float64)}
    for layer in layers:
        values, *other_inputs = (activations[name] for name in layer.inputs)
        if layer.operator is Operator.RELU:
            output = values.clip(min=0)
        elif layer.operator is Operator.ADD:
            output = values + other_inputs[0]
        elif layer.operator is Operator.UPSAMPLE:
            output = values.repeat(layer.stride, axis=1).repeat(layer.stride, axis=2)
        else:
            weight, bias = (parameters[name].astype(np.float64) for name in layer.parameter_names)
            padded = np.pad(values, [(0, 0), *[(layer.padding, layer.padding)] * 2])
            windows = sliding_window_view(padded, weight.shape[2:], axis=(1, 2))[:, :: layer.stride, :: layer.stride]
            if layer.operator is Operator.CONVOLUTION:
                output = np.tensordot(weight, windows, axes=([1, 2, 3], [0, 3, 4]))
            else:
                output = np.einsum("cij,cyxij->cyx", weight[:, 0], windows)
            output += bias[:, None, None]
        activations[layer.name] = output
    return output


def standardize_reference(image):
    border = len(image) // 8
    center = image[border:-border, border:-border].astype(np.float64)
    return np.clip((image - center.mean()) / (center.std() + 1e-6), -10, 10)


def assert_close_to_reference(actual, expected):
    assert actual.dtype == np.float32
    assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def make_small_network(rng, kernel_size, stride, padding):
    layers = [
        Layer("stem", Operator.CONVOLUTION, (INPUT_NAME,), 1, 1),
        Layer("dense", Operator.CONVOLUTION, ("stem",), stride, padding),
        Layer("relu", Operator.RELU, ("dense",)),
        Layer("depthwise", Operator.DEPTHWISE_CONVOLUTION, ("stem",), stride, padding),
        Layer("sum", Operator.ADD, ("relu", "depthwise")),
        Layer("upsampled", Operator.UPSAMPLE, ("sum",), 3),
    ]
    kernel_shape = (kernel_size, kernel_size)
    shapes = {"stem": (7, 1, 3, 3), "dense": (7, 7, *kernel_shape), "depthwise": (7, 1, *kernel_shape)}
    parameters = {f"{name}.weight": rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return layers, parameters | {f"{name}.bias": rng.standard_normal(7, np.float32) for name in shapes}


each_geometry = pytest.mark.parametrize("geometry", [(1, 1, 0), (1, 2, 0), (3, 2, 1), (3, 1, 0), (5, 2, 2)], ids=str)


@each_geometry
@pytest.mark.usefixtures("every_isa")
def test_run_layers_matches_reference(rng, geometry):
    network, stack = make_small_network(rng, *geometry), rng.standard_normal((3, 11, 14), np.float32)
    expected = np.stack([run_reference_layers(*network, image) for image in stack])
    assert_close_to_reference(run_layers(*network, stack), expected)


@each_geometry
def test_run_layers_matches_reference_on_gpu(rng, geometry, cupy):
    network, stack = make_small_network(rng, *geometry), rng.standard_normal((3, 11, 14), np.float32)
    expected = np.stack([run_reference_layers(*network, image) for image in stack])
    assert_close_to_reference(run_layers(*network, cupy.asarray(stack)).get(), expected)


def test_standardize_image_matches_reference_and_clips_outliers(rng):
    stack = rng.random((2, 40, 40), np.float32)
    stack[1, 0, :2] = -100, 100
    assert_close_to_reference(standardize_image(stack), np.stack(list(map(standardize_reference, stack))))
    assert standardize_image(stack[1])[0, :2].tolist() == [-10, 10]


@pytest.mark.compatibility
def test_packaged_network_matches_reference_in_both_runners():
    pytest.importorskip("onnxruntime")
    network = load_packaged_network("chest-1")
    image = kernels.resize(load_xray(), network.input_size, stretch=True)
    image[:4, :4] = 50  # clipped
    expected = run_reference_layers(network.layers, network.parameters, standardize_reference(image))
    assert network.get_session() is not None
    assert_close_to_reference(network.compute_feature_map(image), expected)
    assert_close_to_reference(network.compute_embedding(image), expected.mean(axis=(1, 2)))
    assert_close_to_reference(network.compute_stack_feature_maps(image[None])[0], expected)
