"""Classifies directory and archive names as splits, label candidates, or names of patients, visits and shards."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from fastcxr.io.filesystem import ARCHIVE_SUFFIX

SPLIT_NAME = re.compile(
    r"(?i)(?:stage[ _-]?\d+[ _-]?)?(train(?:ing)?|test(?:ing)?|val|valid|validation)(?:[ _-]?(?:set|data|images))?"
)
_PATIENT_NAME = re.compile(
    r"(?i)(patient|pat|pa|pt|p|pid|person|subject|subj|sub|participant|case|mrn|id)([ _-]?(id|no))?[ _#-]?\d+"
    r"|sub-[a-z]*\d[a-z\d]*"
)
_BIDS_SUBJECT = re.compile(r"(?:^|/)(sub-[a-zA-Z\d]+)_[^/]*$")
# Directories that only contain files: images/, images_001/, CXR_png/, study1/, visit_2/, dates, UIDs, UUIDs, hashes.
_CONTAINER_NAME = re.compile(
    r"(?i)((cxr|images?|imgs?|data|files|pngs?|jpe?gs?|dicoms?|dcm|batch|part|shards?|chunk)[ _-]*)+\d*"
    r"|(study|stu|st|series|ser|se|s|exam|scan|acc|accession|visit|session|ses|timepoint|tp|encounter)[ _#-]?\d+"
    r"|ses-[a-z\d]+|sourcedata|rawdata|chexpert-v1\.0 batch.*"
    r"|\d[\d._-]{4,}\d|(?=.*\d)[\da-f]{8,}(-[\da-f]{4,})*"
)
# Below a patient, these name a visit or a series too.
_VISIT_NAME = re.compile(
    r"(?i)\d[\d._-]{5,}.*|.*\d{5}.*|(v|t|d|day|week|month|year)[ _-]?\d+"
    r"|(baseline|follow[ _-]?up|admission|discharge|pre|post|prior|current|frontal|lateral|pa|ap)[ _-]?\d*"
)
_CLASS_WORD = re.compile(r"(?i)class|label|grade|stage|score|severity|level|type|categor|group|\bage|dose|rads")
_NUMBER = re.compile(r"\d+")
_MAX_NUMBERED_CLASSES, _MIN_UNPADDED_SERIES = 20, 10
_MAX_MEDIAN_PATIENT_IMAGES = 50  # larger directories are batches


def is_container_name(name: str) -> bool:
    """Return whether `name` matches the pattern of a patient, visit, batch or file format."""
    return bool(_CONTAINER_NAME.fullmatch(name) or _PATIENT_NAME.fullmatch(name))


def _find_serial_names(directories: Iterable[str]) -> set[tuple[int, str]]:
    """Return (depth, name) of the components that differ from others at their depth only in a serial number."""
    series = defaultdict(list)
    for depth, name in {component for directory in directories for component in enumerate(directory.split("/"))}:
        if _NUMBER.search(name) and not _CLASS_WORD.search(name):
            series[depth, _NUMBER.sub("#", name)].append(name)
    return {
        (depth, name) for (depth, template), names in series.items() if _is_serial(template, names) for name in names
    }


def _is_serial(template: str, names: list[str]) -> bool:
    is_archive = bool(ARCHIVE_SUFFIX.search(template))
    if len(names) == 1:
        return is_archive and bool(re.search(r"(?<!\d)0\d\d", names[0]))
    number_columns = zip(*map(_NUMBER.findall, names), strict=True)
    numbers = {number for column in number_columns if len(set(column)) > 1 for number in column}
    if any(len(number) > 2 or (len(number) == 2 and number.startswith("0")) for number in numbers):
        return True
    if is_archive and not template.startswith("#"):
        return True
    # Class indices and scores start at 0.
    return len(names) > _MAX_NUMBERED_CLASSES or (len(names) >= _MIN_UNPADDED_SERIES and "0" not in numbers)


def find_label_candidates(paths: Sequence[str]) -> dict[str, list[str]]:
    """Return, for the directory of each path, the components that may name a split or a class, outermost first."""
    directories = dict.fromkeys(path.rpartition("/")[0] for path in paths)
    serial_names = _find_serial_names(directories)
    bids_subjects = {match[1] for path in paths if "sub-" in path and (match := _BIDS_SUBJECT.search(path))}

    def iterate_candidates(directory: str) -> Iterable[str]:
        is_below_patient = False
        for depth, component in enumerate(directory.split("/") if directory else ()):
            name = ARCHIVE_SUFFIX.sub("", component)
            is_patient = bool(_PATIENT_NAME.fullmatch(name))
            if name == "derivatives" or name in bids_subjects or (is_patient and name.startswith("sub-")):
                return  # in BIDS, only pipelines, sessions and data types follow
            if (depth, component) in serial_names:
                is_below_patient |= is_patient or _may_be_patient_id(component)
                yield from filter(SPLIT_NAME.fullmatch, re.findall("[a-zA-Z]+", name))
            elif is_container_name(name):
                is_below_patient |= is_patient
            elif name and not (is_below_patient and _VISIT_NAME.fullmatch(name)):
                yield name

    return {directory: list(iterate_candidates(directory)) for directory in directories}


def find_path_patients(paths: Sequence[str], include_serial_names: bool) -> list[str] | None:
    """Return the patient ID in each of `paths`, or None if most have none. A path without an ID is used as its ID.

    With `include_serial_names`, any numbered directory counts, such as 0001/ or LIDC-0001/.
    """
    directories = [path.replace("\\", "/").rpartition("/")[0] for path in paths]
    components = {directory: list(enumerate(directory.split("/"))) for directory in set(directories)}
    names = {name for parts in components.values() for name in parts}
    patient_names = {(depth, name) for depth, name in names if _PATIENT_NAME.fullmatch(ARCHIVE_SUFFIX.sub("", name))}
    # MIMIC nests p10000032 in p10, so the innermost patient name counts. Visits are nested in numbered patients.
    searches = [(patient_names, -1)]
    if include_serial_names:
        serial_names = {(depth, name) for depth, name in _find_serial_names(components) if _may_be_patient_id(name)}
        searches.append((serial_names, 0))
    candidates = []
    if "sub-" in paths[0]:
        candidates.append([match[1] if (match := _BIDS_SUBJECT.search(path)) else "" for path in paths])
    for matching_names, index in searches:
        if matching_names:
            matches = {key: [name for name in parts if name in matching_names] for key, parts in components.items()}
            patients = {key: ARCHIVE_SUFFIX.sub("", parts[index][1]) if parts else "" for key, parts in matches.items()}
            candidates.append([patients[directory] for directory in directories])
    for column in candidates:
        counts = Counter(filter(None, column))
        if (
            len(counts) > 1
            and counts.total() > len(paths) / 2
            and median(counts.values()) <= _MAX_MEDIAN_PATIENT_IMAGES
        ):
            return [patient or path for patient, path in zip(column, paths, strict=True)]
    return None


def _may_be_patient_id(name: str) -> bool:
    if name.isdecimal():
        return not re.fullmatch(r"(19|20)\d\d([01]\d([0-3]\d)?)?", name)  # a year, month or date
    is_shard = ARCHIVE_SUFFIX.search(name) or re.match(r"(?i).*(shard|train|test|val|fold)", name)
    return not (is_shard or _CONTAINER_NAME.fullmatch(name))
