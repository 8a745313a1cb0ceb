"""Pretrained networks. These need the extra `deep`. Those marked `release` download and export full-size networks."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import simulated_gpu
from numpy.testing import assert_allclose, assert_array_equal
from onnx_networks import FEATURE_COUNT, write_convolution_network
from release_cases import mark_release
from sample_data import COVID_AND_NORMAL, load_real_dataset, load_xray, load_xray_stack

import fastcxr
from fastcxr import CNNFeatures, kernels
from fastcxr.exceptions import InputError
from fastcxr.features.networks.backbones import SHORT_NAMES
from fastcxr.recipes.components import REDUCERS
from fastcxr.workflows.reproduce import gayathri2021

pytestmark = pytest.mark.deep


def run_in_pytorch(model, image, size=None):
    import torch

    config = model.pretrained_cfg
    grey = torch.from_numpy(kernels.resize(image, size or config["input_size"][1:], stretch=True))
    with torch.no_grad():
        return model.eval()(
            (grey - torch.tensor(config["mean"])[:, None, None])[None] / torch.tensor(config["std"])[:, None, None]
        )[0].numpy()


def save_random_model(name, directory):
    """Save the timm model `name` with random weights to `directory`, and return the model."""
    import timm
    import torch
    from timm.models._hub import save_for_hf

    torch.manual_seed(0)
    model = timm.create_model(name)
    save_for_hf(model, directory, safe_serialization=True)
    return model


@pytest.fixture(scope="module")
def small_network(tmp_path_factory):
    """The specification of a small timm model. Tests share its export, since each export starts PyTorch."""
    save_random_model("test_resnet.r160_in1k", directory := tmp_path_factory.mktemp("small"))
    return f"{directory}@40"


def test_transform_matches_pytorch_with_small_network(small_network):
    import timm

    model = timm.create_model(f"local-dir:{small_network.removesuffix('@40')}", pretrained=True)
    expected = run_in_pytorch(model, load_xray(), 40)
    assert_allclose(
        CNNFeatures(small_network).transform([load_xray()])[0], expected, atol=1e-3 * np.abs(expected).max()
    )


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "output", "size"),
    [("efficientnet-b0", "logits", None), ("inception-resnet-v2", "logits", None), ("dinov2-small", "pooled", 392)],
)
def test_transform_matches_pytorch_with_pretrained_weights(name, output, size):
    import timm

    model = timm.create_model(SHORT_NAMES[name], pretrained=True, **{"img_size": size} if size else {})
    expected = run_in_pytorch(model, load_xray(3), size)
    actual = CNNFeatures(f"{name}@{size}" if size else name, output=output).transform([load_xray(3)])[0]
    assert_allclose(actual, expected, atol=2e-4 * np.abs(expected).max())


@pytest.mark.release
@pytest.mark.parametrize("name", ["xception", "resnet-101", "darknet-53"])
def test_transform_matches_pytorch_with_random_weights(name, tmp_path, monkeypatch):
    monkeypatch.setenv("FASTCXR_CACHE", str(tmp_path / "cache"))
    expected = run_in_pytorch(save_random_model(SHORT_NAMES[name], tmp_path / name), load_xray())
    assert_allclose(
        CNNFeatures(tmp_path / name).transform([load_xray()])[0], expected, atol=1e-3 * np.abs(expected).max()
    )


def test_transform_concatenates_backbones_at_any_thread_count(small_network, tmp_path):
    transformer = CNNFeatures([write_convolution_network(tmp_path / "a.onnx"), small_network], n_jobs=1)
    assert_array_equal(
        transformer.transform(load_xray_stack(3))[:, -1000:],
        CNNFeatures(small_network, n_jobs=3).transform(load_xray_stack(3)),
    )
    assert transformer.get_feature_names_out()[0] == "a.onnx_0"


@pytest.mark.release
def test_transform_concatenates_default_backbones():
    transformer = CNNFeatures(n_jobs=1)
    assert_array_equal(
        transformer.transform(load_xray_stack(3))[:, 1000:],
        CNNFeatures("efficientnet-b0", n_jobs=3).transform(load_xray_stack(3)),
    )
    assert transformer.get_feature_names_out()[[0, -1]].tolist() == ["inception-resnet-v2_0", "efficientnet-b0_999"]


def test_fit_does_not_import_pytorch_for_cached_network(small_network):
    CNNFeatures(small_network).fit([])
    code = f"import sys, fastcxr; fastcxr.CNNFeatures({small_network!r}).fit([]); print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_transform_int8_correlates_with_float32_for_small_network(small_network):
    float_features, int8_features = (
        CNNFeatures(small_network, int8=int8).transform(load_xray_stack(4)) for int8 in (False, True)
    )
    assert 0.97 < np.corrcoef(float_features.ravel(), int8_features.ravel())[0, 1] < 1 - 1e-7


def test_quantize_model_keeps_float32_below_min_correlation(tmp_path, monkeypatch, rng):
    from fastcxr.features.networks import onnx_export

    monkeypatch.setattr(onnx_export, "_MIN_CORRELATION", 1.01)
    path = write_convolution_network(tmp_path / "a.onnx")
    original_bytes = path.read_bytes()
    assert not onnx_export._quantize_model(path, list(rng.random((32, 1, 1, 32, 32), dtype=np.float32)))
    assert path.read_bytes() == original_bytes


@pytest.mark.release
def test_transform_int8_correlates_with_float32():
    float_features, int8_features = (
        CNNFeatures("inception-resnet-v2", int8=int8).transform(load_xray_stack(4)) for int8 in (False, True)
    )
    assert 0.97 < np.corrcoef(float_features.ravel(), int8_features.ravel())[0, 1] < 1 - 1e-6


@pytest.mark.release
def test_transform_falls_back_to_float32_if_int8_is_inaccurate():
    assert_array_equal(
        *(CNNFeatures("efficientnet-b0", int8=int8).transform(load_xray_stack(2)) for int8 in (False, True))
    )


def write_onnx(path, shape, gain=2.0, **metadata):
    """Write an ONNX model that multiplies its input by `gain`, and return `path`."""
    import onnx
    from onnx import helper

    inputs_and_outputs = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in "xy"]
    constant = helper.make_tensor("gain", onnx.TensorProto.FLOAT, [], [gain])
    graph = helper.make_graph([helper.make_node("Mul", ["x", "gain"], ["y"])], "toy", *inputs_and_outputs, [constant])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def test_transform_normalizes_input_of_onnx_file(tmp_path):
    mean = kernels.resize(load_xray(), (40, 50), stretch=True).mean()
    for shape, metadata, parameters, expected in [
        (["n", 1, 40, 50], {}, {}, [mean]),
        ([1, 1, 40, 50], {"mean": "0.5", "std": "0.25"}, {}, [(mean - 0.5) / 0.25]),
        ([1, 40, 50, 3], {}, {}, (mean - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]),
        ([1, 3, 40, 50], {"mean": "9"}, {"mean": [0, 0, 1], "std": 1}, [mean, mean, mean - 1]),
    ]:
        path = write_onnx(tmp_path / f"{len(list(tmp_path.iterdir()))}.onnx", shape, **metadata)
        assert_allclose(CNNFeatures(path, **parameters).transform([load_xray()])[0], 2 * np.array(expected), atol=1e-4)
    with pytest.raises(InputError, match=r"flat\.onnx.*\[1, 9\]"):
        CNNFeatures(write_onnx(tmp_path / "flat.onnx", [1, 9])).fit([])


@pytest.fixture
def batch_sizes(cupy, monkeypatch):
    """A list that records the batch size of each PyTorch forward pass."""
    import timm

    if cupy.ndarray is simulated_gpu.DeviceArray:
        simulated_gpu.patch_pytorch(monkeypatch)
    sizes, forward = [], timm.models.ResNet.forward
    monkeypatch.setattr(timm.models.ResNet, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
    return sizes


def test_transform_runs_networks_on_gpu_in_batches(cupy, batch_sizes, small_network, tmp_path):
    network, images = small_network, load_xray_stack(70, 50)
    backbones = [network, write_onnx(tmp_path / "a.onnx", [1, 1, 40, 40])]
    expected = CNNFeatures(backbones).transform(images)
    assert not batch_sizes
    assert_allclose(
        CNNFeatures(backbones, device="cuda").transform(images), expected, atol=1e-4 * np.abs(expected).max()
    )
    assert sum(batch_sizes) == 70 > 4 * len(batch_sizes)
    actual = CNNFeatures(network).transform(cupy.asarray(images)).get()
    assert_allclose(actual, expected[:, :-1], atol=1e-3 * np.abs(expected).max())


def test_predict_on_cpu_matches_gpu_trained_model(batch_sizes, small_network, run, study, tmp_path):
    network = ("--features", "cnn", "--set", f"backbones={small_network}")
    run("train", study, *network, "--device", "cuda", "-o", tmp_path / "model")
    assert sum(batch_sizes) >= len(fastcxr.load_dataset(study))
    assert fastcxr.load_model(tmp_path / "model")[0].device == "cpu"
    for device in ("cuda", "cpu"):
        run("predict", tmp_path / "model", study, "--device", device, "-o", tmp_path / f"{device}.csv")
    assert_allclose(*(pd.read_csv(tmp_path / f"{device}.csv").p_opacity for device in ("cuda", "cpu")), atol=5e-3)


def test_load_model_rejects_changed_weights(tmp_path):
    fastcxr.save_model(CNNFeatures(write_onnx(tmp_path / "a.onnx", [1, 1, 40, 40])), tmp_path / "model")
    assert fastcxr.load_model(tmp_path / "model").transform([load_xray()]).shape == (1, 1)
    write_onnx(tmp_path / "a.onnx", [1, 1, 40, 40], gain=3.0, note="retrained")
    with pytest.raises(InputError, match=r"weights.*a\.onnx"):
        fastcxr.load_model(tmp_path / "model").transform([load_xray()])


def test_evaluate_reports_download_url_for_unavailable_network(run, study, tmp_path, monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": tmp_path, "FASTCXR_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    errors = run("evaluate", study, "--recipe", "cnn-sae", "--set", "backbones=resnet-101", status=2).stderr
    assert "'resnet-101'" in errors
    assert "huggingface.co/timm/resnet101.a1h_in1k" in errors


def test_cli_trains_and_predicts_from_stored_cnn_features(run, study, tmp_path):
    backbone = write_convolution_network(tmp_path / "a.onnx")
    network = ("--set", f"backbones={backbone}")
    run("extract", study, "-o", tmp_path / "store", "--features", "cnn,lbp", *network)
    paths = fastcxr.load_dataset(study).paths
    assert_array_equal(
        fastcxr.open_features(tmp_path / "store").features[:3, :FEATURE_COUNT],
        CNNFeatures(backbone).transform(paths[:3]),
    )
    recipe = ("--recipe", "cnn-sae", "--set", "n_hidden=50")
    run("evaluate", tmp_path / "store", *recipe, "--folds", 4, "--json", tmp_path / "a.json")
    assert json.loads((tmp_path / "a.json").read_text())["metrics"]["auc"]["low"] > 0.5
    run("train", tmp_path / "store", *recipe, "-o", tmp_path / "model")
    run("predict", tmp_path / "model", study, "-o", tmp_path / "p.csv")
    assert (pd.read_csv(tmp_path / "p.csv").prediction == pd.read_csv(study).label).mean() > 0.9


@pytest.mark.parametrize("is_generated", [True, mark_release(False)])
def test_save_model_round_trips_fusion_recipe(study, tmp_path, is_generated):
    dataset = fastcxr.load_dataset(study)
    parameters = (
        {"backbones": str(write_convolution_network(tmp_path / "a.onnx")), "n_words": 8} if is_generated else {}
    )
    model = fastcxr.train(dataset.take(range(14)), fastcxr.make_recipe("fusion", **parameters))
    fastcxr.save_model(model, tmp_path / "model")
    assert_array_equal(
        fastcxr.load_model(tmp_path / "model").predict_proba(dataset.paths[-3:]),
        model.predict_proba(dataset.paths[-3:]),
    )


def test_reproduce_gayathri2021_returns_all_tables(study, tmp_path, monkeypatch):
    networks = [
        str(write_onnx(tmp_path / f"{name}.onnx", [1, 3, 40, 40], gain)) for name, gain in [("a", 2), ("b", -1)]
    ]
    monkeypatch.setattr(gayathri2021, "FOLD_COUNT", 2)
    monkeypatch.setitem(REDUCERS, "autoencoder", [("reducer", fastcxr.SparseAutoencoder(8, epochs=5))])
    monkeypatch.setitem(
        gayathri2021.PUBLISHED, (networks[1], "none"), gayathri2021.PUBLISHED["efficientnet-b0", "none"]
    )
    result = fastcxr.reproduce(
        "gayathri2021", fastcxr.load_dataset(study).take(range(9)), positive="opacity", backbones=networks
    )
    assert [len(table.rows) for table in result.tables] == [2, 1, 8, 1]
    assert result.tables[0].rows[1][:4] == [networks[1], "none", "network", "0.932"]


@pytest.mark.release
@pytest.mark.real_data
def test_evaluate_cnn_matches_reference_auc():
    recipe = fastcxr.make_recipe("cnn-sae", backbones="efficientnet-b0", reducer="none")
    result = fastcxr.evaluate(load_real_dataset(COVID_AND_NORMAL), recipe, positive="covid", baselines=False)
    assert result.metrics["auc"]["value"] == pytest.approx(0.964, abs=0.02)
