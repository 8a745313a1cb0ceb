"""The embedding of the lung-aligned image by the packaged chest network."""

from dataclasses import KW_ONLY
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastcxr._utils.parameter_names import format_parameter
from fastcxr._utils.registration import register_description
from fastcxr.exceptions import InputError, ParameterError
from fastcxr.features.base import Feature, IntOrPair
from fastcxr.features.networks.packaged import PackagedNetwork, load_packaged_network
from fastcxr.features.pretraining import NIH_COLLECTION, PretrainingHashes, read_hash_file
from fastcxr.kernels.device import DeviceArray, compute_batch_size, get_namespace

DEFAULT_CHEST_WEIGHTS = "chest-1"
_GPU_BYTES_PER_PIXEL = 256  # an upper bound of the activations and patch matrices that exist at the same time


@register_description(
    "the pooled feature map of a frozen MobileNetV4 network ({weights}), pretrained on NIH ChestX-ray14",
    references=("mobilenet", "nih"),
)
class ChestEmbedding(Feature):
    """The features of the recipe `chest`: the embedding of the lung-aligned image by a small pretrained network.

    The network is a MobileNetV4, trained on the findings of NIH ChestX-ray14. Its weights ship in the package, so it
    needs neither PyTorch nor a download. It runs on ONNX Runtime or, where that is not installed, more slowly on NumPy.

    Parameters
    ----------
    weights : str
        The name of a packaged weights file. Released weights never change.
    device : {"cpu", "cuda"}
        With "cuda", the network runs in batches on the GPU, in CuPy. The lungs are still found on the CPU.
    size : 224
        The input size of the network, which is fixed.
    align : "lungs"
        Images are always aligned to their lungs.
    read_options, n_jobs
        As for `HOG`.

    Returns
    -------
    float32 ndarray of shape (n_images, 384)
        From `transform`: the spatial mean of the feature map. ONNX Runtime, NumPy and CuPy agree up to rounding.

    References
    ----------
    .. [1] Qin D, Leichner C, Delakis M, et al. MobileNetV4: universal models for the mobile ecosystem. Proc ECCV 2024.
    .. [2] Wang X, Peng Y, Lu L, Lu Z, Bagheri M, Summers RM. ChestX-ray8: hospital-scale chest X-ray database and
       benchmarks on weakly-supervised classification and localization of common thorax diseases. Proc CVPR 2017.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> fastcxr.ChestEmbedding().transform(images).shape
    (4, 384)
    """

    name = "chest"
    suits = ("none", "ridge")

    weights: str = DEFAULT_CHEST_WEIGHTS
    _: KW_ONLY
    size: IntOrPair | None = 224
    align: str | None = "lungs"
    device: str = "cpu"

    @property
    def network(self) -> PackagedNetwork:
        return load_packaged_network(self.weights)

    def check(self) -> None:
        super().check()
        input_size = self.network.input_size
        if not self.view.aligned or self.shape != (input_size, input_size):
            raise ParameterError(
                f"The features 'chest' require {format_parameter('align', 'lungs')} and "
                f"size={input_size}, but align is {self.align!r} and size is {self.size!r}. "
                f"For other values, use {format_parameter('recipe', 'hog-dcv')}."
            )

    def resolve_parameters(self) -> Self:
        return super().resolve_parameters().set_params(weights=self.network.path.stem)

    def load_pretraining_hashes(self) -> PretrainingHashes:
        """Return the hashes of the images on which `weights` were fitted and selected."""
        weights_path = self.network.path
        return read_hash_file(weights_path.parent / "pretraining" / weights_path.name, NIH_COLLECTION)

    def feature_names(self) -> list[str]:
        return [f"chest_{index}" for index in range(self.network.channel_count)]

    def describe(self, image: NDArray[np.float32]) -> NDArray[np.float32]:
        return self.network.compute_embedding(image)

    def compute_feature_map(self, prepared_view: ArrayLike) -> NDArray[np.float32]:
        """Return the network's last feature map, whose mean over the last two axes is the embedding.

        Parameters
        ----------
        prepared_view : float32 ndarray of shape (224, 224)
            A lung-aligned image, scaled to [0, 1].

        Returns
        -------
        float32 ndarray of shape (384, 14, 14)
        """
        network, image = self.network, np.asarray(prepared_view, dtype=np.float32)
        expected_shape = (network.input_size, network.input_size)
        if image.shape != expected_shape:
            raise InputError(
                f"prepared_view must be a lung-aligned image of shape {expected_shape}, not {image.shape}."
            )
        if not np.isfinite(image).all():
            raise InputError("prepared_view contains NaN or infinity. Pass finite pixel values.")
        return network.compute_feature_map(image)

    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        batch_size = compute_batch_size(_GPU_BYTES_PER_PIXEL * self.network.input_size**2)
        batches = [stack[start : start + batch_size] for start in range(0, len(stack), batch_size)]
        return get_namespace(stack).concatenate([self.network.compute_stack_embeddings(batch) for batch in batches])
