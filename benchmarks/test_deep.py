import cv2
import numpy as np
import pytest
from sample_data import load_xray

from fastcxr import CNNFeatures, SparseAutoencoder
from fastcxr.features.networks.backbones import SHORT_NAMES

TOPIC = "Deep features"


@pytest.mark.parametrize(
    ("name", "int8"), [("efficientnet-b0", False), ("inception-resnet-v2", False), ("inception-resnet-v2", True)]
)
def test_cnn_transform_against_timm(compare_timing, tmp_path, name, int8):
    timm = pytest.importorskip("timm")
    import torch
    from PIL import Image

    torch.set_num_threads(1)
    paths = [str(tmp_path / f"{index}.png") for index in range(16)]
    for index, path in enumerate(paths):
        cv2.imwrite(path, load_xray(index, 1024))
    model = timm.create_model(SHORT_NAMES[name], pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0})

    def run_eager_model(batch_size):
        with torch.inference_mode():
            for start in range(0, len(paths), batch_size):
                model(
                    torch.stack(
                        [preprocess(Image.open(path).convert("RGB")) for path in paths[start : start + batch_size]]
                    )
                )

    extractor = CNNFeatures(name, int8=int8).fit([])
    peers = {"eager timm": lambda: run_eager_model(1), "eager timm, batches of 8": lambda: run_eager_model(8)}
    compare_timing(f"16 PNG files to `{name}`{', int8' if int8 else ''}", lambda: extractor.transform(paths), peers, 3)


def test_autoencoder(compare_timing):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((1046, 50), dtype=np.float32) @ rng.standard_normal((50, 2000), dtype=np.float32)
    weights, codes, outputs = (
        rng.random(shape, dtype=np.float32) for shape in [(2000, 1000), (1046, 1000), (1046, 2000)]
    )
    gradient, transposed_weights = np.empty_like(weights), np.ascontiguousarray(weights.T)

    def compute_products():
        for _ in range(100):
            np.matmul(X, weights, out=codes)
            np.matmul(codes, transposed_weights, out=outputs)
            np.matmul(X.T, codes, out=gradient)
            np.matmul(outputs, weights, out=codes)
            np.matmul(X.T, codes, out=gradient)

    compare_timing(
        "Autoencoder, 100 epochs of 1046 × 2000 to 1000",
        lambda: SparseAutoencoder().fit(X),
        {"its matrix products alone": compute_products},
        2,
    )
