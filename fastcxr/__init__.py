"""Fast features and classifiers for chest X-rays. Research software, not a diagnostic device."""

import lazy_loader

__version__ = "0.3.0"

# The names in __init__.pyi are imported on first use, so that the kernels and the CLI start without scikit-learn.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
