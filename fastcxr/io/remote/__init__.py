"""Reads files by URL through fsspec: listings, retries, range requests and prefetching."""
