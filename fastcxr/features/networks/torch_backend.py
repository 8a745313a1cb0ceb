"""Loads timm models in PyTorch, for ONNX export and for GPU inference.

The GPU uses PyTorch because ONNX Runtime's CUDA build installs into the same directory as its CPU build, and would
overwrite it. Export already requires PyTorch.
"""

import hashlib
from functools import lru_cache
from typing import Any

import timm
import torch

from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import InputError
from fastcxr.features.networks.backbones import Backbone
from fastcxr.kernels.device import DeviceArray, compute_batch_size, load_cupy

_ACTIVATION_BYTES_PER_PIXEL = 2000  # an upper estimate


def load_timm_model(source: str, size: int | None, output: str) -> tuple[torch.nn.Module, dict[str, Any], str]:
    """Return the timm model `source`, its configuration, and the SHA-256 hash of its published weights."""
    model = timm.create_model(source, pretrained=True)
    config: Any = model.pretrained_cfg
    digest = hashlib.sha256()
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.numpy().tobytes())
    if size and config.get("fixed_input_size"):
        model = timm.create_model(source, pretrained=True, img_size=size)
    if output == "pooled":
        model.reset_classifier(0)
    return model.eval(), config, digest.hexdigest()


def run_backbone_on_gpu(backbone: Backbone, stack: DeviceArray) -> DeviceArray:
    """Return the features of a CuPy `stack` of prepared images, computed on the GPU that holds it."""
    if not torch.cuda.device_count():
        raise InputError(
            f"PyTorch {torch.__version__} detects no CUDA device. Install a build for your CUDA version, or use "
            f"{format_parameter('device', 'cpu')}."
        )
    images = torch.from_dlpack(stack)
    model, batch_size = _load_model_on_device(backbone, images.device)
    mean, std = (torch.tensor(values, device=images.device) for values in (backbone.mean, backbone.std))
    # cuDNN defaults to TF32, whose 10-bit mantissa would make the features differ from those of the CPU.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        outputs = [model((batch[:, None] - mean) / std) for batch in images.split(batch_size)]
        features = torch.cat([output.mean((2, 3)) if output.ndim == 4 else output.flatten(1) for output in outputs])
    return load_cupy().from_dlpack(features)


@lru_cache(maxsize=8)
def _load_model_on_device(backbone: Backbone, device: torch.device) -> tuple[torch.nn.Module, int]:
    """Return the PyTorch model of `backbone` on `device`, and the batch size that fits its free memory."""
    assert backbone.timm_arguments
    model, _, weights_hash = load_timm_model(*backbone.timm_arguments)
    if weights_hash != backbone.weights_hash:
        raise InputError(
            f"The weights of {backbone.timm_arguments[0]} have changed since their ONNX export. Use "
            f"{format_parameter('device', 'cpu')}, or clear the FASTCXR_CACHE directory to export the new weights."
        )
    height, width = backbone.shape
    return model.to(device), compute_batch_size(_ACTIVATION_BYTES_PER_PIXEL * height * width)
