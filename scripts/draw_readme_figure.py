"""Draws docs/aligned.png from a phantom."""

from pathlib import Path

import numpy as np

import fastcxr
from fastcxr._utils.plotting import create_panels
from fastcxr.report.page import write_figure

image, features = fastcxr.draw_phantom(3, 1, opacity=1, size=400), fastcxr.AlignedFeatures()
image = np.pad(image, ((50, 10), (55, 5)), constant_values=15)
lungs, values = fastcxr.find_lungs(image), features.transform([image])[0]
names = features.get_feature_names_out()


def render_folded_map(name: str, side: int) -> np.ndarray:
    """Return an image with the mean of both sides of the map `name` on the left, and their asymmetry on the right."""
    halves = [values[[feature.startswith(f"{name}_{half}_") for feature in names]] for half in ("mean", "asymmetry")]
    mean, asymmetry = (half_map.reshape(side, side // 2, -1).mean(axis=2) for half_map in halves)
    return np.hstack([(half_map - half_map.min()) / np.ptp(half_map) for half_map in (mean, asymmetry[:, ::-1])])


with create_panels(4, size=(2.2, 2.55)) as (figure, axes):
    aligned = features.prepare_image([image], 0, features.get_read_options())
    titles = "Synthetic X-ray", "Lung outlines", "Aligned image", "Mean | asymmetry map"
    for panel, title, pixels in zip(
        axes, titles, (image, image, aligned, render_folded_map("brightness", 16)), strict=True
    ):
        panel.imshow(pixels, cmap="magma" if panel is axes[-1] else "gray")
        panel.set_title(title)
        panel.set_axis_off()
    for outline, colour in zip(lungs.outline, ("#FFB000", "#3CBEFF"), strict=True):
        axes[1].fill(*outline.T, fill=False, edgecolor=colour, linewidth=1.5)
    axes[3].axvline(7.5, color="white")
write_figure(figure, Path(__file__).parents[1] / "docs" / "aligned.png")
