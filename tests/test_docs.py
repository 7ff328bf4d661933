"""The code in the README and the manual runs, as does that of the released manual, and links resolve."""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASE_COMMIT = "2ff85ca"  # 0.2.0
RELEASED_PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("api", "classifiers", "command-line", "covariate-shift", "deployment", "files")),
    *(f"docs/{name}.md" for name in ("kernels", "means", "method", "migrating", "model-format", "report")),
    *(f"docs/{name}.md" for name in ("simulation-to-data", "uncertainty")),
]
OPTIONAL_LIBRARIES = ("correctionlib", "onnxruntime")  # they have no build for Python 3.15


def find_python_blocks(text):
    return re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def read_python_blocks(page):
    return find_python_blocks(page.read_text(encoding="utf-8")) if page.exists() else []


def run_blocks(blocks, filename):
    """Run a page's blocks in one namespace. If one needs a missing library, run the others and then skip."""
    namespace, missing = {}, []
    for block in blocks:
        try:
            exec(compile(block, filename, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL_LIBRARIES:
                raise
            missing.append(error.name)
    if missing:
        pytest.skip(f"blocks that need {' or '.join(missing)} were not run")


@pytest.mark.parametrize("page", [page for page in PAGES if read_python_blocks(page)], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(read_python_blocks(page), str(page))


@pytest.mark.parametrize("name", RELEASED_PAGES)
def test_python_blocks_of_the_released_manual_run(name, tmp_path, monkeypatch):
    if subprocess.run(["git", "cat-file", "-e", RELEASE_COMMIT], cwd=ROOT, capture_output=True).returncode:
        pytest.skip(f"needs commit {RELEASE_COMMIT} in the git history")
    text = subprocess.check_output(["git", "show", f"{RELEASE_COMMIT}:{name}"], cwd=ROOT, encoding="utf-8")
    blocks = find_python_blocks(text)
    assert blocks
    if blocks != read_python_blocks(ROOT / name):  # otherwise test_python_blocks_run runs them
        monkeypatch.chdir(tmp_path)
        run_blocks(blocks, f"{RELEASE_COMMIT}:{name}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
