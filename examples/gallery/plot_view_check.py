"""
Checking the view
=================

A model for frontal chest X-rays gives meaningless predictions for other images. :func:`fastcxr.check_view` detects
such images, and reports what is wrong with them.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr

image = fastcxr.draw_phantom(patient=3)
variants = [image, np.fliplr(image), np.flipud(image), np.rot90(image), 255 - image]

figure, axes = plt.subplots(1, len(variants), figsize=(9, 2.3), layout="constrained")
for panel, variant in zip(axes, variants, strict=True):
    check = fastcxr.check_view(variant)
    title = f"{check.status}, mirrored" if check.mirrored else check.status
    panel.imshow(variant, cmap="gray")
    panel.set_title(title, color="tab:green" if check.accepted else "tab:red")
    panel.set_axis_off()
plt.show()
