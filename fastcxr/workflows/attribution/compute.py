"""The public attribution functions, which validate their input and select a method."""

import numpy as np
from sklearn.pipeline import Pipeline

from fastcxr._utils.messages import suppress_repeated_messages
from fastcxr._utils.parameter_names import format_parameter
from fastcxr.exceptions import NoAttributionError
from fastcxr.features.preprocessing import Source
from fastcxr.models.multilabel import CalibratedFindings
from fastcxr.tasks.selection import get_model_task
from fastcxr.workflows.attribution.contributions import compute_contribution_map, get_training_mean
from fastcxr.workflows.attribution.explained_image import ExplainedImage
from fastcxr.workflows.attribution.labels import resolve_label_index
from fastcxr.workflows.attribution.maps import AttributionMap
from fastcxr.workflows.attribution.occlusion import compute_occlusion_map

_OCCLUSION_CAVEAT = "Occlusion is unreliable for its features, to which a blurred patch looks like an opacity."


def compute_attribution(
    model: Pipeline, image: Source, label: object = None, *, answer_unsure: bool = False
) -> AttributionMap:
    """Return a map of how much each pixel of `image` contributes to the log-odds of `label`.

    The contributions come from the weights of the model, and from the network's feature map or the locations of the
    feature columns. With `remainder`, they sum to the difference from the log-odds of the mean training features, with
    any clinical covariates unchanged. A smooth non-linear classifier is linearised between those two points. For any
    other model, this returns `occlusion_map`.

    Parameters
    ----------
    model : Pipeline
        A fitted recipe.
    image : path, array, or one row of a Dataset or DataFrame
        A model that uses masks or clinical columns requires the row.
    label : optional
        The class or finding to explain, in any letter case. By default, the predicted class, or the finding furthest
        above its threshold.
    answer_unsure : bool
        Also explain an image that the model withholds because of its view or its low lung confidence.

    Returns
    -------
    AttributionMap
        The `image`, a `map` of the same shape, the `label` and its `probability`. Its attribute `method` names the
        method, and `remainder` is the part of the difference that has no location.

    Raises
    ------
    NoAttributionError
        If the image is withheld, or no method is reliable for the model.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, "aligned", positive="opacity")
    >>> attribution = fastcxr.compute_attribution(model, fastcxr.draw_phantom(99, opacity=1), "opacity")
    >>> attribution.map.shape, attribution.method.value
    ((256, 256), 'linear weights')
    """
    label = _resolve_model_label(model, label)
    _validate_baseline(model)
    explained_image = ExplainedImage.load(model, image)
    if explained_image.is_withheld and not answer_unsure:
        raise NoAttributionError(
            f"{explained_image.name}: The model withholds its prediction, because the image may not be an upright "
            f"frontal chest radiograph. To explain it anyway, set {format_parameter('answer_unsure', True)}."
        )
    with suppress_repeated_messages():
        attribution = compute_contribution_map(model, explained_image, label)
    if attribution is not None:
        return attribution
    if not _supports_occlusion(model):
        raise NoAttributionError(
            f"The classifier of the model cannot be linearised. {_OCCLUSION_CAVEAT} Train it with a linear classifier, "
            f"such as {format_parameter('classifier', 'ridge')}."
        )
    return compute_occlusion_map(model, explained_image, label)


def occlusion_map(model: Pipeline, image: Source, label: object = None) -> AttributionMap:
    """Blur one patch of `image` at a time, and return the resulting decrease in the log-odds of `label`.

    A blur with tapered edges removes a patch's detail without adding the edges that a grey square would. To the
    features `aligned` it looks like an opacity, so for those this returns the result of `compute_attribution`.

    Parameters
    ----------
    model, image, label
        As for `compute_attribution`.

    Returns
    -------
    AttributionMap
        The `image`, a `map` of the same shape, the `label` and its `probability`.

    Notes
    -----
    Departures from the references: patches are blurred, not greyed, and the map is of log-odds.

    References
    ----------
    .. [1] Zeiler MD, Fergus R. Visualizing and understanding convolutional networks. Proc ECCV 2014.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> model = fastcxr.train(manifest, fastcxr.make_recipe("hog-dcv", size=128), positive="opacity")
    >>> fastcxr.occlusion_map(model, fastcxr.draw_phantom(99, opacity=1), "opacity").map.shape
    (128, 128)
    """
    label = _resolve_model_label(model, label)
    if not _supports_occlusion(model):
        return compute_attribution(model, image, label, answer_unsure=True)
    return compute_occlusion_map(model, ExplainedImage.load(model, image), label)


def _validate_baseline(model: Pipeline) -> None:
    """Raise NoAttributionError if `model` has neither a baseline for contributions nor reliable occlusion maps."""
    if not _supports_occlusion(model) and get_training_mean(model) is None:
        raise NoAttributionError(
            "The model does not store the mean features of its training images, which are the baseline of a map. "
            f"{_OCCLUSION_CAVEAT} Train a named recipe on the images with this version."
        )


def _supports_occlusion(model: Pipeline) -> bool:
    return all(extractor.supports_occlusion for extractor in model[0].get_extractors())


def _resolve_model_label(model: Pipeline, label: object) -> object:
    """Validate `model`, and return the item of its `classes_` that `label` names, or None for the default."""
    names = get_model_task(model).names
    if label is None:
        return None
    classes: list[object] = list(getattr(model, "classes_", names))
    is_class = not isinstance(label, str) and np.isscalar(label) and label in classes  # 1 names the class 1.0 or True
    index = classes.index(label) if is_class else resolve_label_index(label, names, "`label`")
    if isinstance(model[-1], CalibratedFindings) and model[-1].members_[index] is None:
        raise NoAttributionError(f"The finding {names[index]!r} had too few patients to fit. Choose another finding.")
    return classes[index]
