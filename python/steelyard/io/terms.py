"""Resolution of names and expressions in one file, with its dataset's `define`, `defaults`, cut and `objects`."""

import re
from collections.abc import Iterable, Sequence

from steelyard.data.dataset_protocol import EVENT_COLUMN
from steelyard.data.expressions import Expression, parse_expression
from steelyard.data.names import ResolvedExpression, ResolvedName, ResolvedNames, list_source_columns, resolve_names
from steelyard.exceptions import Option, OptionError
from steelyard.io.base import TableFile

_MAX_LISTED_COLLECTIONS = 30


def resolve_in_file(file: TableFile, texts: Iterable[str], other_files: Sequence[TableFile] = ()) -> ResolvedNames:
    """Return the term of each text. If `file` lacks a column that `other_files` have, the error suggests `defaults`."""
    defaults = file.options.defaults

    def get_column(name: str) -> ResolvedName:
        if not file.match_columns(name):
            if name in defaults:
                return ResolvedExpression(Expression(repr(defaults[name])), {})
            for other in other_files:
                if other.names and other.match_columns(name):
                    raise ValueError(
                        f"{file.path} has no column {name!r}, which {other.path} has\nGive the dataset a value for the "
                        f"files that lack it, as in defaults={{{name!r}: False}}, or compute it with define"
                    )
        file.find_column(name)
        return name

    def has_column(name: str) -> bool:
        return name in defaults or bool(file.match_columns(name))

    return resolve_names(texts, file.options.define, has_column, get_column, str(file.path))


def resolve_row_terms(file: TableFile, texts: Iterable[str], other_files: Sequence[TableFile] = ()) -> ResolvedNames:
    """Return the terms of `texts` and of the cut. With `objects`, that of `EVENT_COLUMN` has a value per object."""
    terms = resolve_in_file(file, [*texts, *file.options.conditions], other_files)
    if not file.options.objects:
        return terms
    return {**terms, EVENT_COLUMN: _resolve_objects(file, file.options.objects, list_source_columns(terms.values()))}


def _resolve_objects(file: TableFile, objects: str, preferred_columns: Iterable[str]) -> ResolvedName:
    """Return a term with one value for each object.

    `objects` is a jagged column, an expression, or a collection: the prefix of names such as `Muon_pt` or `Muon.pt`.
    """
    if objects in file.options.define or file.match_columns(objects) or parse_expression(objects):
        return resolve_in_file(file, [objects])[objects]
    prefixes = f"{objects}_", f"{objects}."
    for name in [*preferred_columns, *file.names]:
        if name.startswith(prefixes) and file.is_jagged(file.find_column(name)):
            return name
    for name in file.options.define:
        if name.startswith(prefixes):
            return resolve_in_file(file, [name])[name]
    jagged_names = filter(file.is_jagged, file.names)
    collections = list(dict.fromkeys(re.split(r"(?<=.)[_.]", name)[0] for name in jagged_names))
    if len(collections) > _MAX_LISTED_COLLECTIONS:
        collections[_MAX_LISTED_COLLECTIONS:] = ["..."]
    problem = f" names no jagged columns of {file.path}; its collections are: {', '.join(collections) or 'none'}"
    raise OptionError(Option("objects", objects), problem)
