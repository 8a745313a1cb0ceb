"""Native kernels that take and return arrays. Importing this package loads no dependency other than NumPy.

Image kernels take one grey image, (rows, columns), or a stack, (images, rows, columns); a last axis of 1, 3 or 4
is rejected as colour. Results do not depend on the number of threads.
"""

from importlib.util import find_spec

from fastcxr.exceptions import MissingDependencyError

if find_spec("fastcxr.kernels._native") is None:
    raise MissingDependencyError(
        f"fastcxr's kernels are not compiled in {__path__[0]}. Run `pip install -e .` in that checkout, "
        "or start Python in another directory to use an installed copy."
    )

from fastcxr.kernels._assign import assign_words
from fastcxr.kernels._cooccurrence import graycomatrix, graycoprops
from fastcxr.kernels._hog import hog, hog_shape
from fastcxr.kernels._hog_windows import hog_windows
from fastcxr.kernels._integral import integral_image
from fastcxr.kernels._isa import active_isa, available_isas, use_isa
from fastcxr.kernels._lbp import lbp
from fastcxr.kernels._project import project
from fastcxr.kernels._radiomics import RADIOMICS_NAMES, radiomics
from fastcxr.kernels._resize import resize
from fastcxr.kernels._shape import SHAPE_NAMES, shape_features
from fastcxr.kernels._surf import grid_surf
from fastcxr.kernels._texture_maps import TEXTURE_MAP_NAMES, texture_maps
from fastcxr.kernels.threads import default_threads

__all__ = [
    "RADIOMICS_NAMES",
    "SHAPE_NAMES",
    "TEXTURE_MAP_NAMES",
    "active_isa",
    "assign_words",
    "available_isas",
    "default_threads",
    "graycomatrix",
    "graycoprops",
    "grid_surf",
    "hog",
    "hog_shape",
    "hog_windows",
    "integral_image",
    "lbp",
    "project",
    "radiomics",
    "resize",
    "shape_features",
    "texture_maps",
    "use_isa",
]
