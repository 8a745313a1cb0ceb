"""
Finding the lungs
=================

:func:`fastcxr.find_lungs` outlines both lungs. Every image gets an outline, even one that is not an upright chest, so
check the confidence before you use it.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr

image = fastcxr.draw_phantom(patient=3, opacity=1.0)
images = {
    "Upright": image,
    "Off-centre": np.pad(image, ((70, 0), (70, 0)), constant_values=15),
    "Rotated by 90°": np.rot90(image),
}

figure, axes = plt.subplots(1, 3, figsize=(9, 3.5), layout="constrained")
for panel, (title, pixels) in zip(axes, images.items(), strict=True):
    lungs = fastcxr.find_lungs(pixels)
    panel.imshow(pixels, cmap="gray")
    for outline, colour in zip(lungs.outline, ["orange", "deepskyblue"], strict=True):
        panel.fill(*outline.T, fill=False, edgecolor=colour, linewidth=2)
    panel.set_title(f"{title}\nconfidence {lungs.confidence:.2f}")
    panel.set_axis_off()
plt.show()
