"""
A bag of visual words
=====================

A bag of features describes an image by how often each of a few typical patterns occurs in it. This example shows the
three steps that :class:`fastcxr.BagOfFeatures` performs: computing SURF descriptors on a grid, clustering them into
visual words, and counting the words.
"""

import matplotlib.pyplot as plt
import numpy as np

import fastcxr
from fastcxr import kernels

training_images = np.stack([fastcxr.draw_phantom(patient, opacity=patient % 2) for patient in range(6)])
training_descriptors = kernels.grid_surf(training_images, block_widths=64).reshape(-1, 64)
codebook = fastcxr.Codebook(n_words=10, random_state=0).fit(training_descriptors)

image = fastcxr.draw_phantom(patient=7, opacity=1.0)
descriptors, keypoints = kernels.grid_surf(image, block_widths=64, return_keypoints=True)
words = codebook.predict(descriptors)
colours = np.array(plt.colormaps["tab10"].colors)

figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), layout="constrained")
for panel, title in zip(axes[:2], ["Image", "Nearest word"], strict=True):
    panel.imshow(image, cmap="gray")
    panel.set_title(title)
    panel.set_axis_off()
axes[1].scatter(keypoints[:, 0], keypoints[:, 1], c=colours[words], s=9, marker="s")
axes[2].bar(range(10), np.bincount(words, minlength=10), color=colours)
axes[2].set(title="Word counts", xlabel="Word")
plt.show()
