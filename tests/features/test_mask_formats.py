"""Masks as GIF, NRRD, NIfTI, MetaImage and run-length text, and masks whose shape differs from the image's."""

import io
import logging

import nibabel
import nrrd
import numpy as np
import pandas as pd
import pytest
from dicom_files import make_radiograph, serialize_dicom
from numpy.testing import assert_array_equal
from PIL import Image

import fastcxr
from fastcxr.features.preprocessing import ImageLoader, SourceWithMasks, read_source_stats
from fastcxr.io import masks
from fastcxr.io.image.types import ReadOptions

Y, X = np.ogrid[:64, :48]
MASK = (np.hypot((X - 14) / 8, (Y - 24) / 16) < 1) | ((X > 30) & (Y > 50))
IMAGE = np.ascontiguousarray(fastcxr.draw_phantom(0, size=64)[:, 8:56])


def load_source(mask, image=IMAGE, column="mask", label=None):
    loader = ImageLoader(ReadOptions(), masks=[(column, label)])
    decoded = loader.decode_source(SourceWithMasks(image, {"mask": mask}))
    return decoded.masks[column, label], decoded.image.spacing


def encode_raster(values, image_format="GIF", **options):
    Image.fromarray(values).save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def encode_nrrd(mask, spacing=1.0, origin=(0, 0, 0)):
    header = {"space": "LPS", "space directions": np.diag([spacing, spacing, 1]), "space origin": np.array(origin)}
    nrrd.write(buffer := io.BytesIO(), mask.T[..., None].astype(np.uint8), header)
    return buffer.getvalue()


def make_nifti(mask, diagonal=(-1, -1, 1, 1)):
    return nibabel.Nifti1Image(mask.T[..., None].astype(np.uint8), np.diag(diagonal).astype(float))


def encode_metaimage(mask):
    header = f"NDims = 2\nDimSize = {mask.shape[1]} {len(mask)}\nElementType = MET_SHORT\nElementByteOrderMSB = True\n"
    return f"{header}ElementDataFile = LOCAL\n".encode() + mask.astype(">i2").tobytes()


def encode_runs(mask, convention):
    flat_mask = mask.ravel("C" if convention == "chexmask" else "F")
    edges = np.flatnonzero(np.diff(np.r_[0, flat_mask, 0]))
    if convention == "coco":
        return str(np.diff(edges, prepend=0, append=mask.size).tolist())
    numbers = np.diff(edges, prepend=0)
    if convention != "siim":
        numbers[::2] = edges[::2] + 1
    return " ".join(map(str, numbers))


ENCODERS = {
    "gif": lambda mask: encode_raster(mask.astype(np.uint8) * 255),
    "bilevel gif": encode_raster,
    "transparent gif": lambda mask: encode_raster(np.dstack([0 * mask] * 3 + [255 * mask]).astype(np.uint8)),
    "nrrd": encode_nrrd,
    "nifti": lambda mask: make_nifti(mask).to_bytes(),
    "nifti in RAS": lambda mask: nibabel.as_closest_canonical(make_nifti(mask)).to_bytes(),
    "nifti with swapped axes": lambda mask: make_nifti(mask).as_reoriented([[1, -1], [0, 1], [2, 1]]).to_bytes(),
    "nifti with placeholder": lambda mask: make_nifti(mask, (1, 1, 1, 1)).to_bytes(),
    "metaimage": encode_metaimage,
}


@pytest.mark.parametrize("name", ENCODERS)
def test_decode_source_reads_mask_in_layout_of_image(name):
    assert_array_equal(load_source(ENCODERS[name](MASK))[0], MASK)
    rotated = serialize_dicom(make_radiograph(IMAGE.astype(np.uint16), PatientOrientation=["F", "R"]))
    assert_array_equal(load_source(ENCODERS[name](MASK), rotated)[0], np.rot90(MASK, -1))


def test_decode_source_selects_grey_value_of_renumbered_gif():
    labels = np.where(MASK, 2, 4 * (Y < 3)).astype(np.uint8)
    for data in (encode_raster(labels, optimize=True), encode_nrrd(labels)):
        assert_array_equal(load_source(data, label=2)[0], MASK)


def test_decode_source_rejects_animated_gif():
    data = encode_raster(MASK, save_all=True, append_images=[Image.fromarray(~MASK)])
    with pytest.raises(fastcxr.ImageError, match="2 frames"):
        load_source(data)


def test_decode_source_warns_once_of_square_mask_without_directions(caplog):
    masks._warn_of_undeclared_axes.cache_clear()
    with caplog.at_level(logging.WARNING, "fastcxr"):
        load_source(make_nifti(MASK[:48]).to_bytes(), IMAGE[:48])
        assert not caplog.records
        for _ in range(2):
            load_source(make_nifti(MASK[:48], (1, 1, 1, 1)).to_bytes(), IMAGE[:48])
    assert len(caplog.records) == 1


@pytest.mark.parametrize("convention", ["kaggle", "chexmask", "siim", "coco"])
def test_decode_source_decodes_run_length_text(convention):
    mirrored = serialize_dicom(make_radiograph(IMAGE.astype(np.uint16), PatientOrientation=["R", "F"]))
    for mask in (MASK, ~MASK, np.random.default_rng(0).random(MASK.shape) < 0.5):
        text = encode_runs(mask, convention)
        assert_array_equal(load_source(text, column=f"mask:{convention}")[0], mask)
        assert_array_equal(load_source(text, mirrored, f"mask:{convention}")[0], mask[:, ::-1])


@pytest.mark.parametrize(
    ("text", "convention"),
    [
        (encode_runs(MASK, "siim"), "kaggle"),
        (encode_runs(MASK, "kaggle"), "siim"),
        ("0 5", "kaggle"),
        ("1 5 9", "siim"),
        ("1 5", "coco"),
        ("1 " + "9" * 400, "siim"),
        ("mask.png", "siim"),
    ],
    ids=range(7),
)
def test_decode_source_rejects_invalid_run_length_text(text, convention):
    with pytest.raises(fastcxr.ImageError):
        load_source(text, column=f"mask:{convention}")


def test_read_source_stats_depends_on_run_length_text():
    assert len({read_source_stats(SourceWithMasks("a.png", {"mask": text})) for text in ("1 5", "1 6")}) == 2


def test_extract_gives_equal_features_for_each_mask_source(tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    (tmp_path / "masks").mkdir()
    make_nifti(MASK).to_filename(tmp_path / "masks" / "a.nii.gz")
    table = pd.DataFrame({"path": ["a.png"], "stem": ["a"], "mask": [encode_runs(MASK, "siim")]})
    table.to_csv(manifest := tmp_path / "table.csv", index=False)
    expected = fastcxr.Radiomics(mask_column="mask").fit_transform(pd.DataFrame({"path": [IMAGE], "mask": [MASK]}))
    for index, column in enumerate(["stem", "mask:siim"]):
        features = fastcxr.Radiomics(mask_column=column)
        fastcxr.extract(manifest, output := tmp_path / f"{index}.zarr", features=features, n_jobs=1)
        assert_array_equal(fastcxr.open_features(output).features[:], expected)
    with pytest.raises(fastcxr.ParameterError, match="run-length"):
        fastcxr.extract(manifest, tmp_path / "unnamed.zarr", features=fastcxr.Radiomics(mask_column="mask"))


@pytest.mark.parametrize("shape", [(128, 96), (55, 41), (301, 226)])
def test_decode_source_resamples_mask_of_same_aspect_ratio(shape):
    resized = Image.fromarray(MASK).resize(shape[::-1], Image.Resampling.NEAREST)
    expected = resized.resize(MASK.shape[::-1], Image.Resampling.NEAREST)
    assert_array_equal(load_source(np.asarray(resized))[0], np.asarray(expected))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK.T, "transposed"),
        (MASK.T[::2, ::2], "transposed"),
        (MASK[:48], "aspect ratios differ"),
        (encode_nrrd(MASK[8:40, 4:28], origin=(4, 8, 0)), "another area"),
        (encode_nrrd(MASK[:32, :24], spacing=0.5), "another area"),
    ],
    ids=range(5),
)
def test_decode_source_names_cause_of_shape_mismatch(mask, message):
    image = serialize_dicom(make_radiograph(IMAGE.astype(np.uint16), PixelSpacing=[0.5, 0.5]))
    with pytest.raises(fastcxr.ImageError, match=message):
        load_source(mask, image)


def test_decode_source_takes_spacing_from_mask_if_image_has_none():
    assert load_source(encode_nrrd(MASK))[1] is None
    assert load_source(encode_nrrd(MASK, 0.25))[1] == (0.25, 0.25)
    assert load_source(encode_nrrd(MASK[::2, ::2], 0.25))[1] == (0.125, 0.125)
    image = serialize_dicom(make_radiograph(IMAGE.astype(np.uint16), PixelSpacing=[0.5, 0.5]))
    assert load_source(encode_nrrd(MASK, 0.25), image)[1] == (0.5, 0.5)
