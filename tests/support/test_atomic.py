import errno
import subprocess
import sys
from pathlib import Path

import pytest

from steelyard._support.atomic import atomic_path


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions and links")
def test_old_file_remains_until_write_completes(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    with atomic_path(link) as partial:
        partial.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("new", 0o600, True)
    assert len(list(tmp_path.iterdir())) == 2


def test_an_interrupted_write_leaves_nothing(tmp_path):
    def write_half():
        with atomic_path(tmp_path / "file") as partial:
            partial.write_text("half")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert not list(tmp_path.iterdir())


def test_invalid_output_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no directory .*absent"), atomic_path(tmp_path / "absent" / "file"):
        pass
    with pytest.raises(ValueError, match="not a regular file"), atomic_path(tmp_path):
        pass


def test_a_killed_writers_file_is_removed_and_a_live_writers_is_not(tmp_path):
    path = tmp_path / "file"
    code = (
        "import sys; from steelyard._support.atomic import atomic_path\n"
        "with atomic_path(sys.argv[1]) as partial:\n"
        "    partial.write_text('child'); print(partial, flush=True); sys.stdin.read()"
    )

    def start_writer():
        process = subprocess.Popen(
            [sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        return process, Path(process.stdout.readline().strip())

    (live, live_file), (killed, stale_file) = start_writer(), start_writer()
    with live, killed:
        killed.kill()
        killed.wait()
        assert stale_file.exists()
        with atomic_path(path) as partial:
            partial.write_text("parent")
        assert (stale_file.exists(), live_file.exists(), path.read_text()) == (False, True, "parent")
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "child")


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_writes_succeed_and_remove_no_other_file(tmp_path, monkeypatch, error_number):
    def raise_lock_error(*_):
        raise OSError(error_number, "no locks")

    monkeypatch.setattr("fcntl.flock", raise_lock_error)
    with atomic_path(tmp_path / "file") as first:
        first.write_text("first")
        with atomic_path(tmp_path / "file") as second:
            second.write_text("second")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_a_name_of_the_maximum_length_is_written(tmp_path):
    path = tmp_path / ("\u91cd" * 85)
    with atomic_path(path) as partial:
        partial.write_text("new")
    assert path.read_text() == "new"
