"""scripts/chest_training/export.py, on a small network with every supported operation."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from repository_paths import REPOSITORY_ROOT

from fastcxr.features.networks.layers import Operator
from fastcxr.features.networks.packaged import read_network

pytestmark = pytest.mark.deep


@pytest.fixture(scope="module")
def export_network():
    return runpy.run_path(str(REPOSITORY_ROOT / "scripts" / "chest_training" / "export.py"))["export_network"]


def make_network(branch_scale):
    import torch
    from torch import nn

    class SmallNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
            self.branch = nn.Sequential(nn.Conv2d(8, 8, 5, 2, 2, groups=8), nn.Upsample(scale_factor=2.0))
            self.head = nn.Linear(8, 2)

        def forward(self, images):
            values = self.stem(images)
            return torch.add(values, self.branch(values), alpha=branch_scale)

    torch.manual_seed(0)
    network = SmallNetwork()
    network(3 * torch.rand(4, 1, 32, 32))  # updates the statistics of the batch normalisation
    return network


def test_export_network_writes_layers_and_head(export_network, tmp_path):
    network = make_network(branch_scale=1)
    exported = read_network(export_network(network, tmp_path, "small", input_size=32))
    assert {layer.operator for layer in exported.layers} == set(Operator)
    assert exported.compute_feature_map(np.zeros((32, 32), np.float32)).shape == (8, 16, 16)
    assert_array_equal(exported.head_weight, network.head.weight.detach())


def test_export_network_writes_nothing_if_outputs_differ_from_pytorch(export_network, tmp_path):
    with pytest.raises(ValueError, match="PyTorch"):
        export_network(make_network(branch_scale=2), tmp_path, "small", input_size=32)
    assert not list(tmp_path.iterdir())
