"""Measures how well a recipe's decisions survive another source, and a change of sharpness. See docs/chest.md.

python benchmarks/robustness.py CXR_MANIFEST [RECIPE]...
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import fastcxr

NORMAL_OR_PNEUMONIA = "label in (normal, pneumonia)"
# Training and test rows. Only NIH and Kermany have enough normal images to train on.
TRANSFERS = {
    "NIH > Kermany": (f"source == nih and {NORMAL_OR_PNEUMONIA}", "source == kermany"),
    "Kermany > NIH": ("source == kermany", f"source == nih and {NORMAL_OR_PNEUMONIA}"),
}
STABILITY_SPLIT = ("source == cohen", "source == hannover")  # Hannover has one class, so it gives no AUC


def blur_image(image):
    return cv2.GaussianBlur(image, (0, 0), 1)


def sharpen_image(image):
    return cv2.addWeighted(image, 2, blur_image(image), -1, 0)


def measure_stability(model, paths):
    """Return the fraction of predictions that blurring, and sharpening, leave unchanged."""
    images = [fastcxr.read_image(path) for path in paths]
    original, *changed = (
        fastcxr.predict(model, [change(image) for image in images], answer_unsure=True)["prediction"]
        for change in (np.asarray, blur_image, sharpen_image)
    )
    return [(predictions == original).mean() for predictions in changed]


def main(arguments):
    for recipe in arguments.recipes:
        for name, filters in TRANSFERS.items():
            train, test = (fastcxr.load_dataset(arguments.manifest, where=where) for where in filters)
            model = fastcxr.train(train, recipe, positive="pneumonia", baselines=False)
            result = fastcxr.score(model, test, baselines=False)
            auc, sensitivity, specificity = (
                result.metrics[metric]["value"] for metric in ("auc", "sensitivity", "specificity")
            )
            blurred, sharpened = measure_stability(model, test.paths)
            print(
                f"{recipe}, {name}, {len(result.test_rows)} images: AUC {auc:.3f}, "
                f"balanced accuracy {(sensitivity + specificity) / 2:.3f}"
            )
            print(f"  unchanged by blur {blurred:.1%}, by sharpening {sharpened:.1%}")
        train, test = (fastcxr.load_dataset(arguments.manifest, where=where) for where in STABILITY_SPLIT)
        model = fastcxr.train(train, recipe, positive="covid", baselines=False)
        blurred, sharpened = measure_stability(model, test.paths)
        print(f"{recipe}, Cohen > Hannover: unchanged by blur {blurred:.1%}, by sharpening {sharpened:.1%}")
    paths = fastcxr.load_dataset(arguments.manifest, where="source == cohen").paths
    blurred, sharpened = measure_stability(fastcxr.load_model("chest-findings"), paths)
    print(f"chest-findings, all 14 decisions on Cohen: unchanged by blur {blurred:.1%}, by sharpening {sharpened:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path, help="cxr/manifest.csv of the real X-rays")
    parser.add_argument("recipes", nargs="*", default=["chest", "aligned"])
    main(parser.parse_args())
