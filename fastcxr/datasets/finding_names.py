"""Recognises the names of radiological findings, to distinguish their columns from other binary columns."""

import re

from fastcxr.tables.values import normalize_name

# The labels of ChestX-ray14, CheXpert, MIMIC-CXR and VinDr-CXR, and other common terms of chest radiology.
_FINDINGS = (
    *("abnormal", "abnormality", "abscess", "air trapping", "aortic aneurysm", "aortic elongation"),
    *("aortic enlargement", "ards", "atelectasis", "bronchiectasis", "bronchiolitis", "bronchitis"),
    *("bronchopneumonia", "bulla", "bullae", "calcification", "cardiomegaly", "cavitation", "cavity", "collapse"),
    *("congestion", "consolidation", "copd", "covid", "covid 19", "cyst", "edema", "effusion", "emphysema"),
    *("enlarged cardiomediastinum", "enlarged heart", "enlarged pa", "fibrosis", "fracture", "granuloma"),
    *("haemothorax", "hemothorax", "hernia", "hilar enlargement", "hydropneumothorax", "hyperinflation", "ild"),
    *("infiltrate", "infiltration", "interstitial lung disease", "large heart", "lesion", "lung cancer"),
    *("lymphadenopathy", "mass", "masses", "mediastinal shift", "mediastinal widening", "nodule", "nodule mass"),
    *("oedema", "opacities", "opacity", "other disease", "other lesion", "pleural other", "pleural thickening"),
    *("pneumomediastinum", "pneumonia", "pneumoperitoneum", "pneumothorax", "scarring", "scoliosis"),
    *("support device", "tb", "tuberculosis", "tumor", "tumour"),
)
_MODIFIERS = (
    *("airspace", "apical", "bacterial", "basal", "bilateral", "calcified", "clavicle", "finding", "ground glass"),
    *("has", "hiatal", "interstitial", "is", "label", "left", "lobar", "lung", "pericardial", "pleural", "pulmonary"),
    *("rib", "right", "subcutaneous", "vascular", "vertebral", "viral"),
)


def _join_alternatives(terms: tuple[str, ...]) -> str:
    return "|".join(term.replace(" ", "") for term in terms)


_FINDING_NAME = (
    rf"(?:{_join_alternatives(_MODIFIERS)}){{0,3}}(?:{_join_alternatives(_FINDINGS)})s?(?:left|right|present|label)?"
)


def is_finding_name(name: str) -> bool:
    """Return whether the whole of `name` is a known finding: "Left pleural effusion", but not "pneumonia_vaccine"."""
    return re.fullmatch(_FINDING_NAME, normalize_name(name)) is not None
