"""The chest network against DenseNet-121, the architecture of CheXNet and TorchXRayVision, in ONNX Runtime."""

import cv2
import numpy as np
import pytest
from sample_data import load_xray

from fastcxr import ChestEmbedding
from fastcxr.features.networks.backbones import get_cache_directory
from fastcxr.features.networks.sessions import create_session

TOPIC = "Deep features"
INPUT_SIZE, IMAGE_COUNT = 224, 4

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")  # PyTorch's exporter


def export_densenet(path):
    """Write DenseNet-121 with one input channel and random weights, up to its pooled features."""
    timm = pytest.importorskip("timm")
    import torch

    model = timm.create_model("densenet121", in_chans=1, num_classes=0).eval()
    example = torch.zeros(1, 1, INPUT_SIZE, INPUT_SIZE)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(model, (example,), path, input_names=["image"], external_data=False, verbose=False)


@pytest.fixture(scope="module")
def run_densenet():
    path = get_cache_directory() / "densenet121-random.onnx"
    if not path.exists():
        export_densenet(path)
    session = create_session(path)
    return lambda image: session.run(None, {"image": image[None, None]})


def test_chest_network_against_densenet(compare_timing, run_densenet):
    embedding = ChestEmbedding()
    images = [load_xray(index, INPUT_SIZE) / np.float32(255) for index in range(IMAGE_COUNT)]
    compare_timing(
        f"The chest network on {IMAGE_COUNT} prepared images",
        lambda: list(map(embedding.describe, images)),
        {"DenseNet-121 in ONNX Runtime": lambda: list(map(run_densenet, images))},
        8,
    )


def test_chest_transform_against_densenet(compare_timing, run_densenet, tmp_path):
    paths = [str(tmp_path / f"{index}.png") for index in range(IMAGE_COUNT)]
    for index, path in enumerate(paths):
        cv2.imwrite(path, load_xray(index, 1024))

    def run_peer():
        for path in paths:
            image = cv2.resize(cv2.imread(path, cv2.IMREAD_GRAYSCALE), (INPUT_SIZE,) * 2, interpolation=cv2.INTER_AREA)
            run_densenet(image / np.float32(255))

    compare_timing(
        f"{IMAGE_COUNT} PNG files of 1024² to `chest`",
        lambda: ChestEmbedding().transform(paths),
        {"OpenCV and DenseNet-121 in ONNX Runtime, without alignment": run_peer},
        8,
    )
