"""Atomic replacement of the files of a run, which is safe against concurrent runs and against interruption.

A run holds a lock that the operating system releases when its process ends, and works in a hidden directory:

1. It writes all its files to `new`.
2. It moves the earlier run's files to `old`.
3. It renames `new` to `ready`. This is the commit point.
4. It moves the files of `ready` to the output directory.

So the output directory never mixes the files of two runs. The model file is removed first and added last, so its
presence implies a complete run. `_commit_or_roll_back` undoes step 2 or finishes step 4: after an error, or at the
start of the next run after `kill -9`.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from steelyard._support.atomic import hold_lock
from steelyard.apply.outputs import check_outputs, create_output_directory

MODEL_FILE = "model.steelyard"
_LOCK, _STAGING = ".steelyard.lock", ".steelyard.partial"


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other runs. If this call creates it and it stays empty, it is removed afterwards."""
    lock_path = directory / _LOCK
    check_outputs([lock_path], [], overwrite=True)
    with create_output_directory(directory):
        try:
            lock = hold_lock(lock_path)
        except TimeoutError:
            raise ValueError(f"another run is writing to {directory}; wait for it, or choose another output") from None
        with lock:
            try:
                _commit_or_roll_back(directory)
                yield
            finally:
                with suppress(OSError):  # on Windows the file is in use, and filelock deletes it on release
                    lock_path.unlink()


@contextmanager
def stage_outputs(directory: Path, names: Sequence[str], inputs: Iterable[Path], *, overwrite: bool) -> Iterator[Path]:
    """Yield an empty directory, whose files replace `names` in the locked `directory` if the block succeeds.

    One of `names` that the block does not write is removed. Any other file stays.
    """
    check_outputs([directory / name for name in names], inputs, overwrite=overwrite)
    new, old, ready = (directory / _STAGING / name for name in ("new", "old", "ready"))
    try:
        new.mkdir(parents=True)
        yield new
        replaced_names = {*names, *(str(path.relative_to(new)) for path in _list_files(new))}
        # A file may have appeared during a long fit.
        check_outputs([directory / name for name in replaced_names], [], overwrite=overwrite)
        for name in sorted(replaced_names, key=lambda name: name != MODEL_FILE):
            if (directory / name).exists():
                if (new / name).exists():
                    shutil.copymode(directory / name, new / name)
                _move_file(directory / name, old / name)
        new.rename(ready)
        _commit_or_roll_back(directory)
    finally:
        _commit_or_roll_back(directory)  # again, since a signal may have interrupted the first call


def _commit_or_roll_back(directory: Path) -> None:
    """Install the new run if it is ready, or else restore the earlier one. This is safe to interrupt and repeat."""
    staging = directory / _STAGING
    old, ready = staging / "old", staging / "ready"
    if ready.exists() and old.exists():
        shutil.rmtree(old)
    surviving_run = ready if ready.exists() else old
    for path in sorted(_list_files(surviving_run), key=lambda path: path.name == MODEL_FILE):
        _move_file(path, directory / path.relative_to(surviving_run))
    if staging.exists():
        shutil.rmtree(staging)


def _list_files(directory: Path) -> list[Path]:
    return [path for path in directory.rglob("*") if not path.is_dir()]


def _move_file(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.replace(destination)
