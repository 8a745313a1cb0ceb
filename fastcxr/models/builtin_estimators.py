"""Populates the estimator registry by importing every module that can define a built-in estimator."""

import pkgutil
from functools import cache
from importlib import import_module

# A new module in one of these packages needs no entry here.
_ESTIMATOR_PACKAGES = ("fastcxr.reduction", "fastcxr.preprocessing", "fastcxr.models")
_ESTIMATOR_MODULES = ("fastcxr.features.codebook", "fastcxr.features.union")


@cache
def import_builtin_estimators() -> None:
    """Import the built-in estimators, and with them scikit-learn, so that each registers itself."""
    for module_name in _ESTIMATOR_MODULES:
        import_module(module_name)
    for package_name in _ESTIMATOR_PACKAGES:
        package = import_module(package_name)
        for module in pkgutil.walk_packages(package.__path__, prefix=f"{package_name}."):
            import_module(module.name)
