"""Type aliases for the parameters and inputs of estimators."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

RandomStateLike: TypeAlias = int | np.random.RandomState | None
FloatArray: TypeAlias = NDArray[np.floating[Any]]  # float32 or float64
TargetArray: TypeAlias = NDArray[Any]  # class labels of any dtype, binary labels per finding, or regression targets
