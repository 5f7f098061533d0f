"""Overriding an attribute of another library's object for the length of a `with` block."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from frictive.errors import UserError


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Overrides an attribute that the instance or its class has, then leaves the instance as it was.

    A missing attribute raises an error, with two exceptions. None hides an attribute, so none need be there. A Python
    module may define a name only if an optional package is installed, so the caller checks a module's names.
    """
    if value is not None and not isinstance(owner, ModuleType):
        require_attribute(owner, name)
    attributes = vars(owner)
    was_on_instance = name in attributes
    original = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if was_on_instance:
            attributes[name] = original
        else:
            del attributes[name]


def require_attribute(owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise UserError(
            f"Frictive relies on `{type(owner).__name__}.{name}`, which is gone from the installed library. "
            "Install a version that Frictive's requirements allow."
        )
