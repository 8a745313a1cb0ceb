"""Prints the test scores of docs/chest.md. Requires the extra `test`.

python scripts/score_chest.py STORE CHEXNET_SCORES [--aucs FILE]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import fastcxr

MIN_POSITIVE_COUNT = 10  # of a finding within a subgroup, for it to enter the subgroup's mean


def compute_aucs(labels, probabilities):
    """Return the AUC of each finding. The few withheld images are scored too."""
    return pd.Series({name: roc_auc_score(labels[name], probabilities[name]) for name in labels if labels[name].any()})


def compute_intervals(labels, probabilities, patients, resample_count=200):
    """Return the 95 % interval of each AUC and of their mean, from a bootstrap over patients."""
    rng, codes = np.random.default_rng(0), pd.factorize(patients)[0]
    resamples = []
    for _ in range(resample_count):
        weights = rng.poisson(size=codes.max() + 1)[codes]
        resamples.append(roc_auc_score(labels, probabilities, sample_weight=weights, average=None))
    table = pd.DataFrame(resamples, columns=labels.columns)
    return table.assign(Mean=table.mean(axis=1)).quantile([0.025, 0.975]).T


def list_subgroups(rows):
    """Return, for each way of dividing `rows`, the subgroup of each row."""
    ages = pd.cut(rows["age"].astype(float), [-1, 39, 59, np.inf], labels=["under 40", "40 to 59", "60 and over"])
    return {"sex": rows["sex"], "age": ages, "view": rows["view"], "origin": rows["origin"]}


def print_subgroup_scores(rows, labels, probabilities, is_predicted):
    for name, groups in list_subgroups(rows).items():
        findings = labels.columns[labels.groupby(groups, observed=True).sum().min() >= MIN_POSITIVE_COUNT]
        for group, members in rows.groupby(groups, observed=True):
            mean_auc = compute_aucs(labels.loc[members.index, findings], probabilities.loc[members.index]).mean()
            has_finding, is_flagged = labels.loc[members.index].any(axis=1), is_predicted.loc[members.index].any(axis=1)
            print(
                f"{name} {group}: {len(members)} images, mean AUC {mean_auc:.3f} over {len(findings)} findings; "
                f"any finding is predicted for {is_flagged[has_finding].mean():.0%} of abnormal images and "
                f"{is_flagged[~has_finding].mean():.0%} of normal ones"
            )


def main(arguments):
    dataset = fastcxr.load_dataset(arguments.store, where="split == test")
    rows, model = dataset.rows.reset_index(drop=True), fastcxr.load_model("chest-findings")
    findings = list(model.classes_)
    result = fastcxr.predict(model, dataset, answer_unsure=True).reset_index(drop=True)
    probabilities = result[[f"p_{name}" for name in findings]].set_axis(findings, axis=1)
    labels, is_predicted = (
        column.str.get_dummies("|").reindex(columns=findings, fill_value=0)
        for column in (rows["label"], result["prediction"])
    )

    aucs = compute_aucs(labels, probabilities)
    is_random = rows["origin"] == "random"
    table = pd.DataFrame(
        {
            "images": labels.sum(),
            "auc": aucs,
            "sensitivity": (labels & is_predicted).sum() / labels.sum(),
            "precision": (labels & is_predicted).sum() / is_predicted.sum(),
            "random_expected": probabilities[is_random].sum(),
            "random_observed": labels[is_random].sum(),
        }
    )
    table.loc["Mean", "auc"] = aucs.mean()
    print(table.join(compute_intervals(labels, probabilities, rows["patient"])).round(3).to_string())
    print_subgroup_scores(rows, labels, probabilities, is_predicted)

    peer = pd.read_csv(arguments.chexnet_scores, index_col="Image Index").rename(columns=lambda name: name[5:])
    is_shared = rows["name"].isin(peer.index)
    for name, scores in {
        "chest-findings": probabilities[is_shared],
        "CheXNet": peer.loc[rows["name"][is_shared]],
    }.items():
        print(f"{name} on CheXNet's {is_shared.sum()} images: {compute_aucs(labels[is_shared], scores).mean():.4f}")
    if arguments.aucs:
        aucs.rename("auc").rename_axis("finding").to_csv(arguments.aucs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("store", type=Path, help="the chest features of the NIH images")
    parser.add_argument("chexnet_scores", type=Path, help="CheXNet's probabilities, in columns named prob_FINDING")
    parser.add_argument("--aucs", type=Path, help="a file to which to write each finding's AUC")
    main(parser.parse_args())
