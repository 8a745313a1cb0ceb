"""Formats the typed values of workbooks, Parquet files and DataFrames as the text that a user sees."""

import datetime
import math
from decimal import Decimal

import numpy as np


def format_typed_value(value: object) -> str:
    """Return `7` for 7.0, a date without midnight, and "" for a null. Integers never get an exponent."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float | np.floating):
        return _format_float(value)
    if value is None or isinstance(value, dict):
        return ""
    if isinstance(value, Decimal):
        return _format_decimal(value)
    if isinstance(value, bytes):
        return _format_bytes(value)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return f"{value / datetime.timedelta(days=1):.15g} days"
    if isinstance(value, list | tuple | set | np.ndarray):
        return repr([format_typed_value(item) for item in (sorted(value) if isinstance(value, set) else value)])
    return str(value)


def may_be_rounded(value: object) -> bool:
    """Return whether `value` is a float so large that its type cannot represent neighbouring integers."""
    if isinstance(value, float):
        return 2**53 <= abs(value) < math.inf
    return isinstance(value, np.float32) and 2**24 <= abs(float(value)) < math.inf


def _format_float(value: float | np.floating) -> str:
    if math.isnan(value):
        return ""
    if value.is_integer():
        # Above 2**53, the digits past the shortest representation are artefacts of binary rounding.
        return str(int(value)) if abs(float(value)) < 2**53 else _format_decimal(Decimal(str(value)))
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _format_decimal(value: Decimal) -> str:
    if value.is_nan():
        return ""
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _format_bytes(value: bytes) -> str:
    """Return UTF-8 text as such, and a binary ID (a UUID or digest) in hexadecimal. Larger blobs are omitted."""
    try:
        text = value.decode().strip().rstrip("\0")
    except UnicodeDecodeError:
        text = None
    if text is not None and "\0" not in text:
        return text
    return value.hex() if len(value) <= 256 else ""
