"""Snapshots of a directory, for checking that an operation did not modify it."""


def read_directory_contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
