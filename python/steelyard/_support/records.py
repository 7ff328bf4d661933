"""The stored form of dataclasses, and the inspection of their annotations."""

from collections.abc import Mapping
from typing import Any, TypeAliasType, get_args


def map_keys_to_attributes(keys: str, **attribute_by_key: str) -> Mapping[str, str]:
    """Map the space-separated keys of a stored record, in order, to the Python attributes that hold their values.

    Keys are part of a file format and never change. An attribute has the name of its key, unless `attribute_by_key`
    gives another.
    """
    return {key: attribute_by_key.get(key, key) for key in keys.split()}


def resolve_alias(annotation: Any) -> Any:
    """Return the value of a `type` alias, or any other annotation unchanged."""
    while isinstance(annotation, TypeAliasType):
        annotation = annotation.__value__
    return annotation


def get_type_arguments(annotation: Any) -> tuple[Any, ...]:
    """Return `typing.get_args` of an annotation that may be a `type` alias, for which `get_args` returns nothing."""
    return get_args(resolve_alias(annotation))
