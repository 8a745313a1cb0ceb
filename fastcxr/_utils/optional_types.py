"""Type checks for classes of libraries that are slow to import, or may be absent."""

import sys


def is_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return whether `value` is an instance of the named class, without importing its module."""
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
