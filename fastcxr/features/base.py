"""Base classes of feature extractors. `ImageTransformer` runs one or more `Feature`s, and `Feature` is its subclass.

They implement scikit-learn's transformer protocol without inheriting from it, so that extraction need not import it.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from fastcxr._utils.messages import track_progress
from fastcxr._utils.registration import Migration
from fastcxr._utils.typing import FeatureMatrix, Indices
from fastcxr._utils.validation import validate_int_pair, validate_names
from fastcxr.exceptions import ImageError, InputError, ParameterError
from fastcxr.features.batch_extractor import PROGRESS_LABEL, BatchExtractor, find_withheld
from fastcxr.features.estimator_protocol import DataclassEstimator, TransformOutput
from fastcxr.features.gpu_batch import transform_gpu_stack
from fastcxr.features.outcomes import (
    format_image_name,
    format_non_finite_features,
    is_reportable,
    validate_image_records,
)
from fastcxr.features.parameters import RUNTIME_DEFAULTS, to_json_value
from fastcxr.features.prefetching import prefetch_sources
from fastcxr.features.preprocessing import (
    ImageCollection,
    ImageLoader,
    LazySequence,
    MaskKey,
    PreparedImage,
    Shape,
    Source,
    View,
    drop_channel_axis,
    is_dataframe,
    resolve_lung_weights,
    to_source_sequence,
)
from fastcxr.io.image.types import DecodedImage, ImageRecord, ReadOptions
from fastcxr.kernels.device import DeviceArray, is_on_gpu, to_gpu, use_input_device
from fastcxr.kernels.internal import NativeFeature, check_pixel_count
from fastcxr.linalg.samples import Samples, unpack_samples

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, NDArray
    from sklearn.utils import Tags

IntOrPair = int | tuple[int, int]

DEFAULT_SIZE = 400
_DEFAULT_MIN_SIDE_LENGTH = 32
# A subclass that defines one of these changes the values, so an inherited `native_feature` no longer computes them.
_VALUE_MEMBERS = frozenset({"describe", "compute_features", "write_features", "feature_names", "n_features"})

FEATURE_TYPES: dict[str, type[ImageTransformer]] = {}  # every subclass that defines `name`, by that name


class ImageTransformer(DataclassEstimator):
    """Transforms image sources, an image stack or a DataFrame with a "path" column into one float32 row per image."""

    name: ClassVar[str] = ""
    version: ClassVar[int] = 1
    migrations: ClassVar[Mapping[int, Migration]] = {}
    learned: ClassVar[tuple[str, ...]] = ()
    learns_labels: ClassVar[bool] = True  # whether the fitted attributes can leak the training labels
    suits: ClassVar[tuple[str, str]] = ("none", "linear-svm")  # the default reducer and classifier
    mixed_units: ClassVar[bool] = False

    _: KW_ONLY
    align: str | None = None
    read_options: dict[str, Any] | None = None
    n_jobs: int | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = vars(cls).get("name", "")  # the name is not inherited
        if not cls.name:
            return
        registered_module = FEATURE_TYPES.get(cls.name, cls).__module__
        if registered_module != cls.__module__:
            raise InputError(
                f"The feature name {cls.name!r} is already registered by {registered_module}. Choose another name."
            )
        FEATURE_TYPES[cls.name] = cls

    def get_transformers(self) -> list[ImageTransformer]:
        """Return the transformers of a union, flattened, or `[self]` for any other transformer."""
        return [self]

    def get_extractors(self) -> list[Feature]:
        """Return the `Feature` objects that compute the output, in column order."""
        raise NotImplementedError

    def get_recorded_parameters(self) -> dict[str, Any]:
        """Return, as JSON values, the parameters that determine the features of a prepared image."""
        parameters = {name: value for name, value in self.get_params(False).items() if name not in RUNTIME_DEFAULTS}
        if self.version != 1:
            parameters["version"] = self.version
        return dict(to_json_value(parameters))

    def resolve_parameters(self) -> Self:
        """Return a copy for saving, in which aliases such as `align="lungs"` are replaced by exact values."""
        return copy.copy(self).set_params(align=resolve_lung_weights(self.align, "align"))

    def get_runtime_parameter(self, name: str) -> Any:
        """Return the value of `name` ("read_options", "n_jobs" or "device") that applies to all extractors."""
        return getattr(self, name, RUNTIME_DEFAULTS[name])

    def get_read_options(self) -> ReadOptions:
        """Validate the `read_options` parameter, and return it as `ReadOptions`."""
        options = self.get_runtime_parameter("read_options") or {}
        valid_keys = [option.name for option in fields(ReadOptions)]
        if not (isinstance(options, Mapping) and set(options) <= set(valid_keys)):
            raise ParameterError(
                f"read_options must be a dict with keys among {', '.join(valid_keys)}, not {options!r}."
            )
        return ReadOptions(**options)

    def make_batch_extractor(
        self, compute_hashes: bool = False, extra_extractors: Sequence[Feature] = (), check_views: bool = False
    ) -> BatchExtractor:
        """Return a `BatchExtractor` for the fitted extractors, followed by `extra_extractors`.

        It also prepares the views of the unfitted extractors, without running them.
        """
        extractors = self.get_extractors()
        fitted = [extractor for extractor in extractors if extractor.is_fitted]
        unfitted = [extractor for extractor in extractors if not extractor.is_fitted]
        device = self.get_runtime_parameter("device")
        options = self.get_read_options()
        return BatchExtractor([*fitted, *extra_extractors], options, device, compute_hashes, unfitted, check_views)

    def fit(self, X: ImageCollection, y: ArrayLike | None = None) -> Self:
        """Validate the parameters, and fit the extractors that have learned attributes on the images `X`.

        Parameters
        ----------
        X : sequence of images, array of shape (n_images, rows, columns), or DataFrame
            An image is a 2-D array or any source that `read_image` accepts. A DataFrame lists the images in its column
            "path".
        y : array-like of shape (n_images,), optional
            The class labels, for extractors that learn from them.

        Returns
        -------
        self
        """
        sources = self.infer_native_shapes(X, reset=True)
        infer_attributes(self, sources, reset=True)
        self.make_batch_extractor()  # validates the parameters
        return self._fit_sources(sources, range(len(sources)), y)

    def _fit_sources(self, sources: Sequence[Source], rows: range | Indices, y: ArrayLike | None) -> Self:
        def get_images(extractor: Feature) -> LazySequence:
            return LazySequence(partial(extractor.prepare_image, sources, options=self.get_read_options()), rows)

        return self.fit_prepared_images(get_images, y)

    def fit_prepared_images(self, get_images: Callable[[Feature], Sequence[Any]], y: ArrayLike | None) -> Self:
        """Fit each extractor that has learned attributes on the prepared images `get_images(extractor)`."""
        for extractor in self.get_extractors():
            if not extractor.learned:
                continue
            runtime_parameters = {
                name: self.get_runtime_parameter(name) for name in RUNTIME_DEFAULTS if hasattr(extractor, name)
            }
            fitted_copy = copy.copy(extractor)
            fitted_copy.set_params(**runtime_parameters)
            fitted_copy.learn(get_images(extractor), y)
            for name in extractor.learned:
                extractor.set_fitted_attribute(name, getattr(fitted_copy, name))
        return self

    def infer_native_shapes(
        self, X: ImageCollection, reset: bool = False, known_shape: Shape | None = None
    ) -> Sequence[Source]:
        """Set `native_shape_` on the fixed-size extractors with `size=None`, and return the sources of `X`.

        The shape is `known_shape`, or else that of the first usable image. `reset` overwrites an existing shape.
        """
        sources = (
            LazySequence(lambda row: to_gpu(X[row]).get(), range(len(X))) if is_on_gpu(X) else to_source_sequence(X)
        )
        for extractor in self.get_extractors():
            if extractor.size is None and not extractor.any_size and (reset or extractor.native_shape_ is None):
                known_shape = known_shape or _read_first_shape(sources, self.get_read_options())
                extractor.set_fitted_attribute("native_shape_", known_shape)
        return sources

    @use_input_device
    def transform(self, X: ImageCollection) -> TransformOutput:
        """Return the features of the images `X`.

        Parameters
        ----------
        X : sequence of images, array of shape (n_images, rows, columns), or DataFrame
            An image is a 2-D array or any source that `read_image` accepts. A DataFrame lists the images in its column
            "path".

        Returns
        -------
        float32 ndarray of shape (n_images, n_features)
        """
        transformer, sources = self._prepare_input(X)
        if is_on_gpu(X):
            return transformer._transform_on_gpu(drop_channel_axis(to_gpu(X)))
        return transformer._wrap_output(transformer._transform_sources(sources), X)

    def iterate_batches(
        self, X: ImageCollection, answer_unsure: bool = False, requires_frontal: bool | None = None
    ) -> Iterator[tuple[TransformOutput, NDArray[np.bool_]]]:
        """Yield the output of `transform(X)` in batches, each with the mask that `find_withheld` returns.

        If any image is unusable, the error that lists all such images is raised after the last batch.
        """
        transformer, sources = self._prepare_input(X)
        batch_extractor = transformer.make_batch_extractor(check_views=bool(requires_frontal) and not answer_unsure)
        n_jobs = self.get_runtime_parameter("n_jobs")
        reportable_records: dict[int, ImageRecord] = {}
        has_failed = False
        with (
            prefetch_sources(sources, batch_extractor.loader, n_jobs),
            track_progress(PROGRESS_LABEL, len(sources), "images") as advance_progress,
        ):
            for rows in batch_extractor.split_batches(len(sources), n_jobs) or [range(0)]:
                features, records = transformer._compute_batch(batch_extractor, sources, rows)
                reportable_records.update(
                    (row, record) for row, record in zip(rows, records, strict=True) if is_reportable(record)
                )
                has_failed = has_failed or any(record.error for record in records)
                if not has_failed:
                    table = X.iloc[rows.start : rows.stop] if is_dataframe(X) else None
                    is_withheld = find_withheld(records, batch_extractor.extractors, answer_unsure, requires_frontal)
                    yield transformer._wrap_output(features, table), is_withheld
                advance_progress(len(rows))
        validate_image_records(reportable_records, sources)

    def _compute_batch(
        self, batch_extractor: BatchExtractor, sources: Sequence[Source], rows: range
    ) -> tuple[NDArray[np.float32], list[ImageRecord]]:
        if isinstance(sources, np.ndarray) and sources.ndim == 3 and not batch_extractor.loader.lung_weights:
            # A subclass may process a whole stack in one call. After an error, `extract_batch` finds the failed rows.
            with suppress(ImageError):
                return self._transform_sources(sources[rows.start : rows.stop]), [ImageRecord()] * len(rows)
        is_list = isinstance(sources, list | tuple)  # whose files can be prefetched
        batch_sources = sources[rows.start : rows.stop] if is_list else LazySequence(sources.__getitem__, rows)
        features, records, _ = batch_extractor.extract_batch(batch_sources, self.get_runtime_parameter("n_jobs"))
        return features, records

    def _get_passthrough_columns(self) -> tuple[str, ...]:
        return validate_names(getattr(self, "columns", None) or (), "columns")

    def _prepare_input(self, X: ImageCollection) -> tuple[Self, Sequence[Source]]:
        """Validate `X`. Return a transformer whose native shapes are set, and the sources of `X`."""
        columns = self._get_passthrough_columns()
        if columns and not (is_dataframe(X) and set(columns) <= set(X.columns)):
            raise InputError(f"X must be a DataFrame with the columns path and {', '.join(columns)}.")
        self._check_is_fitted()
        has_native_size = any(extractor.size is None for extractor in self.get_extractors())
        transformer = copy.deepcopy(self) if has_native_size else self
        return transformer, transformer.infer_native_shapes(X)

    def _wrap_output(self, features: NDArray[np.float32], X: ImageCollection) -> TransformOutput:
        if columns := self._get_passthrough_columns():
            return Samples(features, X[list(columns)])
        return self._convert_to_output_container(features, X)

    def _transform_sources(self, sources: Sequence[Source]) -> NDArray[np.float32]:
        return self.make_batch_extractor().transform(sources, self.get_runtime_parameter("n_jobs"))

    def fit_transform(self, X: ImageCollection, y: ArrayLike | None = None) -> TransformOutput:
        """Fit on the images `X` and the labels `y`, and return the features of `X`.

        Parameters
        ----------
        X, y
            As for `fit`.

        Returns
        -------
        float32 ndarray of shape (n_images, n_features)
        """
        images = list(X) if isinstance(X, Iterator) else X
        features = self.fit(images, y).transform(images)
        if y is None or not self.is_supervised():
            return features

        def refit_features(train_indices: Indices) -> FeatureMatrix:
            """Return the features of all images from a copy that is fitted on `train_indices` only."""
            transformer = copy.deepcopy(self)
            sources = self.infer_native_shapes(images)
            transformer._fit_sources(sources, train_indices, np.asarray(y)[train_indices])
            return np.asarray(transformer.transform(images))

        samples = unpack_samples(features)
        return replace(samples, refit=refit_features).pack() if isinstance(samples.matrix, np.ndarray) else features

    def is_supervised(self) -> bool:
        """Return whether any extractor is fitted on the labels, and so must be refitted in inner folds."""
        return any(extractor.learned and extractor.learns_labels for extractor in self.get_extractors())

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> NDArray[np.object_]:
        """Return the name of each output column.

        Parameters
        ----------
        input_features : None
            Ignored.

        Returns
        -------
        ndarray of str
        """
        names_by_extractor = [extractor.feature_names() for extractor in self.get_extractors()]
        first_names = [names[0] for names in names_by_extractor]
        all_names: list[str] = []
        for index, names in enumerate(names_by_extractor):
            # Two extractors of the same type need a suffix to make their names unique.
            suffix = f"#{index + 1}" if first_names.count(names[0]) > 1 else ""
            all_names.extend(name + suffix for name in names)
        return np.array(all_names, object)

    def _transform_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        batch_extractor = self.make_batch_extractor()
        extractors, loader = batch_extractor.extractors, batch_extractor.loader
        if loader.lung_weights or not all(extractor.supports_gpu for extractor in extractors):
            raise InputError(
                "X is on a GPU, which only unaligned HOG, BagOfFeatures and timm networks support. Copy X to the host."
            )
        if stack.ndim != 3 or min(np.subtract(stack.shape[1:], loader.min_shape)) < 0:
            raise InputError(
                f"X must be a stack of greyscale images of at least {loader.min_shape} pixels, not an array of shape "
                f"{stack.shape}."
            )
        return transform_gpu_stack(extractors, stack)

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {type(self).__name__} instance is not fitted yet. Call fit first.")

    def set_fitted_attribute(self, name: str, value: object) -> None:
        """Set the attribute `name` on this transformer, and on its original if a union copied it."""
        for transformer in (self, getattr(self, "_original", self)):
            setattr(transformer, name, value)

    def __sklearn_is_fitted__(self) -> bool:
        return all(
            hasattr(transformer, name) for transformer in self.get_transformers() for name in transformer.learned
        )

    def __sklearn_tags__(self) -> Tags:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float32"]),
            input_tags=InputTags(two_d_array=False, three_d_array=True, string=True),
            requires_fit=any(transformer.learned for transformer in self.get_transformers()),
        )


def infer_attributes(transformer: ImageTransformer, sources: Sequence[Source], reset: bool = False) -> None:
    """Let each extractor set the attributes that depend on the format of `sources`. `reset` overwrites them."""
    for extractor in transformer.get_extractors():
        extractor._infer_attributes(sources, reset)


def _read_first_shape(sources: Sequence[Source], options: ReadOptions) -> Shape:
    """Return the shape of the first image in `sources` that can be decoded."""
    cause = "The input is empty."
    for row in range(len(sources)):
        try:
            height, width = ImageLoader(options).load_image(sources[row]).pixels.shape
            return height, width
        except (ImageError, OSError) as error:
            cause = f"Last error: {error}"
    raise ImageError(f"size=None needs the shape of a usable image, but there is none. {cause}")


class Feature(ImageTransformer):
    """Base class of feature extractors, which are scikit-learn transformers. Subclass it to add custom features.

    Declare each parameter as an annotated attribute with a default, and implement `feature_names` and `describe`.

    Parameters
    ----------
    size : int, (rows, columns) or None
        Every image is resized to this shape, then min-max scaled to [0, 1]. None keeps the native size.
    align : "lungs", optional
        Warp each image so that its lung outline matches the mean outline.
    read_options : dict, optional
        Keyword arguments of `fastcxr.read_image`.
    n_jobs : int, optional
        The number of threads. Defaults to all CPUs available to this process, and never changes the result.

    Attributes
    ----------
    name : str
        The identifier of this feature type on the command line, in stores and in model files.
    version : int
        Increment it when the values, parameters or learned attributes change. Stores and models of an earlier version
        are then rejected, unless `migrations` upgrades them.
    migrations : dict
        Maps a version to a function `(parameters, fitted)` that changes both dicts in place, so that the next version
        gives the same values. For a store, `fitted` is empty.
    learned : tuple of str
        The names of the attributes that `learn` sets, if any. They are saved in model files.
    suits : (str, str)
        The names of the default reducer and classifier.
    mixed_units : bool
        Whether the features must be standardised before any reducer.
    any_size : bool
        Whether images may differ in size with `size=None`. If False, `shape` is that of the first image.
    supports_occlusion : bool
        Whether blurring a patch removes its evidence. If False, attribution maps require `locate_contributions`.

    Returns
    -------
    float32 ndarray of shape (n_images, n_features)
        From `transform`. `get_feature_names_out` names the columns.

    Examples
    --------
    >>> import fastcxr
    >>> images = [fastcxr.draw_phantom(patient) for patient in range(4)]
    >>> class StandardDeviation(fastcxr.Feature):
    ...     def feature_names(self):
    ...         return ["std"]
    ...
    ...     def describe(self, image):
    ...         return [image.std()]
    >>> StandardDeviation().transform(images).shape
    (4, 1)
    """

    any_size: ClassVar[bool] = True
    supports_occlusion: ClassVar[bool] = True
    inferred_attributes: ClassVar[tuple[str, ...]] = ("native_shape_",)  # set from the input, without learning
    # Whether the last column is 0 for an image whose values are withheld. A model then withholds its prediction.
    has_validity_column: ClassVar[bool] = False
    native_shape_ = None  # type: Shape | None

    _: KW_ONLY
    size: IntOrPair | None = DEFAULT_SIZE

    def feature_names(self) -> list[str]:
        """Return the name of each value that `describe` returns.

        Returns
        -------
        list of str
        """
        raise NotImplementedError(f"{type(self).__name__} must define feature_names.")

    def describe(self, image: NDArray[np.float32]) -> ArrayLike:
        """Return the feature vector of one prepared, read-only `image`. Several threads call this concurrently.

        Raise `fastcxr.ImageError` to reject this image. Any other exception stops the run.

        Parameters
        ----------
        image : float32 ndarray of shape (rows, columns)
            Resized to `size`, and min-max scaled to [0, 1].

        Returns
        -------
        array-like of shape (n_features,)
        """
        raise NotImplementedError(f"{type(self).__name__} must define describe.")

    def learn(self, images: Sequence[NDArray[np.float32]], y: ArrayLike | None) -> None:
        """Set the attributes named in `learned` from the prepared training `images`. It is called once per fold.

        Parameters
        ----------
        images : sequence of float32 ndarray
            As `describe` receives them.
        y : array-like of shape (n_images,) or None
            The labels that were passed to `fit`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define learn.")

    def check(self) -> None:
        """Validate the parameters. Override it to validate those of a subclass.

        Raises
        ------
        ValueError
            If a parameter is invalid.
        """
        height, width = self.shape or (1, 1)
        check_pixel_count(height, width, "size")

    def validate_parameters(self) -> None:
        """Call `check`, and re-raise a subclass's ValueError as ParameterError, so that it is reported as bad input."""
        try:
            self.check()
        except ValueError as error:
            if isinstance(error, InputError) or type(self).check.__module__.startswith("fastcxr."):
                raise
            raise ParameterError(f"{type(self).__name__}: {error}") from error

    def _infer_attributes(self, sources: Sequence[Source], reset: bool) -> None:
        """See `infer_attributes`. `resolve_parameters` must record what this sets."""

    @cached_property
    def shape(self) -> Any:
        """The (rows, columns) of a prepared image, or None if each image keeps its native shape."""
        if self.size is None and not self.any_size and self.native_shape_ is None:
            raise ParameterError(
                f"{type(self).__name__} has no image shape with size=None until it is fitted. Call fit, or set size."
            )
        return self.native_shape_ if self.size is None else validate_int_pair(self.size, "size")

    @cached_property
    def view(self) -> View:
        """The shape and alignment of the images that `describe` receives."""
        return View(self.shape, resolve_lung_weights(self.align, "align") is not None)

    @property
    def lung_weights(self) -> list[str | None]:
        """The lung finder weights that each parameter of this extractor selects, or None where it selects none."""
        return [resolve_lung_weights(self.align, "align")]

    @property
    def min_shape(self) -> Shape:
        """The minimum accepted image shape. Features of a smaller image would mostly measure the interpolation."""
        height, width = self.shape or (_DEFAULT_MIN_SIDE_LENGTH, _DEFAULT_MIN_SIDE_LENGTH)
        return min(height, _DEFAULT_MIN_SIDE_LENGTH), min(width, _DEFAULT_MIN_SIDE_LENGTH)

    @property
    def n_features(self) -> int:
        return len(self.feature_names())

    @property
    def mask_source(self) -> MaskKey | None:
        """The key in `PreparedImage.masks` of the mask that `compute_features` needs, if any."""
        return None

    @property
    def depends_on_file_header(self) -> bool:
        """Whether files with equal decoded pixels can have different features, through their spacing or scale."""
        return False

    @property
    def is_fitted(self) -> bool:
        return self.__sklearn_is_fitted__()

    @property
    def supports_gpu(self) -> bool:
        return type(self).compute_features_on_gpu is not Feature.compute_features_on_gpu

    def estimate_cpu_seconds(self) -> float:
        """Return the approximate time of `describe` on one core. Cheap work stays on the CPU with `device="cuda"`."""
        return math.inf

    def compute_features_on_gpu(self, stack: DeviceArray) -> DeviceArray:
        """Return the features of a CuPy `stack` of prepared images. Subclasses with GPU support override this."""
        raise NotImplementedError

    def compute_features(self, image: PreparedImage) -> ArrayLike:
        """Return the feature vector of `image`. Subclasses that need its masks or lung outline override this."""
        return self.describe(image.prepared[self.view])

    @cached_property
    def native_feature(self) -> NativeFeature:
        """The native implementation of `compute_features`, which runs without the GIL. Built-in features define it."""
        raise NotImplementedError

    def get_native_feature(self) -> NativeFeature | None:
        """Return `native_feature`, or None if there is none or a subclass overrides the methods that it implements."""
        for cls in type(self).__mro__:
            if "native_feature" in vars(cls) and cls is not Feature:
                return self.native_feature
            if not _VALUE_MEMBERS.isdisjoint(vars(cls)):
                break
        return None

    def get_extractors(self) -> list[Feature]:
        return [self]

    def validate_image(self, image: PreparedImage | DecodedImage) -> None:
        """Raise ImageError if this extractor needs a fixed native shape and `image` has a different one."""
        if self.size is None and not self.any_size and image.pixels.shape != self.shape:
            raise ImageError(
                f"The image shape differs from {self.shape}, and size=None requires equal "
                "shapes. Set size to resize the images."
            )

    def write_features(self, image: PreparedImage, out: NDArray[np.float32]) -> None:
        """Write the features of `image` to `out`, and validate their shape and finiteness."""
        values = self.compute_features(image)
        if np.shape(values) != out.shape:
            raise InputError(
                f"{type(self).__name__}.describe returned shape {np.shape(values)}, but feature_names has length "
                f"{len(out):,}. Return one value per name."
            )
        out[:] = values
        if not np.isfinite(out).all():
            raise ImageError(format_non_finite_features(type(self).__name__))

    def prepare_image(self, sources: Sequence[Source], row: int, options: ReadOptions) -> NDArray[np.float32]:
        """Return `sources[row]` resampled to the view of this extractor. An ImageError includes the image name."""
        try:
            loader = ImageLoader(options, [self.view], self.min_shape, lung_weights=self.lung_weights[0])
            image = loader.load_image(sources[row])
            self.validate_image(image)
        except ImageError as error:
            raise ImageError(f"{format_image_name(sources, row)}: {error}") from error.__cause__
        return image.prepared[self.view]
