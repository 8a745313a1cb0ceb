"""The component names of each built-in recipe. The CLI help lists the recipes without importing the components."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple


class RecipeSpec(NamedTuple):
    features: str
    reducer: str
    classifier: str
    feature_parameters: Mapping[str, Mapping[str, object]] = MappingProxyType({})  # by feature name
    align: str | None = None  # also applies to features that override `features`


RECIPES = {
    "chest": RecipeSpec("chest", "none", "ridge", align="lungs"),
    "hog-dcv": RecipeSpec("hog", "dcv", "svm"),
    "aligned": RecipeSpec("aligned", "none", "ridge", align="lungs"),
    "bof": RecipeSpec("bof", "none", "subspace-discriminant"),
    "cnn-sae": RecipeSpec("cnn", "autoencoder", "network"),
    "fusion": RecipeSpec(
        "lbp,vlad,cnn",
        "none",
        "late-fusion",
        {"cnn": {"backbones": ("efficientnet-b0", "dinov2-small@392"), "output": "pooled"}},
    ),
    "anomaly": RecipeSpec("lbp", "none", "anomaly"),
}
DEFAULT_RECIPE = "chest"
# The default where the features are not those of DEFAULT_RECIPE. It selects its other steps by feature type.
GENERIC_RECIPE = "hog-dcv"
PAPERS = ("gil2020", "ashour2021", "gayathri2021")
SEQUENCE_MODELS = ("lasso", "elastic-net", "gru")
