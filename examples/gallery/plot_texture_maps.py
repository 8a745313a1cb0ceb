"""
Texture maps
============

:func:`fastcxr.kernels.texture_maps` computes radiomic features in a window around each pixel. This phantom has
opacities that change the texture of the lungs, but not their mean brightness.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr
from fastcxr import kernels

image = fastcxr.draw_phantom(patient=3, opacity=1.0, textured=True)
lungs = fastcxr.find_lungs(image).mask > 0
features = ["firstorder_Mean", "glcm_Contrast"]
maps = kernels.texture_maps(image, lungs, bin_width=8, radius=5, features=features, fill_value=np.nan)

figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for panel in axes:
    panel.imshow(image, cmap="gray")
    panel.set_axis_off()
axes[0].set_title("Image")
for panel, (name, values) in zip(axes[1:], maps.items(), strict=True):
    panel.imshow(values, cmap="magma")
    panel.set_title(name)
plt.show()
