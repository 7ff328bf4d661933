"""Files behind URLs, on a loopback server, and the redaction of their credentials."""

import re
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import steelyard as sy
from steelyard._support.redaction import redact_url, redact_urls
from steelyard.io.dataset import Dataset

# Not a literal in the calls below, since a traceback quotes source lines.
SECRET = "s3cr3t"
LARGE_COLUMN = np.arange(600_000) / 7  # more than the 4 MiB that the first request fetches


def read_column(files, column):
    return [Dataset(files).read_columns([column])[column].to_pylist()]


def add_credentials(url):
    return url.replace("://", f"://user{SECRET}:{SECRET}@") + f"?token={SECRET}"


def describe_exception_chain(error):
    """The text of an exception and of all that it refers to, including a context that a traceback would hide."""
    if error is None:
        return ""
    linked = map(describe_exception_chain, (error.__cause__, error.__context__))
    return " ".join([str(error), repr(error), *linked])


class NoRangeHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Ranges(NoRangeHandler):
    def do_GET(self):
        if not (requested := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            return super().do_GET()
        content = Path(self.translate_path(self.path)).read_bytes()[int(requested[1]) : int(requested[2]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content)


class Forbidden(NoRangeHandler):
    def send_head(self):
        self.send_error(403)


class ExpiringTokenHandler(Ranges):
    """Serves a file's first block, and rejects requests for later ones."""

    def do_GET(self):
        return (
            super().do_GET() if self.headers.get("Range", "bytes=0-").startswith("bytes=0-") else self.send_error(403)
        )


@pytest.fixture
def serve(tmp_path):
    """A function that starts a loopback server of the test's directory and returns its address."""
    servers = []

    def start_server(handler):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path)))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start_server
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize("suffix", [".root", ".parquet", ".csv"])
def test_url_reads_like_local_file(write, serve, suffix):
    x = np.arange(20_000) / 7  # as text, more than Python buffers at once
    name = write(f"a b{suffix}", {"x": x})
    assert read_column(f"{serve(NoRangeHandler)}/a%20b{suffix}?token=1", "x") == [x.tolist()]
    write(name, {"x": LARGE_COLUMN})
    remote = Dataset(f"{serve(Ranges)}/*{suffix}")
    assert remote.read_columns(["x"])["x"].to_pylist() == LARGE_COLUMN.tolist()
    assert (remote.local_paths, remote.file_infos[0].stem) == ([], "a b")
    with pytest.raises(ValueError, match="simplecache::"):
        read_column(f"{serve(NoRangeHandler)}/{name}", "x")
    assert read_column(f"simplecache::{serve(NoRangeHandler)}/{name}", "x") == [LARGE_COLUMN.tolist()]


def test_missing_url_error_has_status(serve):
    with pytest.raises(ValueError, match=r"absent\.root: .*404"):
        read_column(f"{serve(Ranges)}/absent.root", "x")


@pytest.mark.parametrize("prefix", ["", "simplecache::"])
@pytest.mark.parametrize("name", ["a.root", "a.parquet", "a.csv"])
@pytest.mark.parametrize(("handler", "status"), [(Forbidden, "403"), (Ranges, "404")])
def test_failed_request_error_has_status_and_no_credentials(serve, prefix, name, handler, status):
    cause = "no such file, or access is denied" if prefix else status  # fsspec's cache drops the status
    with pytest.raises(ValueError, match=f"{name}.*{cause}") as caught:
        read_column(prefix + add_credentials(f"{serve(handler)}/{name}"), "x")
    assert SECRET not in describe_exception_chain(caught.value)


@pytest.mark.parametrize("name", ["a.root", "a.parquet", "a.csv"])
def test_token_that_expires_during_read_is_redacted(write, serve, name):
    write(name, {"x": LARGE_COLUMN})
    with pytest.raises(ValueError, match="403") as caught:
        read_column(add_credentials(f"{serve(ExpiringTokenHandler)}/{name}"), "x")
    assert SECRET not in describe_exception_chain(caught.value)
    with pytest.raises(ValueError, match="403") as caught:
        read_column(add_credentials(f"{serve(ExpiringTokenHandler)}/{name}").partition("?")[0], "x")
    assert "Authorization" not in describe_exception_chain(caught.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("*.parquet", "no file matches"),
        ("a.json", "must end in"),
        ("corrupt.root", "corrupt.root"),
        ("a.root", "no column 'y'"),
    ],
)
def test_other_url_errors_have_no_credentials(write, serve, name, message):
    write("corrupt.root", "text" * 200)
    write("a.root", {"x": [1.0]})
    with pytest.raises(ValueError, match=message) as caught:
        read_column(add_credentials(f"{serve(Ranges)}/{name}"), "y")
    assert SECRET not in describe_exception_chain(caught.value)


def test_report_and_repr_have_no_credentials(write, serve, rng):
    url = serve(NoRangeHandler)
    names = [write(name, {"x": rng.normal(size=200)}) for name in ("a.parquet", "b.parquet")]
    source, target = (Dataset(add_credentials(f"{url}/{name}")) for name in names)
    sy.closure(source, target).to_json("report.json")
    text = Path("report.json").read_text()
    assert "a.parquet" in text
    assert SECRET not in f"{text} {source!r} {source.file_infos!r}"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:pw@host:80/a b.root", "https://REDACTED@host:80/a b.root"),
        (
            "https://host/a b.csv?v=2&sig=a%2Fb==&bare&b64==",
            "https://host/a b.csv?v=REDACTED&sig=REDACTED&REDACTED&REDACTED",
        ),
        ("s3://key:se/cret@bucket/a.root", "s3://REDACTED@bucket/a.root"),
        ("simplecache::https://me@lab:p@w@host/a.csv", "simplecache::https://REDACTED@host/a.csv"),
        ("root://host:1094//store/a@b.root", "root://host:1094//store/a@b.root"),
        ("https://host/@me/a.root", "https://host/@me/a.root"),
    ],
)
def test_redaction_replaces_only_user_info_and_query_values(url, expected):
    assert redact_url(url) == redact_url(expected) == expected
    sentence = "'{0}' failed: {0}: no column (did you mean 'y'?); see data/a?.root"
    assert redact_urls(sentence.format(url)) == sentence.format(expected)
