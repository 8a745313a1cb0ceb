"""Converts a PyTorch network to the file that `fastcxr.features.networks.packaged` reads."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

import fastcxr
from fastcxr.features.networks.layers import (
    BORDER_DIVISOR,
    DEVIATION_EPSILON,
    INPUT_NAME,
    MAX_STANDARD_SCORE,
    Layer,
    Operator,
    standardize_image,
)
from fastcxr.features.networks.packaged import EMBEDDING_OUTPUT, FEATURE_MAP_OUTPUT, GRAPH_INPUT, read_network

OPSET_VERSION, IR_VERSION = 17, 8
IDENTITY_OPERATIONS = ("contiguous", "clone", "dropout")  # in evaluation mode
MAX_ROUNDING_ERROR = 0.02  # of the feature map with float16 weights, relative to its norm
MAX_RUNNER_ERROR = 1e-4  # between ONNX Runtime and NumPy, which read the same weights


def export_network(network, directory, name, input_size=224):
    """Write `network` to `directory`/`name`.npz after checking it against PyTorch, and return the path.

    `network` maps standardised images of shape (1, 1, input_size, input_size) to a feature map, and has a linear layer
    `head`. It may contain convolutions, batch normalisation after them, ReLU, addition and nearest upsampling.
    """
    network = network.cpu().eval()
    layers, parameters = trace_layers(network, input_size)
    arrays = {key: array.astype(np.float16 if array.ndim > 1 else np.float32) for key, array in parameters.items()}
    arrays |= {f"head.{key}": tensor.numpy() for key, tensor in network.head.state_dict().items()}
    arrays["layers"] = np.frombuffer(json.dumps(list(map(asdict, layers))).encode(), np.uint8)
    arrays["graph"] = np.frombuffer(build_onnx_model(layers, parameters, input_size).SerializeToString(), np.uint8)

    path = Path(directory, f"{name}.npz")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        np.savez(temporary_path, input_size=input_size, **arrays)
        validate_export(network, read_network(temporary_path))
        return temporary_path.replace(path)


def trace_layers(network, input_size):
    """Return the layers of `network` and their float64 parameters, with batch normalisation folded in."""
    program = torch.export.export(network, (torch.zeros(1, 1, input_size, input_size),))
    signature, state = program.graph_signature, network.state_dict()
    state_keys = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
    layer_names = {signature.user_inputs[0]: INPUT_NAME}  # by the name of the traced node
    layers, parameters = [], {}

    def resolve_argument(value):
        if not isinstance(value, torch.fx.Node):
            return value
        return state[state_keys[value.name]].double().numpy() if value.name in state_keys else layer_names[value.name]

    for node in program.graph.nodes:
        if node.op != "call_function":
            continue
        operation = node.target.overloadpacket.__name__.rstrip("_")
        keywords = node.normalized_arguments(program.graph_module, normalize_to_only_use_kwargs=True).kwargs
        arguments = {key: resolve_argument(value) for key, value in keywords.items()}
        if operation == "batch_norm":
            if arguments["input"] + ".weight" not in parameters or len(node.args[0].users) > 1:
                raise ValueError(f"Cannot fold {node.name}: it must be the only consumer of a convolution.")
            fold_batch_norm(parameters, arguments)
        if operation in ("batch_norm", *IDENTITY_OPERATIONS):
            layer_names[node.name] = arguments["input"]
            continue
        layer = convert_operation(node.name, operation, arguments)
        if layer.parameter_names:
            weight, bias = arguments["weight"], arguments["bias"]
            parameters.update(
                zip(layer.parameter_names, (weight, np.zeros(len(weight)) if bias is None else bias), strict=True)
            )
        layers.append(layer)
        layer_names[node.name] = layer.name
    return layers, parameters


def convert_operation(name, operation, arguments):
    """Return the `Layer` for an ATen `operation`. `validate_export` detects the arguments that it cannot represent."""
    inputs = (arguments["input"],)
    if operation == "conv2d":
        operator = Operator.CONVOLUTION if arguments["groups"] == 1 else Operator.DEPTHWISE_CONVOLUTION
        return Layer(name, operator, inputs, arguments["stride"][0], arguments["padding"][0])
    if operation == "relu":
        return Layer(name, Operator.RELU, inputs)
    if operation == "add":
        return Layer(name, Operator.ADD, (*inputs, arguments["other"]))
    if operation == "upsample_nearest2d":
        return Layer(name, Operator.UPSAMPLE, inputs, int(arguments["scale_factors"][0]))
    raise ValueError(f"Cannot export the operation {operation}. Supported operators: {', '.join(Operator)}.")


def fold_batch_norm(parameters, arguments):
    weight_name, bias_name = (f"{arguments['input']}.{suffix}" for suffix in ("weight", "bias"))
    scale = arguments["weight"] / np.sqrt(arguments["running_var"] + arguments["eps"])
    parameters[weight_name] = parameters[weight_name] * scale[:, None, None, None]
    parameters[bias_name] = (parameters[bias_name] - arguments["running_mean"]) * scale + arguments["bias"]


def build_onnx_model(layers, parameters, input_size):
    """Return the model without weights. It includes standardisation and pooling, so that they run without the GIL."""
    nodes = build_standardization_nodes(input_size)
    for layer in layers:
        nodes += build_layer_nodes(layer, parameters)
    nodes[-1].output[0] = FEATURE_MAP_OUTPUT
    nodes.append(helper.make_node("GlobalAveragePool", [FEATURE_MAP_OUTPUT], [EMBEDDING_OUTPUT]))
    inputs = [helper.make_tensor_value_info(GRAPH_INPUT, TensorProto.FLOAT, (1, 1, input_size, input_size))]
    outputs = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (FEATURE_MAP_OUTPUT, EMBEDDING_OUTPUT)
    ]
    initializers = [
        TensorProto(
            name=name,
            dims=array.shape,
            data_type=TensorProto.FLOAT,
            data_location=TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key="location", value=name)],
        )
        for name, array in parameters.items()
    ]
    graph = helper.make_graph(nodes, "network", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET_VERSION)], ir_version=IR_VERSION)


def build_constant_node(name, value, dtype):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, dtype)))


def build_standardization_nodes(input_size):
    """Return the nodes that compute `standardize_image`."""
    border = input_size // BORDER_DIVISOR
    return [
        build_constant_node("starts", [border, border], np.int64),
        build_constant_node("ends", [-border, -border], np.int64),
        build_constant_node("axes", [2, 3], np.int64),
        build_constant_node("epsilon", DEVIATION_EPSILON, np.float32),
        build_constant_node("min_score", -MAX_STANDARD_SCORE, np.float32),
        build_constant_node("max_score", MAX_STANDARD_SCORE, np.float32),
        helper.make_node("Slice", [GRAPH_INPUT, "starts", "ends", "axes"], ["center"]),
        helper.make_node("ReduceMean", ["center"], ["mean"], axes=[2, 3]),
        helper.make_node("Sub", ["center", "mean"], ["residuals"]),
        helper.make_node("Mul", ["residuals", "residuals"], ["squares"]),
        helper.make_node("ReduceMean", ["squares"], ["variance"], axes=[2, 3]),
        helper.make_node("Sqrt", ["variance"], ["deviation"]),
        helper.make_node("Add", ["deviation", "epsilon"], ["divisor"]),
        helper.make_node("Sub", [GRAPH_INPUT, "mean"], ["centered"]),
        helper.make_node("Div", ["centered", "divisor"], ["scores"]),
        helper.make_node("Clip", ["scores", "min_score", "max_score"], [INPUT_NAME]),
    ]


def build_layer_nodes(layer, parameters):
    inputs, outputs = [*layer.inputs, *layer.parameter_names], [layer.name]
    if layer.operator is Operator.UPSAMPLE:
        scales = build_constant_node(f"{layer.name}.scales", [1, 1, layer.stride, layer.stride], np.float32)
        # ONNX Runtime's blocked-layout kernel supports only these modes.
        modes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return [scales, helper.make_node("Resize", [*inputs, "", *scales.output], outputs, **modes)]
    if not layer.parameter_names:
        return [helper.make_node({Operator.RELU: "Relu", Operator.ADD: "Add"}[layer.operator], inputs, outputs)]
    weight = parameters[layer.parameter_names[0]]
    group_count = len(weight) if layer.operator is Operator.DEPTHWISE_CONVOLUTION else 1
    strides, pads = [layer.stride] * 2, [layer.padding] * 4
    return [helper.make_node("Conv", inputs, outputs, group=group_count, strides=strides, pads=pads)]


def validate_export(network, exported):
    """Raise ValueError unless both runners of `exported` reproduce the feature maps of `network` on phantoms."""
    phantoms = [fastcxr.draw_phantom(patient, opacity=patient % 2) for patient in range(4)]
    stack = fastcxr.kernels.resize(np.stack(phantoms), exported.input_size, stretch=True)
    with torch.no_grad():
        torch_maps = network(torch.from_numpy(standardize_image(stack))[:, None]).numpy()
    onnx_maps = np.stack([exported.compute_feature_map(image) for image in stack])
    comparisons = {
        "PyTorch": (torch_maps, MAX_ROUNDING_ERROR),
        "NumPy": (exported.compute_stack_feature_maps(stack), MAX_RUNNER_ERROR),
    }
    for runner_name, (expected, max_error) in comparisons.items():
        error = np.linalg.norm(onnx_maps - expected) / np.linalg.norm(expected)
        print(f"Relative error of ONNX Runtime against {runner_name}: {error:.1e}")
        if not error <= max_error:
            raise ValueError(f"The relative error against {runner_name} is {error:.1e}, above the limit {max_error}.")
