"""The weights hash of an ONNX model covers its external data files."""

import hashlib
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastcxr
from fastcxr import CNNFeatures
from fastcxr.exceptions import InputError

pytestmark = pytest.mark.extras

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

IMAGES = [fastcxr.draw_phantom(0, size=64)]


def export_network(path, as_attribute=False, external=True):
    helper = onnx.helper
    weights = np.random.default_rng(0).normal(size=(4, 1, 5, 5)).astype(np.float32)
    kernel = onnx.numpy_helper.from_array(weights, "kernel")
    constants = [helper.make_node("Constant", [], ["kernel"], value=kernel)] if as_attribute else []
    graph = helper.make_graph(
        [*constants, helper.make_node("Conv", ["image", "kernel"], ["output"])],
        "network",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 32, 32])],
        [helper.make_tensor_value_info("output", onnx.TensorProto.FLOAT, [1, 4, 28, 28])],
        [] if as_attribute else [kernel],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save_model(model, path, save_as_external_data=external, **options)
    return str(path)


def negate_weights(path):
    """Replace the file, keeping its size and modification time."""
    stat, replacement = path.stat(), path.with_suffix(".new")
    (-np.fromfile(path, np.float32)).tofile(replacement)
    os.utime(replacement, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    replacement.replace(path)


@pytest.mark.parametrize("as_attribute", [False, True])
def test_load_model_rejects_changed_external_weights(tmp_path, as_attribute):
    network = export_network(tmp_path / "network.onnx", as_attribute)
    expected = CNNFeatures(network).transform(IMAGES)
    fastcxr.save_model(CNNFeatures(network), tmp_path / "model")
    assert_array_equal(fastcxr.load_model(tmp_path / "model").transform(IMAGES), expected)
    negate_weights(tmp_path / "weights.bin")
    assert_array_equal(CNNFeatures(network).transform(IMAGES), -expected)
    with pytest.raises(InputError):
        fastcxr.load_model(tmp_path / "model").transform(IMAGES)


def test_transform_names_missing_external_weights(tmp_path):
    network = export_network(tmp_path / "network.onnx")
    CNNFeatures(network).transform(IMAGES)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(InputError, match=r"weights\.bin"):
        CNNFeatures(network).transform(IMAGES)


def test_resolve_parameters_keeps_file_hash_of_self_contained_network(tmp_path):
    network = export_network(path := tmp_path / "network.onnx", external=False)
    assert CNNFeatures(network).resolve_parameters().weights == (hashlib.sha256(path.read_bytes()).hexdigest(),)


def test_transform_warns_about_released_hash_without_external_weights(tmp_path, caplog):
    network = export_network(path := tmp_path / "network.onnx")
    transformer = CNNFeatures(network, weights=[hashlib.sha256(path.read_bytes()).hexdigest()])
    assert_array_equal(transformer.transform(IMAGES), CNNFeatures(network).transform(IMAGES))
    assert [record.levelname for record in caplog.records].count("WARNING") == 1
