"""
Radiomic features of the lungs
==============================

:func:`fastcxr.kernels.radiomics` computes 93 statistics of the intensity and texture inside a mask. This example uses
the lungs as the mask, and plots two of the features for phantoms with and without opacities.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr
from fastcxr import kernels

opacities = np.tile([0.0, 1.0], 15)
images = [fastcxr.draw_phantom(patient, opacity=opacity, size=256) for patient, opacity in enumerate(opacities)]
masks = [fastcxr.find_lungs(image).mask > 0 for image in images]
values = np.array([kernels.radiomics(image, mask) for image, mask in zip(images, masks, strict=True)])
features = dict(zip(kernels.RADIOMICS_NAMES, values.T, strict=True))

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
left.imshow(images[1], cmap="gray")
left.contour(masks[1], levels=[0.5], colors="orange")
left.set_title("A phantom with opacities, and its mask")
left.set_axis_off()

x_name, y_name = "original_firstorder_Mean", "original_glcm_Contrast"
for opacity, label in [(0.0, "Clear"), (1.0, "Opacity")]:
    is_selected = opacities == opacity
    right.scatter(features[x_name][is_selected], features[y_name][is_selected], label=label)
right.set(xlabel=x_name, ylabel=y_name)
right.legend()
plt.show()
