"""Generates a small ONNX network, for tests of the code around a network. It needs no PyTorch, download or export."""

import numpy as np

_FILTER_COUNT = 8
FEATURE_COUNT = _FILTER_COUNT * 4 * 4


def write_convolution_network(path):
    """Write a network of random filters, from a 32 × 32 image to `FEATURE_COUNT` features, and return `path`."""
    import onnx
    from onnx import helper

    weights = np.random.default_rng(0).normal(0, 0.1, (_FILTER_COUNT, 1, 8, 8)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["image", "weights"], ["maps"], strides=[8, 8]),
            helper.make_node("Flatten", ["maps"], ["features"]),
        ],
        "convolution",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 1, 32, 32])],
        [helper.make_tensor_value_info("features", onnx.TensorProto.FLOAT, [1, FEATURE_COUNT])],
        [onnx.numpy_helper.from_array(weights, "weights")],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path
