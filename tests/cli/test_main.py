import subprocess
import sys

import pytest


@pytest.mark.parametrize("command", ["", "demo", "fit", "apply", "report", "export"])
def test_help_has_examples(steelyard, command):
    result = steelyard(command, "--help")
    assert (result.status, f"examples:\n  steelyard {command}" in result.out) == (0, True)


def test_help_does_not_import_numpy():
    code = "import sys; from steelyard.cli.main import main; main(['fit', '--help']); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False, capture_output=True).returncode == 0


def test_version_usage_errors_and_debug(steelyard):
    assert steelyard("--version").out.startswith("steelyard 0.")
    assert "unrecognized arguments: --sauce" in steelyard("fit -o out --sauce").get_error_message()
    assert "\x1b" not in steelyard("fit --source \x1b[2J.csv --target b.csv -o out").get_error_message()
    for command in ("--debug fit -o out", "fit -o out --debug"):
        with pytest.raises(ValueError, match="the source has no files"):
            steelyard(command)
