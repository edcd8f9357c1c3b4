"""The manual's commands run as written, its links lead somewhere, and generated files are current."""

import filecmp
import re
import shlex
import subprocess
import sys

import pytest

from tests.cli.running import cli
from tests.support import MODELS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNABLE_PYTHON = ("README.md", "interface.md", "estimation.md", "checking.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    """Each `$ ` line of a console block, with the status that its comment states."""
    for block in blocks(page, "console"):
        for line in re.findall(r"^\$ (.*)", block.replace("\\\n", " "), re.MULTILINE):
            status = re.search(r"# exits (\d)", line)
            yield shlex.split(line, comments=True), int(status[1]) if status else 0


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("models", "targets", "docs", "tools"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, checkout):
    for (program, *arguments), status in commands(page):
        if program == "npu-sim":
            done = cli(*arguments)
            assert done.code == status, (arguments, done.err)
        else:
            command = [sys.executable if program == "python" else program, *arguments]
            assert subprocess.run(command, check=False).returncode == status, command
    assert {path.name for path in checkout.iterdir() if not path.is_symlink()} <= {"build"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name in RUNNABLE_PYTHON], ids=lambda page: page.name
)
def test_the_python_of_a_page_runs(page, checkout):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert "npu_sim" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_operator_table_is_current():
    assert (
        subprocess.run([sys.executable, ROOT / "tools/operator_table.py", "--check"], check=False).returncode
        == 0
    )


def test_the_examples_are_what_their_scripts_write(tmp_path):
    subprocess.run([sys.executable, "-m", "tools.build_models", tmp_path], cwd=ROOT, check=True)
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) >= 8
    assert filecmp.cmpfiles(tmp_path, MODELS, written, shallow=False)[1:] == ([], [])
