"""The pipeline steps for each registered reducer and classifier name. Recipes clone them."""

from sklearn.base import BaseEstimator
from sklearn.preprocessing import StandardScaler

from fastcxr._utils.registration import NAMED_CLASSIFIERS, NAMED_REDUCERS, NamedClassifier
from fastcxr.models.builtin_estimators import import_builtin_estimators
from fastcxr.models.classifiers import ClassifierScaler

Steps = list[tuple[str, BaseEstimator]]


def _make_classifier_steps(classifier: NamedClassifier) -> Steps:
    if classifier.standardize:
        return [("classifier_scaler", ClassifierScaler()), ("classifier", classifier.estimator)]
    return [("classifier", classifier.estimator)]


import_builtin_estimators()

# Sorted, because the order of registration depends on which modules the program imported first.
REDUCERS: dict[str, Steps] = {
    "none": [],
    **{name: [("reducer", NAMED_REDUCERS[name])] for name in sorted(NAMED_REDUCERS)},
}
CLASSIFIERS: dict[str, Steps] = {
    name: _make_classifier_steps(NAMED_CLASSIFIERS[name]) for name in sorted(NAMED_CLASSIFIERS)
}
SCALER: Steps = [("scaler", StandardScaler())]
