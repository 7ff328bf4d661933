"""Atomic file writes, and the removal of the temporary files that a killed process leaves.

Each write has a hidden directory `.NAME.TOKEN.partial` beside its output, with the data and a lock file. The operating
system releases the lock when the writer's process ends, so a directory whose lock can be acquired is stale.
"""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_DATA_NAME, _LOCK_NAME = "data.partial", "lock"
_MAX_NAME_BYTES = 200  # leaves room for a suffix within the usual limit of 255


@contextmanager
def atomic_path(path: str | os.PathLike[str], *, remove_stale: bool = True) -> Iterator[Path]:
    """Yield an empty temporary file, which replaces `path` if the block ends without an error.

    After an error `path` is unchanged. A replaced file keeps its permissions, and a symbolic link keeps pointing at it.
    `remove_stale` lists the directory, so a caller with many outputs calls `remove_stale_files` once instead.
    """
    resolved_path = Path(path).resolve()
    if not resolved_path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {resolved_path.parent}")
    if resolved_path.exists() and not resolved_path.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not a regular file")
    if remove_stale:
        remove_stale_files([resolved_path])
    directory = get_hidden_path(resolved_path, f".{secrets.token_hex(4)}.partial")
    directory.mkdir()
    try:
        with hold_lock(directory / _LOCK_NAME):
            temporary = directory / _DATA_NAME
            temporary.touch()  # only now can `remove_stale_files` find the directory
            if resolved_path.exists():
                shutil.copymode(resolved_path, temporary)
            yield temporary
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
            temporary.replace(resolved_path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def remove_stale_files(outputs: Iterable[Path]) -> None:
    """Remove the temporary files of `outputs` whose writers have ended.

    Those of other outputs stay: on a file system whose locks are local to a host, other jobs' files would look stale.
    """
    prefixes = {get_hidden_path(output, "") for output in outputs}
    for parent in {prefix.parent for prefix in prefixes}:
        for data_path in list(parent.glob(f".*.partial/{_DATA_NAME}")):
            directory = data_path.parent
            if directory.with_suffix("").with_suffix("") in prefixes:
                with suppress(OSError):  # the writer is alive, or it is another user's, or there are no locks
                    _acquire_lock(directory / _LOCK_NAME).close()
                    shutil.rmtree(directory)


def get_hidden_path(output: Path, suffix: str) -> Path:
    """Return `.NAME` with `suffix`, beside the file that `output` resolves to."""
    resolved_path = output.resolve()
    name = os.fsencode(resolved_path.name)[-_MAX_NAME_BYTES:].decode(errors="ignore")
    return resolved_path.with_name(f".{name}{suffix}")


def hold_lock(path: Path) -> ExitStack:
    """Lock `path` until the result's block ends, or raise `TimeoutError` immediately if it is locked already."""
    try:
        return _acquire_lock(path)
    except TimeoutError, PermissionError:  # the second may be the lock of another user's run
        raise
    except OSError:  # some network file systems have no locks, and writes must still succeed there
        return ExitStack()


def _acquire_lock(path: Path) -> ExitStack:
    from filelock import FileLock  # loading a model imports this module, and needs no lock

    stack = ExitStack()
    # A soft lock would outlive a process that was killed on another host.
    stack.enter_context(FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False))
    return stack
