"""
Evaluating a classifier
=======================

:func:`fastcxr.evaluate` cross-validates a recipe, with each patient in one fold. It also scores baselines that should
not be able to see the disease. A model is convincing only if it is clearly better than all of them.
"""

import tempfile

import matplotlib.pyplot as plt

import fastcxr

with tempfile.TemporaryDirectory() as directory:
    manifest = fastcxr.write_phantom_study(directory, patients=60, size=256, textured=True)
    result = fastcxr.evaluate(manifest, "aligned", positive="opacity", folds=5)

aucs = {"Model": result.metrics["auc"]}
aucs |= {f"Baseline: {name}": auc for name, auc in result.baselines.items()}

figure, panel = plt.subplots(figsize=(7, 3), layout="constrained")
for name, auc in aucs.items():
    colour = "tab:blue" if name == "Model" else "tab:gray"
    panel.plot([auc["low"], auc["high"]], [name, name], color=colour)
    panel.plot(auc["value"], name, "o", color=colour)
panel.axvline(0.5, color="black", linestyle=":")
panel.set_xlabel("AUC and 95 % interval; chance is 0.5")
panel.invert_yaxis()
plt.show()
