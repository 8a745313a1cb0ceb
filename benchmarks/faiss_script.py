"""What a user would write in place of `fastcxr neighbors STORE QUERY -o OUTPUT`, for two stores of different patients.

Usage: python faiss_script.py STORE QUERY OUTPUT THREADS
"""

import csv
import sys

import faiss
import zarr

store, queries = (zarr.open_group(path, mode="r") for path in sys.argv[1:3])
faiss.omp_set_num_threads(int(sys.argv[4]))
index = faiss.IndexFlatL2(store["features"].shape[1])
index.add(store["features"][:])
distances, indices = index.search(queries["features"][:], 10)
names = store["manifest/0"][:].tolist()
with open(sys.argv[3], "w", newline="") as file:
    csv.writer(file).writerows(
        (query, rank + 1, names[indices[row, rank]], distances[row, rank] ** 0.5)
        for row, query in enumerate(queries["manifest/0"][:].tolist())
        for rank in range(10)
    )
