import json
import signal
import stat
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import steelyard as sy
from steelyard.cards.output_directory import MODEL_FILE, lock_directory, stage_outputs

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and file modes")

NAMES = [MODEL_FILE, "only-old", "report.html", "plots/a.png"]
USER_FILES = {"notes.txt": "mine", "plots/mine.png": "mine"}
OLD_FILES = dict.fromkeys(NAMES, "old")
NEW_FILES = dict.fromkeys([MODEL_FILE, "only-new", "report.html", "plots/a.png"], "new")


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_visible_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name: (directory / name).read_text() for name in names if not name.startswith(".")}


def read_directory(directory="out"):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(directory).iterdir()}


def overwrite_run(directory):
    with lock_directory(directory), stage_outputs(directory, NAMES, [], overwrite=True) as new:
        write_files(new, NEW_FILES)


@pytest.mark.parametrize("is_killed", [False, True], ids=["interrupted", "killed"])
def test_interruption_at_any_commit_step_leaves_one_complete_run(tmp_path, monkeypatch, is_killed):
    """A killed process runs no cleanup, which `is_killed` simulates by failing every later step too."""
    outcomes = []
    for stop_at in count():
        directory, steps = tmp_path / str(stop_at), count()
        write_files(directory, OLD_FILES | USER_FILES)

        def add_interruption(step, steps=steps, stop_at=stop_at):
            def run_step(*arguments, **options):
                if (number := next(steps)) == stop_at or (is_killed and number > stop_at):
                    raise KeyboardInterrupt
                return step(*arguments, **options)

            return run_step

        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink", "rmdir"):
                patch.setattr(f"os.{name}", add_interruption(getattr(sys.modules["os"], name)))
            try:
                overwrite_run(directory)
                break
            except KeyboardInterrupt:
                pass
        remaining = read_visible_files(directory)
        assert (
            remaining.items() <= (OLD_FILES | USER_FILES).items()
            or remaining.items() <= (NEW_FILES | USER_FILES).items()
        )
        if MODEL_FILE in remaining or not is_killed:
            assert remaining in (OLD_FILES | USER_FILES, NEW_FILES | USER_FILES)
        with lock_directory(directory):  # as the next run does
            outcomes.append(read_visible_files(directory))
        assert outcomes[-1] in (OLD_FILES | USER_FILES, NEW_FILES | USER_FILES)
        assert not list(directory.glob(".*"))
    assert outcomes[0] == OLD_FILES | USER_FILES
    assert outcomes[-1] == read_visible_files(directory) == NEW_FILES | USER_FILES


@posix_only
def test_replaced_file_keeps_its_mode(tmp_path):
    write_files(tmp_path, OLD_FILES)
    (tmp_path / MODEL_FILE).chmod(0o600)
    overwrite_run(tmp_path)
    assert stat.S_IMODE((tmp_path / MODEL_FILE).stat().st_mode) == 0o600


def test_file_created_during_run_is_not_replaced_without_overwrite(tmp_path):
    with pytest.raises(ValueError, match="exists"), stage_outputs(tmp_path, NAMES, [], overwrite=False) as new:  # noqa: PT012
        write_files(new, NEW_FILES)
        write_files(tmp_path, {"report.html": "mine"})
    assert read_visible_files(tmp_path) == {"report.html": "mine"}


@pytest.mark.parametrize("second", ["fit {files} --overwrite", "report first/model.steelyard {both}", "demo"])
def test_concurrent_run_into_locked_directory_is_rejected(steelyard, files, monkeypatch, second):
    assert steelyard("fit", files, "--classifier histogram -o first").status == 0
    fit, messages = sy.Reweighter.fit, []

    def fit_during_second_run(*arguments, **options):
        command = second.format(files=files, both="--source mc.parquet --target data.parquet")
        messages.append(steelyard(command, "-o out").get_error_message())
        return fit(*arguments, **options)

    monkeypatch.setattr(sy.Reweighter, "fit", fit_during_second_run)
    assert steelyard("fit", files, "--classifier histogram -o out").status == 0
    assert "another run is writing to out" in messages[0]
    assert read_directory().keys() == read_directory("first").keys()


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGHUP", "SIGKILL"])
def test_killed_fit_keeps_previous_run_and_releases_lock(steelyard, files, signal_name):
    fit = f"fit {files} --classifier histogram --overwrite -o out"
    assert steelyard(fit).status == 0
    Path("out/notes.txt").write_text("mine")
    before = read_directory()
    code = (
        "import signal, steelyard.cards.run as run; from steelyard.cli.main import main\n"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"
        f"run.write_card = lambda *_: signal.raise_signal(signal.{signal_name})\n"
        f"main('{fit} --cut z>0'.split())"
    )
    status = subprocess.run([sys.executable, "-c", code], check=False, capture_output=True).returncode
    assert status == {"SIGHUP": 128 + signal.SIGHUP, "SIGKILL": -signal.SIGKILL}[signal_name]
    assert {
        name: content for name, content in read_directory().items() if signal_name == "SIGHUP" or name[0] != "."
    } == before
    assert steelyard(fit, "--cut z>0").status == 0
    assert read_directory().keys() == before.keys()
    assert (read_directory()["notes.txt"], read_directory()[MODEL_FILE] == before[MODEL_FILE]) == (b"mine", False)


@posix_only
def test_ignored_sighup_stays_ignored(steelyard, files, monkeypatch):
    fit = sy.Reweighter.fit
    monkeypatch.setattr(
        sy.Reweighter,
        "fit",
        lambda *arguments, **options: signal.raise_signal(signal.SIGHUP) or fit(*arguments, **options),
    )
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert steelyard("fit", files, "--classifier histogram -o out").status == 0
    finally:
        signal.signal(signal.SIGHUP, before)


def test_report_is_replaced_atomically_and_not_written_beside_another_model(steelyard, files, monkeypatch):
    for directory in ("out", "other"):
        assert steelyard("fit", files, "--classifier histogram -o", directory).status == 0
    report = "report out/model.steelyard --source data.parquet --target mc.parquet --overwrite -o"
    assert "holds another model" in steelyard(report, "other").get_error_message()
    before = read_directory()
    with monkeypatch.context() as patch:
        patch.setattr(sy.ClosureReport, "to_json", lambda *_: 1 / 0)
        assert (steelyard(report, "out").status, read_directory()) == (1, before)
    assert steelyard(report, "out").status == 0
    assert json.loads(read_directory()["report.json"])["basis"] == "new rows"
    assert {name for name in before if read_directory()[name] != before[name]} == {"report.html", "report.json"}
