"""The pipeline of a trained model, which predicts in batches and withholds the same images as `fastcxr.predict`."""

from collections.abc import Callable, Sized
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from fastcxr._utils.messages import suppress_repeated_messages
from fastcxr._utils.typing import Flags, Indices
from fastcxr.exceptions import InputError
from fastcxr.features.base import ImageTransformer
from fastcxr.features.batch_extractor import find_withheld
from fastcxr.features.preprocessing import LazySequence, get_image_source
from fastcxr.features.view_policy import MAX_REJECTED_FRACTION, check_source_views, is_frontal_training_set
from fastcxr.io.image.types import ImageRecord
from fastcxr.kernels.device import is_on_gpu, to_host
from fastcxr.models.cautions import log_cautions
from fastcxr.models.display import build_model_summary, plot_training_counts
from fastcxr.models.training_record import get_training_record
from fastcxr.models.types import TargetArray

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNSURE_LABEL = "unsure"  # the predicted class of a withheld image
_MAX_CHECKED_TRAINING_IMAGES = 256


def get_requires_frontal(model: Pipeline) -> bool | None:
    """Return whether `model` was trained on frontal chest views, or None if its file does not record that."""
    if (requires_frontal := getattr(model, "requires_frontal_", None)) is not None:
        return bool(requires_frontal)
    record = get_training_record(model)
    if record is None or record.unsure_count is None:
        return None
    # The file predates the view check. The lung confidence is low for nearly every image that it rejects.
    return record.unsure_count <= MAX_REJECTED_FRACTION * record.image_count


def _has_final_method(name: str) -> Callable[[Pipeline], bool]:
    return lambda pipeline: hasattr(pipeline.steps[-1][1], name)


class ImagePipeline(Pipeline):
    """A Pipeline that maps images to predictions.

    For a withheld image, probabilities and scores are NaN, the class is "unsure", and each finding is -1. Pass
    `answer_unsure=True` to predict every image. A clone is a plain Pipeline, which withholds nothing, because
    scikit-learn's cross-validation scores clones and its metrics reject NaN.

    Attributes
    ----------
    requires_frontal_ : bool or None
        Whether the training images were frontal chest views, so that images that `check_view` rejects are withheld.
    """

    requires_frontal_: bool | None

    def fit(self, X: Any, y: Any = None, **params: object) -> Self:
        """Fit every step, and set `requires_frontal_` from a sample of the images `X`."""
        extractor = self.steps[0][1]
        if not isinstance(extractor, ImageTransformer):
            return super().fit(X, y, **params)
        X = X if isinstance(X, Sized) or not hasattr(X, "__next__") else list(X)
        super().fit(X, y, **params)
        rows = np.sort(np.random.default_rng(0).permutation(len(X))[:_MAX_CHECKED_TRAINING_IMAGES])
        labels = np.asarray(to_host(y))[rows] if is_classifier(self) else np.empty(0)
        class_masks = (labels == 1).T if labels.ndim == 2 else [labels == label for label in set(labels.tolist())]
        self.requires_frontal_ = is_frontal_training_set(_check_views(extractor, X, rows), class_masks)
        return self

    def __sklearn_clone__(self) -> Pipeline:
        cloned = super().__sklearn_clone__()
        cloned.__class__ = Pipeline
        return cloned

    # A slice keeps this class but has no training record, so it keeps scikit-learn's representations.

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        record = get_training_record(self)
        return build_model_summary(self, record).format_text() if record else str(super().__repr__(N_CHAR_MAX))

    def _repr_html_(self) -> str | None:
        record = get_training_record(self)
        return build_model_summary(self, record).format_html() if record else None

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        if html := self._repr_html_():
            return {"text/plain": repr(self), "text/html": html}
        return dict(super()._repr_mimebundle_(**options))

    def plot(self) -> "Figure":
        """Plot the number of training images of each class or finding.

        Returns
        -------
        matplotlib.figure.Figure
        """
        if (record := get_training_record(self)) is None:
            raise InputError("The pipeline has no training record. Plot a complete model from train or load_model.")
        return plot_training_counts(record)

    @available_if(_has_final_method("predict"))
    def predict(self, X: object, *, answer_unsure: bool = False, **params: object) -> TargetArray:
        """Return the predicted class, findings or score of each image in `X`."""
        return self._apply_method("predict", X, answer_unsure, params)

    @available_if(_has_final_method("predict_proba"))
    def predict_proba(self, X: object, *, answer_unsure: bool = False, **params: object) -> TargetArray:
        """Return the probabilities of each image in `X`."""
        return self._apply_method("predict_proba", X, answer_unsure, params)

    @available_if(_has_final_method("predict_log_proba"))
    def predict_log_proba(self, X: object, *, answer_unsure: bool = False, **params: object) -> TargetArray:
        """Return the log-probabilities of each image in `X`."""
        return self._apply_method("predict_log_proba", X, answer_unsure, params)

    @available_if(_has_final_method("decision_function"))
    def decision_function(self, X: object, *, answer_unsure: bool = False, **params: object) -> TargetArray:
        """Return the decision values of each image in `X`."""
        return self._apply_method("decision_function", X, answer_unsure, params)

    def _apply_method(self, method: str, X: Any, answer_unsure: bool, params: dict[str, object]) -> TargetArray:
        log_cautions(self)
        extractor = self.steps[0][1]
        if not isinstance(extractor, ImageTransformer):  # slices of a pipeline keep its class
            return getattr(super(), method)(X, **params)
        requires_frontal, is_label = get_requires_frontal(self), method == "predict" and is_classifier(self)
        check_is_fitted(self)
        apply_head = getattr(Pipeline(self.steps[1:]), method)
        if is_on_gpu(X):  # extractors that accept a GPU array never use the lungs
            withheld = np.zeros(len(X), dtype=bool)
            if requires_frontal and not answer_unsure:
                withheld = find_withheld(_check_views(extractor, X, np.arange(len(X))), [], False, requires_frontal)
            return _withhold_rows(apply_head(to_host(extractor.transform(X)), **params), withheld, is_label)
        outputs, withheld_masks = [], []
        with suppress_repeated_messages():
            for matrix, withheld in extractor.iterate_batches(X, answer_unsure, requires_frontal):
                outputs.append(apply_head(matrix, **params))
                withheld_masks.append(withheld)
        return _withhold_rows(np.concatenate(outputs), np.concatenate(withheld_masks), is_label)


def _check_views(extractor: ImageTransformer, X: Any, rows: Indices) -> list[ImageRecord]:
    """Return the records of the images `rows` of `X`, with their view checks."""
    sources = extractor.infer_native_shapes(X)
    images = LazySequence(lambda row: get_image_source(sources[row]), rows.tolist())
    return check_source_views(images, extractor.get_read_options(), extractor.get_runtime_parameter("n_jobs"))


def _withhold_rows(output: TargetArray, withheld: Flags, is_label: bool) -> TargetArray:
    if not withheld.any():
        return output
    if not is_label:
        return np.where(withheld if output.ndim == 1 else withheld[:, None], np.nan, output)
    if output.ndim == 2:
        return np.where(withheld[:, None], -1, output)
    return np.where(withheld, UNSURE_LABEL, output.astype(object))
