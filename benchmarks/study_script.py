"""The evaluation peer: HoG, DCV and a calibrated SVM in ten patient folds. Usage: study_script.py MANIFEST.csv"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from numpy_dcv import fit_dcv
from opencv_script import N_FEATURES, extract_features
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC


class DCV(TransformerMixin, BaseEstimator):
    def fit(self, X, y):
        self.components_ = fit_dcv(X, y)
        return self

    def transform(self, X):
        return X @ self.components_.T


table = pd.read_csv(manifest := Path(sys.argv[1]))
X, y = np.empty((len(table), N_FEATURES), np.float32), (table.label == "covid").to_numpy(int)
extract_features([str(manifest.parent / path) for path in table.path], X)
patients, probabilities = pd.factorize(table.patient)[0], np.empty(len(y))
for train, test in StratifiedGroupKFold(10).split(X, y, patients):
    inner_folds = list(StratifiedGroupKFold(3).split(train, y[train], patients[train]))
    model = make_pipeline(DCV(), SVC(kernel="linear", class_weight="balanced"))
    probabilities[test] = (
        CalibratedClassifierCV(model, cv=inner_folds, ensemble=False)
        .fit(X[train], y[train])
        .predict_proba(X[test])[:, 1]
    )
weights = np.random.default_rng(0).exponential(size=(1000, patients.max() + 1))[:, patients]
print(
    roc_auc_score(y, probabilities),
    np.percentile([roc_auc_score(y, probabilities, sample_weight=resample) for resample in weights], [2.5, 97.5]),
)
