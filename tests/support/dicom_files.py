"""Builders of small DICOM files."""

import io

import numpy as np
from pydicom import Dataset, encaps, uid
from pydicom.dataset import FileMetaDataset


def make_radiograph(pixels, bits=12, photometric="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    dataset.PatientName, dataset.PatientID = "Identifying^Name", "identifying-id"
    dataset.set_pixel_data(pixels, photometric, bits)
    for name, value in tags.items():
        setattr(dataset, name, value)
    return dataset


def make_lut_item(first_value, entries, bits=16):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(entries) % 65536, first_value, bits])
    item.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return item


def set_compressed_pixels(dataset, syntax, stream):
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.add_new("PixelData", "OB", encaps.encapsulate([bytes(stream)]))
    return dataset


def serialize_dicom(dataset):
    return save_dicom(dataset, io.BytesIO()).getvalue()


def save_dicom(dataset, path):
    dataset.save_as(path, enforce_file_format=True)
    return path
