"""
Measuring the heart
===================

:func:`fastcxr.measure_anatomy` outlines the heart, and divides its width by the inner width of the thorax. The result
is the cardiothoracic ratio.
"""

import matplotlib.pyplot as plt

import fastcxr

figure, axes = plt.subplots(1, 3, figsize=(9, 3.3), layout="constrained")
for patient, panel in enumerate(axes):
    image = fastcxr.draw_phantom(patient)
    anatomy = fastcxr.measure_anatomy(image)
    panel.imshow(image, cmap="gray")
    panel.set_title(f"Ratio {anatomy.cardiothoracic_ratio:.2f}" if anatomy.sure else anatomy.status)
    panel.set_axis_off()
    if anatomy.sure:
        panel.fill(*anatomy.heart_outline.T, fill=False, edgecolor="orange")
        panel.plot(*anatomy.heart_line.T, color="orange", marker="|")
        panel.plot(*anatomy.thoracic_line.T, color="deepskyblue", marker="|")
plt.show()
