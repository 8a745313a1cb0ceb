"""Exports a timm model to ONNX. This module runs in a subprocess, so that the parent never imports PyTorch."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray

from fastcxr import kernels
from fastcxr.exceptions import InputError
from fastcxr.features.networks.sessions import import_onnxruntime
from fastcxr.features.networks.torch_backend import load_timm_model
from fastcxr.io.output import replace_atomically
from fastcxr.phantoms import draw_phantom

onnxruntime = import_onnxruntime()

_TOLERANCE = 1e-3  # relative to the largest output
_CALIBRATION_IMAGE_COUNT = 24
_VALIDATION_IMAGE_COUNT = 8
_MIN_CORRELATION = 0.98  # between int8 and float32 outputs: Inception-ResNet-v2 has 0.99, EfficientNet-B0 0.73


def main(json_arguments: str) -> None:
    try:
        export_model(**json.loads(json_arguments))
    except Exception as error:  # the parent process reports the last line of stderr
        single_line_message = " ".join(str(error).split())
        sys.exit(f"{type(error).__name__}: {single_line_message[:200].rstrip('.')}.")


def export_model(source: str, size: int | None, output: str, int8: bool, path: str) -> None:
    """Export the timm model `source` to the ONNX file `path`, after verifying its output against PyTorch."""
    model, config, weights_hash = load_timm_model(source, size, output)
    shape = (size, size) if size else tuple(config["input_size"][1:])
    mean, std = (np.array(config[name], dtype=np.float32)[:, None, None] for name in ("mean", "std"))

    def make_input(seed: int) -> NDArray[np.float32]:
        image = kernels.resize(draw_phantom(seed, opacity=seed % 3, size=512), shape, stretch=True)
        return ((image - mean) / std)[None]

    with tempfile.TemporaryDirectory() as directory, torch.no_grad():
        export_path = Path(directory, "exported.onnx")
        trace_inputs = (torch.from_numpy(make_input(0)),)
        torch.onnx.export(model, trace_inputs, export_path, input_names=["image"], external_data=False)

        expected = model(torch.from_numpy(make_input(1))).numpy()
        error = np.abs(_run_model(export_path, [make_input(1)]) - expected).max()
        max_error = _TOLERANCE * np.abs(expected).max()
        if not error <= max_error:
            raise InputError(f"The ONNX output differs from PyTorch's by {error:g}, above the limit of {max_error:g}.")

        input_count = _CALIBRATION_IMAGE_COUNT + _VALIDATION_IMAGE_COUNT
        is_quantized = int8 and _quantize_model(export_path, [make_input(seed) for seed in range(input_count)])
        metadata = {
            "mean": json.dumps(list(config["mean"])),
            "std": json.dumps(list(config["std"])),
            "weights": weights_hash,
            "int8": json.dumps(is_quantized),
        }
        onnx_model = onnx.load(export_path)
        onnx.helper.set_model_props(onnx_model, metadata)
        with replace_atomically(path) as temporary_path:
            temporary_path.write_bytes(onnx_model.SerializeToString())


def _run_model(path: Path, inputs: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"image": image})[0] for image in inputs])


def _quantize_model(path: Path, inputs: list[NDArray[np.float32]]) -> bool:
    """Replace the model at `path` by an int8 version if it reaches `_MIN_CORRELATION`, and return whether it did.

    Activation ranges are calibrated on phantoms, not the user's images, so that features depend on one image only.
    """
    from onnxruntime import quantization

    calibration_inputs, validation_inputs = inputs[:_CALIBRATION_IMAGE_COUNT], inputs[_CALIBRATION_IMAGE_COUNT:]
    quantized_path = path.with_stem("int8")

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return {"image": calibration_inputs.pop()} if calibration_inputs else None

    quantization.quantize_static(
        path,
        quantized_path,
        CalibrationReader(),
        per_channel=True,
        reduce_range=True,  # 7-bit weights cannot saturate the 16-bit sums of processors without VNNI
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    float_outputs = _run_model(path, validation_inputs).ravel()
    quantized_outputs = _run_model(quantized_path, validation_inputs).ravel()
    is_accurate = bool(np.corrcoef(float_outputs, quantized_outputs)[0, 1] >= _MIN_CORRELATION)
    if is_accurate:
        quantized_path.replace(path)
    return is_accurate
