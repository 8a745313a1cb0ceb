"""Reproduces the experiments of three papers, and tabulates the results with the published metrics."""

from importlib import import_module
from typing import Any

from fastcxr._utils.validation import validate_choice
from fastcxr.datasets.dataset import DatasetLike
from fastcxr.datasets.loading import ensure_dataset
from fastcxr.features.recipe_specs import PAPERS
from fastcxr.workflows.reproduce.common import Reproduction, Setup


def reproduce(paper: str, data: DatasetLike, **options: Any) -> Reproduction:
    """Run a paper's experiments twice: on folds over images, as published, and on folds over patients.

    Parameters
    ----------
    paper : {"gil2020", "ashour2021", "gayathri2021"}
        The paper whose experiments are run.
    data : Dataset, or any input of `load_dataset`
        The labelled images.
    **options
        `positive` and `normal`: the labels of COVID-19 and of normal radiographs, "covid" and "normal" by default.
        `backbones`: for "gayathri2021", networks in place of the paper's five. `map_labels`, `seed` and
        `skip_unreadable`: as for `evaluate`. `n_jobs` and `read_options`: as for `HOG`.

    Returns
    -------
    Reproduction
        Its `tables` compare the published and the reproduced metrics.

    Notes
    -----
    Departures from the references: every learned step is fitted inside the fold, and the papers' samples cannot be
    rebuilt. docs/methods.md lists the rest.

    References
    ----------
    .. [1] Gil D, Díaz-Chito K, Sánchez C, Hernández-Sabaté A. Early screening of SARS-CoV-2 by intelligent analysis of
       X-ray images. arXiv:2005.13928, 2020.
    .. [2] Ashour AS, Eissa MM, Wahba MA, et al. Ensemble-based bag of features for automated classification of normal
       and COVID-19 CXR images. Biomed Signal Process Control 2021;68:102656.
    .. [3] Gayathri JL, Abraham B, Sujarani MS, Nair MS. A computer-aided diagnosis system for the classification of
       COVID-19 and non-COVID-19 pneumonia on chest X-ray images by integrating CNN with sparse autoencoder and feed
       forward neural network. Comput Biol Med 2022;141:105134.

    Examples
    --------
    >>> import fastcxr
    >>> manifest = fastcxr.write_phantom_study("phantoms", patients=12, size=128)
    >>> fastcxr.reproduce("gil2020", manifest, positive="opacity", normal="clear").title
    'Gil et al. 2020'
    """
    name = validate_choice(paper, "paper", PAPERS)
    return import_module(f"{__name__}.{name}").run_experiments(Setup(ensure_dataset(data), **options))
