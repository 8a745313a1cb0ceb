"""Registers the scikit-learn classes that recipes and model files support."""

from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, RidgeClassifierCV, RidgeCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from fastcxr._utils.registration import register_classifier, register_estimator

_LINEAR_ATTRIBUTES = ("coef_", "intercept_")

register_estimator()(Pipeline)
register_estimator(
    fitted_attributes=("mean_", "var_", "scale_", "n_samples_seen_"),
    description="standardisation",
)(StandardScaler)
register_estimator(
    fitted_attributes=_LINEAR_ATTRIBUTES,
    description="logistic regression",
    references=("scikit-learn",),
)(LogisticRegression)
register_estimator(fitted_attributes=_LINEAR_ATTRIBUTES)(Ridge)
register_estimator(fitted_attributes=_LINEAR_ATTRIBUTES)(RidgeClassifier)
register_estimator(fitted_attributes=(*_LINEAR_ATTRIBUTES, "alpha_"))(RidgeCV)
register_estimator(fitted_attributes=(*_LINEAR_ATTRIBUTES, "alpha_"))(RidgeClassifierCV)

register_classifier("logistic", LogisticRegression(class_weight="balanced", max_iter=1000), standardize=True)
