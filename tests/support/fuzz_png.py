"""Fuzzes the PNG decoder with valid and corrupt files for SECONDS, on every ISA. .ci/fuzz runs it under ASan.

A valid file must decode to its pixels. A corrupt one must decode or raise ImageError. Most corruption is applied before
the checksums are computed, since a wrong checksum would keep the data from reaching the kernel. Each case also
inflates one valid DEFLATE stream and 20 mutations of it, which must give the same result as zlib.
"""

import sys
import time
import zlib
from collections import Counter
from itertools import count

import numpy as np
from deflate_streams import check_inflate_against_zlib, corrupt_bytes, make_deflate_stream
from png_files import COLOUR_TYPES, assemble_png, encode_chunk, encode_png, filter_scanlines

from fastcxr import ImageError, kernels
from fastcxr.io.image.types import ReadOptions
from fastcxr.io.reader import decode_source


def make_corrupt_png(samples, rng):
    lines, depth = filter_scanlines(samples, rng.integers(5, size=len(samples))), 8 * samples.itemsize
    valid_png = assemble_png(samples.shape, depth, zlib.compress(lines, 1))
    match rng.integers(5):
        case 0:
            return corrupt_bytes(valid_png, rng)
        case 1:
            return assemble_png(samples.shape, depth, corrupt_bytes(zlib.compress(lines, 1), rng))
        case 2:
            return assemble_png(samples.shape, depth, zlib.compress(corrupt_bytes(lines, rng), 1))
        case 3:
            return valid_png[:8] + encode_chunk(b"IHDR", corrupt_bytes(valid_png[16:29], rng)) + valid_png[33:]
        case _:  # the same byte count under another header; zeros are a valid filter type at any row offset
            shape = (*samples.shape[:2][:: rng.choice([1, -1])], rng.choice(list(COLOUR_TYPES)))
            return assemble_png(shape, rng.choice([1, 4, 8, 16, 32]), zlib.compress(bytes(len(lines))), rng.integers(2))


def run_fuzz_case(seed):
    rng = np.random.default_rng(seed)
    stream, size = make_deflate_stream(rng)
    assert check_inflate_against_zlib(stream, size), seed
    for _ in range(20):
        check_inflate_against_zlib(corrupt_bytes(stream, rng), size)
    shape = (int(2 ** rng.uniform(0, 8)), int(2 ** rng.uniform(0, 9)), rng.integers(1, 5))
    dtype = np.dtype(rng.choice(["u1", "u2"]))
    samples = rng.integers(rng.choice([3, 256**dtype.itemsize]), size=shape, dtype=dtype)
    valid_png = encode_png(samples, rng.integers(5, size=len(samples)), rng.random() < 0.2, rng.choice([97, 8192]))
    assert np.array_equal(decode_source(valid_png, ReadOptions(), as_grey=False)[0].values, samples), seed
    decode_source(valid_png, ReadOptions(), as_grey=True)[0].to_image("PNG", None, True).to_float()
    try:
        decode_source(make_corrupt_png(samples, rng), ReadOptions(), as_grey=seed % 2)
    except ImageError:
        return "rejected"
    return "read"


if __name__ == "__main__":
    deadline, outcomes, isas = time.monotonic() + float(sys.argv[1]), Counter(), kernels.available_isas()
    for seed in count():
        kernels.use_isa(isas[seed // 2 % len(isas)])
        outcomes[run_fuzz_case(seed)] += 1
        if time.monotonic() > deadline:
            break
    print(f"{outcomes.total():,} valid and as many corrupt files ({dict(outcomes)}), on {isas}, by {kernels.__file__}")
