"""Exception types. The command line reports an `InputError` as bad input, and most other exceptions as a bug."""


class InputError(ValueError):
    """An input file, array or parameter value is unusable. The message names it, the cause and the fix."""


class ParameterError(InputError):
    """A parameter has an invalid value, or conflicts with another parameter."""


class TableError(InputError):
    """A table cannot be read, or one of its values cannot be parsed unambiguously."""


class StoreError(InputError):
    """A feature store is corrupt, incomplete, locked, or inconsistent with the input."""


class ModelFileError(InputError):
    """A model file is corrupt, or this installation cannot load it."""


class KeyFileError(InputError):
    """The key file for patient tags is empty, or cannot be created or read."""


class ClusterError(InputError):
    """A Dask cluster is unreachable, has no workers, or runs other software versions than the client."""


class StorageError(Exception):
    """A request to object storage failed for a reason other than a missing object, which raises FileNotFoundError.

    It is neither an `InputError` nor an OSError, so that no handler of unreadable images mistakes it for one.
    """


class NoAttributionError(InputError):
    """No reliable attribution map exists for a model, or the model withholds its prediction for the image."""


class MissingDependencyError(ImportError):
    """An optional dependency is not installed. The message names the extra that provides it."""


class GpuError(OSError):
    """A GPU, its driver or the compilation of a kernel failed. The input is not at fault."""


class GpuMemoryError(GpuError):
    """The GPU has too little free memory for work that cannot be split further."""


class ImageError(InputError):
    """A file or array cannot be used as an image. The message names it, the cause and the fix.

    Examples
    --------
    >>> import fastcxr
    >>> try:
    ...     fastcxr.read_image(b"not an image")
    ... except fastcxr.ImageError:
    ...     print("rejected")
    rejected
    """
