"""The extraction peer: threaded OpenCV HoG into a memory map. Usage: opencv_script.py DIRECTORY OUTPUT.npy"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

N_FEATURES = 20_736


def extract_features(paths, out, thread_count=None):
    cv2.setNumThreads(1)
    descriptor = cv2.HOGDescriptor((400, 400), (32, 32), (16, 16), (16, 16), 9, _gammaCorrection=False)
    if paths[0].endswith(".dcm"):
        import pydicom

    def extract_row(row):
        path = paths[row]
        image = pydicom.dcmread(path).pixel_array if path.endswith(".dcm") else cv2.imread(path, cv2.IMREAD_GRAYSCALE)
        resized = cv2.resize(image, (400, 400), interpolation=cv2.INTER_AREA)
        out[row] = descriptor.compute(cv2.normalize(resized, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U))

    with ThreadPoolExecutor(thread_count or len(os.sched_getaffinity(0))) as pool:
        list(pool.map(extract_row, range(len(paths))))


if __name__ == "__main__":
    files = sorted(entry.path for entry in os.scandir(sys.argv[1]))
    extract_features(files, np.lib.format.open_memmap(sys.argv[2], "w+", np.float32, (len(files), N_FEATURES)))
