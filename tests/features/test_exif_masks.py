"""The mask of an image with an EXIF orientation selects the same region in every format and feature."""

import nrrd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import fastcxr
from fastcxr.io.image.geometry import revert_orientation
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.mask_matching import read_matching_mask
from fastcxr.io.masks import _warn_of_ambiguous_layout
from fastcxr.io.reader import decode_image

IMAGE = fastcxr.draw_phantom(size=160)[:, 8:-8]
MASK = np.pad(np.ones((40, 30), np.uint8), ((30, 90), (20, 94)))
MEAN_PARAMETERS = {"imageType": {"Original": {}}, "featureClass": {"firstorder": ["Mean"]}}


def save_with_orientation(pixels, orientation, path):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(np.ascontiguousarray(revert_orientation(pixels, orientation))).save(path, exif=exif)
    return path


def read_region(mask_source, image_path, mask_column="mask"):
    image = decode_image(image_path, ReadOptions())
    return read_matching_mask(mask_source, image, ReadOptions(), mask_column, None).foreground


@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_matching_mask_reorients_stored_layout(tmp_path, orientation):
    image_path = save_with_orientation(IMAGE, orientation, tmp_path / "image.png")
    stored_mask = revert_orientation(MASK, orientation)
    nrrd.write(nrrd_path := str(tmp_path / "mask.nrrd"), stored_mask.T)
    run_lengths = " ".join(f"{index + 1} 1" for index in np.flatnonzero(stored_mask))

    assert_array_equal(read_region(nrrd_path, image_path), MASK)
    assert_array_equal(read_region(run_lengths, image_path, "mask:chexmask"), MASK)
    assert_array_equal(read_region(save_with_orientation(MASK, orientation, tmp_path / "mask.png"), image_path), MASK)


@pytest.mark.parametrize(("orientation", "is_ambiguous"), [(1, False), (3, True), (6, False)])
def test_read_matching_mask_warns_if_untagged_mask_is_ambiguous(tmp_path, caplog, orientation, is_ambiguous):
    _warn_of_ambiguous_layout.cache_clear()
    Image.fromarray(MASK).save(tmp_path / "mask.png")

    region = read_region(tmp_path / "mask.png", save_with_orientation(IMAGE, orientation, tmp_path / "image.png"))

    assert_array_equal(region, MASK)
    assert ("EXIF" in caplog.text) == is_ambiguous


def test_lungs_command_writes_masks_that_every_feature_aligns(run, tmp_path):
    paths = [str(save_with_orientation(IMAGE, code, tmp_path / f"{code}.png")) for code in (1, 2, 3, 6)]
    pd.DataFrame({"path": paths}).to_csv(tmp_path / "images.csv", index=False)
    run("lungs", tmp_path / "images.csv", "-o", tmp_path / "output")
    table = pd.DataFrame({"path": paths, "mask": sorted(map(str, (tmp_path / "output" / "masks").iterdir()))})

    for extractor in (fastcxr.Radiomics(mask_column="mask"), fastcxr.PyRadiomics(MEAN_PARAMETERS, mask_column="mask")):
        features = extractor.fit_transform(table)
        assert_allclose(features, features[[0] * len(paths)], rtol=1e-5)


@pytest.mark.parametrize("is_mask_flipped", [False, True])
def test_pyradiomics_reads_bottom_up_tiff_as_itk_does(tmp_path, is_mask_flipped):
    image_path = save_with_orientation(IMAGE, 4, tmp_path / "image.tif")
    mask_path = save_with_orientation(MASK, 4 if is_mask_flipped else 1, tmp_path / "mask.tif")

    result = fastcxr.PyRadiomics(MEAN_PARAMETERS).execute(image_path, mask_path)

    assert result["original_firstorder_Mean"] == pytest.approx(IMAGE[MASK > 0].mean())
