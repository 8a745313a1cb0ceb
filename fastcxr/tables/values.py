"""Normalises and parses text, missing values, numbers and identifiers in tables."""

import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

BINARY_LABELS = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "x", "+", "++", "+++", "present", "positive", "pos"), 1),
    **dict.fromkeys(("0", "false", "f", "no", "n", "-", "absent", "negative", "neg"), 0),
}

# Dashes and the minus sign become a hyphen. Zero-width spaces and direction marks are deleted.
_TRANSLATION = dict.fromkeys((*range(0x2010, 0x2016), 0x2212), "-") | dict.fromkeys(
    (0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF), ""
)
_PUNCTUATION = re.compile(r"[\W_]+")
_MISSING_MARKERS = {
    *("", "-", "--", "---", "?", ".", "na", "n/a", "n.a.", "n.a", "<na>", "nan", "null", "\\n"),
    *("unk", "unknown", "not known", "missing", "not available", "not recorded"),
}
# Missing among numbers and dates only. `None` is not listed: as a count, it may mean 0.
_NUMERIC_MISSING_MARKERS = {"nat"}
# #N/A, #DIV/0!, #NAME? and their translations, and LibreOffice's Err:502.
_SPREADSHEET_ERROR = re.compile(r"#(n/[abd]|nv|getting_data|[¡¿]?[^\W\d][\w/.]*[!?])|err:\d{3}", re.IGNORECASE)
_PLUS_GRADE = re.compile(r"\(?\+{1,4}\)?|\+ ?/? ?-|-/\+|±")
_NUMBERED_PLUS_GRADE = re.compile(r"[1-4]\+")
_INTEGER_WITH_ZERO_FRACTION = re.compile(r"(-?\d+)[.,]0+")
_EXPONENT_NOTATION = re.compile(r"-?\d([.,]\d+)?e[+-]\d\d")  # as numpy.savetxt and spreadsheets write it
_AMBIGUOUS_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN_NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?|inf|infinity)")
_GROUPED_NUMBER = re.compile(r"([+-]?[1-9]\d{0,2}([ ',.])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_ZERO_PADDED_INTEGER = re.compile(r"0\d+")


def normalize_text(text: str) -> str:
    """Return `text` without differences of letter case, whitespace, Unicode form and dash character."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_TRANSLATION)
    return " ".join(text.casefold().split())


def normalize_persisted_text(text: str) -> str:
    """Return the form in which model files hash patient IDs, and in which format 2 stored categories.

    This is part of the file format and must never change. Compare values with `normalize_text`.
    """
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def normalize_name(name: str) -> str:
    """Return the letters and digits of a normalised column or finding name."""
    return _PUNCTUATION.sub("", normalize_text(name))


def normalize_category(text: str) -> str:
    """Return the comparison key of a label or category. `-1.0` equals `-1`, and `007` differs from `7`."""
    return _normalize_integer(normalize_text(text))


def normalize_identifier(text: str) -> str:
    """Return the comparison key of an ID: as for a category, except that `1,000` and `1.000` differ from `1`."""
    key = normalize_text(text)
    return key if key.isalnum() or _AMBIGUOUS_THOUSANDS.fullmatch(key) else _normalize_integer(key)


def _normalize_integer(key: str) -> str:
    """Return `7` for `7.0` and `7.0e+00`. Any other text is unchanged."""
    if _EXPONENT_NOTATION.fullmatch(key):
        number = Decimal(key.replace(",", "."))
        return str(int(number)) if number == int(number) else key
    match = _INTEGER_WITH_ZERO_FRACTION.fullmatch(key)
    return match[1] if match else key


def is_spreadsheet_error(text: str) -> bool:
    return _SPREADSHEET_ERROR.fullmatch(text) is not None


def is_missing(text: str) -> bool:
    """Return whether `text` marks a missing value. In a categorical column, use `find_missing_values`."""
    key = normalize_text(text)
    return key.replace("_", " ") in _MISSING_MARKERS or is_spreadsheet_error(key)


def is_missing_number(text: str) -> bool:
    """Return whether `text` marks a missing value in a column of numbers or dates."""
    return is_missing(text) or normalize_text(text) in _NUMERIC_MISSING_MARKERS


def is_plus_grade(text: str) -> bool:
    """Return whether `text` is a test result such as `+`, `++` or `+/-`."""
    return _PLUS_GRADE.fullmatch(normalize_text(text)) is not None


def find_missing_values(column_values: Iterable[str]) -> set[str]:
    """Return the values of one column that are missing. `-` is not, if it is that column's negative result."""
    distinct_values = set(column_values)
    missing_values = set(filter(is_missing, distinct_values))
    dashes = {value for value in missing_values if not normalize_text(value).strip("-") and value.strip()}
    if dashes and _is_sign_coded(set(map(normalize_category, distinct_values - missing_values))):
        return missing_values - dashes
    return missing_values


def _is_sign_coded(known_keys: set[str]) -> bool:
    """Return whether a column has plus grades, or positive results (`2+`, `yes`) and no negative one."""
    if any(map(is_plus_grade, known_keys)):
        return True
    positive_keys = {
        key for key in known_keys - {"1"} if BINARY_LABELS.get(key) == 1 or _NUMBERED_PLUS_GRADE.fullmatch(key)
    }
    return bool(positive_keys) and known_keys <= positive_keys | {"trace"}


def encode_categories(column_values: Iterable[str]) -> dict[str, str]:
    """Map each distinct value of a column to its category key, or to "" if it is missing."""
    distinct_values = dict.fromkeys(column_values)
    missing_values = find_missing_values(distinct_values)
    return {value: "" if value in missing_values else normalize_category(value) for value in distinct_values}


def match_categories(column_values: Iterable[str], categories: Iterable[str]) -> dict[str, str]:
    """Map each distinct value to one of a fitted model's `categories`, to "" if missing, or else to its own key."""
    fitted_categories = dict.fromkeys(categories)
    category_by_key = {normalize_category(category): category for category in fitted_categories}

    def match_category(value: str) -> str:
        if (persisted_text := normalize_persisted_text(value)) in fitted_categories:
            return persisted_text
        key = normalize_category(value)
        return category_by_key.get(key, "" if is_missing(value) else key)

    return {value: match_category(value) for value in dict.fromkeys(column_values)}


def parse_decimal(text: str) -> Decimal | None:
    """Return the number in `text`, with a decimal point or comma, or None if it is invalid or ambiguous (`1,234`)."""
    key = normalize_text(text)
    if _PLAIN_NUMBER.fullmatch(key):
        return Decimal(key)
    if _AMBIGUOUS_THOUSANDS.fullmatch(key):
        return None
    if match := _GROUPED_NUMBER.fullmatch(key):
        integer_part, separator, fraction = match.groups("0")
        return Decimal(f"{integer_part.replace(separator, '')}.{fraction}")
    key = key.replace(",", ".")
    return Decimal(key) if _PLAIN_NUMBER.fullmatch(key) else None


def resolve_thousands_separators(column_values: Iterable[str]) -> dict[str, str | None]:
    """Map values such as `4,500` to plain numbers, using the format of the other values, or to None if ambiguous.

    A value that is absent from the result needs no context. `4.500` is never read as 4500: alone in a batch to
    predict, it would be 4.5.
    """
    keys = {value: normalize_text(value) for value in set(column_values)}
    ambiguous_keys = {value: key for value, key in keys.items() if _AMBIGUOUS_THOUSANDS.fullmatch(key)}
    if not ambiguous_keys:
        return {}
    other_numbers = [
        key for value, key in keys.items() if value not in ambiguous_keys and parse_decimal(key) is not None
    ]
    decimal_marks = set(map(_infer_decimal_mark, other_numbers)) - {None}
    if decimal_marks == {","}:
        return {value: None if "." in key else key.replace(",", ".") for value, key in ambiguous_keys.items()}
    # If the only other format is 8.5, then 1,234 may have a decimal comma typed by another person.
    if decimal_marks == {"."} and any("," in key for key in other_numbers):
        return {value: key.replace(",", "") for value, key in ambiguous_keys.items()}
    # A format that writes the decimal 4.500 with trailing zeros would write 800 as 800.000.
    has_integer = not decimal_marks and any(key.lstrip("+-").isdecimal() for key in other_numbers)
    is_point_ambiguous = has_integer and any(key.endswith("0") for key in ambiguous_keys.values())
    return {value: None for value, key in ambiguous_keys.items() if "," in key or is_point_ambiguous}


def _infer_decimal_mark(number_key: str) -> str | None:
    marks = [character for character in number_key if character in ".,"]
    if not marks:
        return None
    is_thousands_separator = marks.count(marks[-1]) > 1
    return {".": ",", ",": "."}[marks[-1]] if is_thousands_separator else marks[-1]


def parse_number(text: str) -> float | None:
    """Return the number in `text`, NaN if it is missing, or None if it is not a number."""
    if (number := parse_decimal(text)) is not None:
        return float(number)
    return math.nan if is_missing_number(text) else None


def compute_equality_key(text: str) -> Decimal | str:
    """Return a key under which numbers are equal by value. A zero-padded integer is a code, and remains text."""
    key = normalize_category(text)
    number = None if _ZERO_PADDED_INTEGER.fullmatch(key) else parse_decimal(text)
    return key if number is None else number
