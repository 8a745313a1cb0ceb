"""The chest network: MobileNetV4-Conv-Small, and a layer that merges its last two resolutions."""

import timm
import torch
from torch import nn
from torch.nn import functional

FINDINGS = [
    "Atelectasis",
    "Cardiomegaly",
    "Consolidation",
    "Edema",
    "Effusion",
    "Emphysema",
    "Fibrosis",
    "Hernia",
    "Infiltration",
    "Mass",
    "Nodule",
    "Pleural_Thickening",
    "Pneumonia",
    "Pneumothorax",
]
OUTPUT_NAMES = [*FINDINGS, "any finding", "opacity"]
BACKBONE = "mobilenetv4_conv_small.e2400_r224_in1k"
INPUT_SIZE, MAP_SIZE, EMBEDDING_SIZE = 224, 14, 384


class ChestNetwork(nn.Module):
    """Returns the feature map. The embedding is its mean, so a linear model's score is an exact sum over locations."""

    def __init__(self, pretrained=False):
        super().__init__()
        backbone = timm.create_model(BACKBONE, pretrained=pretrained, in_chans=1, drop_path_rate=0.1)
        self.stem = nn.Sequential(backbone.conv_stem, backbone.bn1, backbone.blocks[0])
        self.fine_stages, self.coarse_stages = backbone.blocks[1:3], backbone.blocks[3:]
        self.fine_projection = nn.Sequential(
            nn.Conv2d(96, EMBEDDING_SIZE, 1, bias=False), nn.BatchNorm2d(EMBEDDING_SIZE)
        )
        self.coarse_projection = nn.Sequential(
            nn.Conv2d(960, EMBEDDING_SIZE, 1, bias=False), nn.BatchNorm2d(EMBEDDING_SIZE)
        )
        self.head = nn.Linear(EMBEDDING_SIZE, len(OUTPUT_NAMES))
        self.box_head = nn.Conv2d(EMBEDDING_SIZE, 1, 1)

    def train(self, mode=True):
        super().train(mode)
        self.stem.eval()  # its edge filters keep the normalisation statistics of ImageNet
        return self

    def forward(self, images):
        fine = self.fine_stages(self.stem(images.contiguous(memory_format=torch.channels_last)))
        coarse = self.coarse_projection(self.coarse_stages(fine))
        return functional.relu(self.fine_projection(fine) + functional.interpolate(coarse, scale_factor=2.0))
