"""Writes the hashes of the images that shaped the network, which the package uses to keep them out of test sets."""

import numpy as np

import fastcxr
from fastcxr.datasets.duplicates import pack_sign_bits
from fastcxr.datasets.pretraining_overlap import parse_file_names
from fastcxr.features.batch_extractor import BatchExtractor
from fastcxr.features.outcomes import validate_image_records
from fastcxr.features.pretraining import NIH_COLLECTION, PretrainingHashes, truncate_fingerprints, write_hash_file
from fastcxr.io.image.types import ReadOptions

# The validation images count too: they select the network's settings, and calibrate `chest-findings`.
PRETRAINING_FILTER = "split == train or split == validation"


def compute_pretraining_hashes(dataset):
    """Return the hashes of all images of `dataset`, whose column `name` holds their NIH file names."""
    patient_numbers = parse_file_names(NIH_COLLECTION, dataset.table.columns["name"])
    if (patient_numbers < 0).any():
        raise fastcxr.InputError(f"The name of {dataset.format_row(patient_numbers.argmin())} is not an NIH file name.")
    batch = BatchExtractor([], ReadOptions(), compute_hashes=True).extract_batch(dataset.paths)
    validate_image_records(dict(enumerate(batch.outcomes)), dataset.paths)
    return PretrainingHashes(
        collection=NIH_COLLECTION,
        fingerprints=truncate_fingerprints([record.fingerprint for record in batch.outcomes]),
        sign_bits=pack_sign_bits(batch.perceptual_hashes),
        patient_numbers=patient_numbers.astype(np.int32),
    )


def write_pretraining_hashes(manifest_path, output_path):
    """Write the hashes of the train and validation images of the manifest. They do not depend on the weights."""
    dataset = fastcxr.load_dataset(manifest_path, where=PRETRAINING_FILTER)
    write_hash_file(output_path, compute_pretraining_hashes(dataset))
