"""The heart's columns, masks and captions in the outputs of the command `lungs`."""

import cv2
import pandas as pd
import pytest
from dicom_files import make_radiograph, save_dicom
from numpy.testing import assert_array_equal

from fastcxr import draw_phantom, measure_anatomy


def test_lungs_writes_heart_measurements(run, tmp_path):
    (image_directory := tmp_path / "images").mkdir()
    phantom = draw_phantom(3, size=200)
    save_dicom(make_radiograph(phantom, 8, PixelSpacing=[2, 2]), image_directory / "0.dcm")
    for index, image in enumerate([phantom, phantom[:, 42:], phantom[::-1]], 1):
        cv2.imwrite(str(image_directory / f"{index}.png"), image)
    (image_directory / "4.png").write_bytes(b"corrupt")
    run("lungs", image_directory, "-o", output_directory := tmp_path / "out", status=1)

    table = pd.read_csv(output_directory / "lungs.csv")
    assert table["heart_status"].fillna("").tolist() == ["measured", "measured", "cut_off", "rejected_view", ""]
    assert table["cardiothoracic_ratio"].notna().tolist() == [True, True, False, False, False]
    assert table["heart_width_mm"].notna().tolist() == [True, False, False, False, False]
    row, anatomy = table.iloc[0], measure_anatomy(image_directory / "0.dcm")
    assert row.cardiothoracic_ratio == pytest.approx(anatomy.cardiothoracic_ratio, abs=1e-4)
    assert row.thoracic_width_mm == pytest.approx(anatomy.thoracic_width_mm, abs=0.06)
    assert_array_equal(cv2.imread(str(output_directory / row.heart_mask), cv2.IMREAD_UNCHANGED), anatomy.heart_mask)
    page = (output_directory / "lungs.html").read_text("utf-8")
    assert (page.count("Cardiothoracic ratio 0."), page.count("Ratio withheld")) == (2, 2)
