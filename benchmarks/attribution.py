"""Measures how often the peak of an attribution map lies inside a radiologist's box, beside chance.

python benchmarks/attribution.py MODEL NIH_MANIFEST [--boxes FILE] [--split NAME] [--label NAME] [--limit COUNT]

The boxes are NIH's BBox_List_2017.csv, by default from FASTCXR_DATA, or RSNA's opacity boxes, which need --label. The
manifest has the columns path, and name or rsna_id. A case is one image and finding, with all of its boxes. A withheld
image has no map, and counts as a miss. The results are those of docs/attribution.md.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import pandas as pd

import fastcxr

BOX_FRAME_SIZE = 1024
BOX_COLUMNS = ["x", "y", "width", "height"]
NIH_FINDING_NAMES = {"Infiltrate": "Infiltration"}  # the box list differs from the label table


def load_boxes(boxes_path, manifest_path, split):
    """Return one row per box, with the path of its image and its finding."""
    manifest, boxes = pd.read_csv(manifest_path), pd.read_csv(boxes_path)
    if split:
        manifest = manifest[manifest["split"] == split]
    manifest = manifest.assign(path=[str(manifest_path.parent / path) for path in manifest["path"]])
    if "rsna_id" in boxes:
        return boxes.assign(finding="Lung opacity").merge(manifest[["rsna_id", "path"]], on="rsna_id")
    boxes = boxes.iloc[:, :6].set_axis(["name", "finding", *BOX_COLUMNS], axis=1)
    return boxes.replace({"finding": NIH_FINDING_NAMES}).merge(manifest[["name", "path"]], on="name")


def draw_box_mask(boxes, shape):
    """Return the mask of the pixels of an image of `shape` whose centre is in any of `boxes`."""
    ys, xs = ((np.arange(side) + 0.5) * BOX_FRAME_SIZE / side for side in shape)
    mask = np.zeros(shape, dtype=bool)
    for x, y, width, height in boxes[BOX_COLUMNS].to_numpy():
        mask |= np.outer((ys >= y) & (ys <= y + height), (xs >= x) & (xs <= x + width))
    return mask


def score_case(model, path, label, boxes, compute_map):
    """Return whether the peak is inside `boxes`, and the probability that a random point is."""
    lung_mask = fastcxr.find_lungs(path).mask > 0
    box_mask = draw_box_mask(boxes, lung_mask.shape)
    scores = {"chance in image": box_mask.mean(), "chance in lungs": box_mask[lung_mask].mean()}
    try:
        attribution_map = compute_map(model, path, label).map
    except fastcxr.NoAttributionError:
        return {"peak in box": 0.0, **scores, "no map": 1.0}
    is_hit = draw_box_mask(boxes, attribution_map.shape).flat[attribution_map.argmax()]
    return {"peak in box": float(is_hit), **scores, "no map": 0.0}


def parse_arguments():
    default_boxes = Path(os.environ.get("FASTCXR_DATA", ".")) / "metadata" / "BBox_List_2017.csv.gz"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--boxes", type=Path, default=default_boxes)
    parser.add_argument("--split", help="Use only the rows of the manifest with this split.")
    parser.add_argument("--label", help="The label to explain. By default, the finding of each box.")
    parser.add_argument("--limit", type=int, help="Use a random sample of this many cases.")
    parser.add_argument("--occlusion", action="store_true", help="Measure occlusion_map instead.")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    model = fastcxr.load_model(arguments.model)
    compute_map = fastcxr.occlusion_map if arguments.occlusion else fastcxr.compute_attribution
    cases = list(load_boxes(arguments.boxes, arguments.manifest, arguments.split).groupby(["finding", "path"]))
    rows = []
    for index in np.random.default_rng(0).permutation(len(cases))[: arguments.limit]:
        (finding, path), boxes = cases[index]
        rows.append({"finding": finding, **score_case(model, path, arguments.label or finding, boxes, compute_map)})
    results = pd.DataFrame(rows)
    by_finding = pd.concat([results, results.assign(finding="overall")]).groupby("finding")
    print(by_finding.mean().assign(cases=by_finding.size()).to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
