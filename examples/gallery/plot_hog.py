"""
Histograms of oriented gradients
================================

A histogram of oriented gradients (HoG) measures the strength and direction of the edges in each cell of an image.
Smaller cells keep more detail, and give more features.
"""

import matplotlib.pyplot as plt

import fastcxr
from fastcxr import kernels

image = fastcxr.draw_phantom(patient=3, opacity=1.0)
for cell_size in (8, 16, 32):
    print(f"cell_size={cell_size}: {kernels.hog(image, cell_size).size} features")

# %%
# Without blocks and normalisation, the result is one histogram of nine directions per cell. The cells are in column
# order, so each map is transposed for display. The ribs dominate one direction, and the sides of the chest another.

cell_count = image.shape[0] // 8
histograms = kernels.hog(image, 8, block_size=1, norm="none").reshape(cell_count, cell_count, 9)

figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
axes[0].imshow(image, cmap="gray")
axes[1].imshow(histograms[:, :, 4].T, cmap="magma")
axes[2].imshow((histograms[:, :, 0] + histograms[:, :, 8]).T, cmap="magma")
for panel, title in zip(axes, ["Image", "Horizontal edges", "Vertical edges"], strict=True):
    panel.set_title(title)
    panel.set_axis_off()
plt.show()
