"""Encoding and decoding of image records as the text fields of a store."""

import pytest

from fastcxr.io.image.types import ImageRecord, ImageStatus
from fastcxr.store.migration import decode_image_record, encode_image_record


@pytest.mark.parametrize(
    ("error", "height", "expected_status"),
    [
        ("", "64", ImageStatus.OK),
        ("", "", ImageStatus.PENDING),
        ("the file does not exist. Correct its path, or give its folder with --root.", "0", ImageStatus.MISSING_FILE),
        ("the file is empty.", "0", ImageStatus.FAILED),
    ],
)
def test_decode_image_record_maps_released_errors_to_status(error, height, expected_status):
    assert decode_image_record([error, "", "", height, height, "0", "", "", ""]).status is expected_status


@pytest.mark.parametrize(
    "record",
    [
        ImageRecord.from_missing_file(),
        ImageRecord.from_error("the file is empty.", "0:1"),
        ImageRecord(
            "", "ab", "DICOM (window 0 would hide the picture)", 2, 3, True, "9:1", 0.5, has_ignored_display=True
        ),
    ],
)
def test_decode_image_record_inverts_encode_image_record(record):
    assert decode_image_record(encode_image_record(record)) == record
