"""
Revealing a shortcut with an attribution map
============================================

An attribution map shows which regions raise (red) or lower (blue) a model's score. This example trains two models. In
the first dataset, the positive images have opacities. In the second, they only have a marker in one corner, as if they
came from another hospital. :func:`fastcxr.compute_attribution` shows what each model has learned.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr


def draw_image(patient, is_positive, use_marker):
    image = fastcxr.draw_phantom(patient, opacity=float(is_positive and not use_marker), size=256)
    if is_positive and use_marker:
        image[12:36, 12:36] = 230
    return image


labels = np.array(["negative", "positive"] * 20)
figure, axes = plt.subplots(1, 2, figsize=(8, 4.3), layout="constrained")
for panel, use_marker in zip(axes, [False, True], strict=True):
    images = [draw_image(patient, label == "positive", use_marker) for patient, label in enumerate(labels)]
    model = fastcxr.make_recipe("aligned").fit(images, labels)

    attribution = fastcxr.compute_attribution(model, draw_image(99, True, use_marker), "positive")
    weights = attribution.map / np.abs(attribution.map).max()
    panel.imshow(attribution.image, cmap="gray")
    panel.imshow(weights, cmap="bwr", vmin=-1, vmax=1, alpha=0.7 * np.abs(weights))
    panel.set_title("Trained on a marker" if use_marker else "Trained on opacities")
    panel.set_axis_off()
plt.show()
