"""`score` and `evaluate(test=...)` give one verdict on one model and one test set."""

import cv2
import pandas as pd
import pytest

import fastcxr

RECIPE = fastcxr.make_recipe("hog-dcv", size=64, reducer="none", classifier="ridge")


def write_site(directory, first_seed, has_marker, has_patients=True):
    """Write phantoms, half with an opacity. With `has_marker`, those also have a white patch in the border."""
    rows = []
    for seed in range(first_seed, first_seed + 24):
        image = fastcxr.draw_phantom(seed, opacity=seed % 2, size=128)
        if has_marker and seed % 2:
            image[2:12, 2:40] = 255
        cv2.imwrite(str(directory / f"{seed}.png"), image)
        rows.append({"path": str(directory / f"{seed}.png"), "label": seed % 2, "patient": f"p{seed}"})
    return pd.DataFrame(rows).drop(columns=[] if has_patients else "patient")


@pytest.mark.slow
@pytest.mark.parametrize(("has_marker", "has_patients"), [(True, True), (False, False)])
def test_score_and_evaluate_give_one_verdict(tmp_path, has_marker, has_patients):
    training_set, test_set = write_site(tmp_path, 0, False), write_site(tmp_path, 100, has_marker, has_patients)
    scored = fastcxr.score(fastcxr.train(training_set, RECIPE, positive="1"), test_set)
    evaluated = fastcxr.evaluate(training_set, RECIPE, positive="1", test=test_set)
    assert scored.verdict == evaluated.verdict
    assert scored.baselines == evaluated.baselines
    assert "external test set" not in scored.verdict[1]
    assert ("border" in scored.close_baselines) or not has_marker
