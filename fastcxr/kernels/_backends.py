"""The back-end table: one entry per kernel that runs on both the CPU and a GPU.

A public kernel calls `get_backend` on its input, then the entry of its name. Entries take positional arguments. Those
that take a stack start with the three results of `convert_to_stack`, and all kernels end with `out` and `n_threads`,
which a GPU ignores. `warp_affine` takes one image, as a stack and its white level.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fastcxr.kernels import _arrays, _offsets
from fastcxr.kernels.cpu import images as cpu_images
from fastcxr.kernels.cpu import kmeans as cpu_kmeans
from fastcxr.kernels.cpu import matrices as cpu_matrices
from fastcxr.kernels.device import is_on_gpu, use_device

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray

    from fastcxr.kernels._hog_plan import HogParameters
    from fastcxr.kernels._hog_stride import BlockLayout
    from fastcxr.kernels._lbp_plan import LbpPattern
    from fastcxr.kernels._surf_plan import Grid
    from fastcxr.kernels.device import DeviceArray

    Array = NDArray[Any]
    Floats = NDArray[np.float32]
    Labels = NDArray[np.int32]


class KMeansState(Protocol):
    """The descriptors' labels during Lloyd's iteration. Only `labels` may be on a GPU."""

    labels: Labels
    counts: NDArray[np.int64]

    def reassign_labels(self, words: Floats, shifts: NDArray[np.float64]) -> int:
        """Update the labels after the words moved by the distances `shifts`, and return how many changed."""

    def compute_means(self) -> NDArray[np.float64]:
        """Return the mean of each word's descriptors."""

    def compute_distances(self, words: Floats) -> Floats:
        """Return each descriptor's squared distance to its word."""


class Backend(NamedTuple):
    """The implementations of the kernels for one type of device."""

    convert_to_stack: Callable[[ArrayLike], tuple[Array, float, bool]]
    remove_offsets: Callable[[Array], Array]
    resize: Callable[[Array, float, bool, tuple[int, int], bool, Floats | None, int | None], Floats]
    warp_affine: Callable[[Array, float, NDArray[np.float64], tuple[int, int], bool], Floats]
    hog: Callable[[Array, float, bool, HogParameters, Floats | None, int | None], Floats]
    strided_hog: Callable[[Array, float, bool, HogParameters, BlockLayout, Floats | None, int | None], Floats]
    grid_surf: Callable[[Array, float, bool, Grid, Floats | None, int | None], Floats]
    lbp: Callable[[Array, float, bool, LbpPattern, Array | None, int | None], Array]
    integral_image: Callable[[ArrayLike, Array | None, int | None], Array]
    assign_words: Callable[[ArrayLike, Floats, Labels | None, int | None], Labels]
    project: Callable[[ArrayLike, ArrayLike, Array | None, int | None], Array]
    create_kmeans_state: Callable[[DeviceArray, int, int], KMeansState]


CPU = Backend(
    convert_to_stack=_arrays.convert_to_stack,
    remove_offsets=_offsets.remove_offsets,
    resize=cpu_images.resize,
    warp_affine=cpu_images.warp_affine,
    hog=cpu_images.hog,
    strided_hog=cpu_images.strided_hog,
    grid_surf=cpu_images.grid_surf,
    lbp=cpu_images.lbp,
    integral_image=cpu_images.integral_image,
    assign_words=cpu_matrices.assign_words,
    project=cpu_matrices.project,
    create_kmeans_state=cpu_kmeans.CpuKMeansState,
)


@cache
def _load_cuda_backend() -> Backend:
    """Import the CUDA back end on first use, so that programs without a GPU do not pay for it."""
    from fastcxr.kernels.cuda import hog, inputs, integral, lbp, project, resampling, surf, words

    return Backend(
        convert_to_stack=inputs.convert_to_gpu_stack,
        remove_offsets=inputs.remove_gpu_offsets,
        resize=resampling.resize,
        warp_affine=resampling.warp_affine,
        hog=hog.hog,
        strided_hog=hog.strided_hog,
        grid_surf=surf.grid_surf,
        lbp=lbp.lbp,
        integral_image=integral.integral_image,
        assign_words=words.assign_words,
        project=project.project,
        create_kmeans_state=words.CudaKMeansState,
    )


def get_backend(array: object) -> Backend:
    """Return the back end for the device that holds `array`. On a GPU, its entries run there, on the array's stream."""
    if type(array) is np.ndarray or not is_on_gpu(array):
        return CPU
    return Backend._make(partial(_call_on_device, array, entry) for entry in _load_cuda_backend())


def _call_on_device(array: DeviceArray, entry: Callable[..., object], *arguments: object) -> object:
    with use_device(array):
        return entry(*arguments)
