"""Removal of credentials from URLs, for messages and written files."""

import re
from typing import Any

REDACTED = "REDACTED"

# The first alternative is a password with an unescaped / or ?, as in a cloud provider's secret key, but not a port.
_USER_INFO = re.compile(r"(?<=:/)(/?)(?:[^/:@?\[]*:(?!:|\d*[/?])[^@]*)?[^/?]*@")
_QUERY_PARAMETER = re.compile(r"([\w.-]+=(?=[^=&]))?[^&]+")
# `pathlib` turns :// into :/. The path may hold spaces, and punctuation after the URL belongs to the sentence.
_URL_IN_TEXT = re.compile(r"""\w\w:/(?:[^?\n]*\?[\w%])?\S*?(?=[:,;'")>]*(?:\s|$))""")


def redact_url(url: str) -> str:
    """Replace the user, the password and each query value of `url` with `REDACTED`.

    The query's keys stay, so that a redacted `?version=2` is an invalid request and not one for the default version.
    """
    address, separator, query = _USER_INFO.sub(rf"\1{REDACTED}@", url).partition("?")
    return address + separator + _QUERY_PARAMETER.sub(rf"\1{REDACTED}", query)


def redact_urls(text: str) -> str:
    """Apply `redact_url` to each URL in `text`. Text with no URL, such as a local path or a glob, is unchanged."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


def redact_values(data: Any) -> Any:
    """Return a copy of nested lists and dicts, with `redact_urls` applied to each string value."""
    if isinstance(data, dict):
        return {key: redact_values(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(redact_values, data))
    return redact_urls(data) if isinstance(data, str) else data
