"""The manual's commands and Python run, its links lead somewhere, and generated files are current."""

import contextlib
import filecmp
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import npu_sim
from tests.check.board.mocks import StockFirmware, computing_as, serving
from tests.cli.running import cli
from tests.graphs import assert_same, inputs_for
from tests.support import MODELS, ROOT, program

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BOARD_PORT = "/dev/ttyACM0"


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
    for (name, *arguments), status in commands(page):
        if "tools/rtl/simulate.py" in arguments:
            program("iverilog")
        if name == "npu-sim":
            done = cli(*arguments)
            assert done.code == status, (arguments, done.err)
        else:
            command = [sys.executable if name == "python" else name, *arguments]
            assert subprocess.run(command, check=False).returncode == status, command
    assert {path.name for path in checkout.iterdir() if not path.is_symlink()} <= {"build"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_of_a_page_runs(page, checkout, capsys):
    """A page's blocks run in order, with a mock on the board's port. `# prints X` states a line of output."""
    source = "\n".join(blocks(page, "python"))
    with contextlib.ExitStack() as stack:
        if BOARD_PORT in source:
            flashed = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
            port = stack.enter_context(serving(StockFirmware(flashed, computing_as(flashed))))
            source = source.replace(BOARD_PORT, port)
        exec(compile(source, page.name, "exec"), {})
    assert set(re.findall(r"# prints (.*)", source)) <= set(capsys.readouterr().out.splitlines())
    assert {path.name for path in checkout.iterdir() if not path.is_symlink()} <= {"build"}


def test_the_convolution_of_the_architecture_page_has_those_commands_and_cycles():
    page, path = ROOT / "docs/architecture.md", MODELS / "tiny_cnn_int8.tflite"
    listing = cli("inspect", path, "--graph", "--program").out
    _, graph, program = blocks(page, "text")
    for line in (graph + program).splitlines():
        parts = (re.escape(part.strip()) for part in line.split("..."))
        assert re.search(r"^\s*" + ".*".join(parts), listing, re.MULTILINE), line
    assert len(re.findall(r"^ +\d+ CONV2D<.*stride=\[2, 2\]", listing, re.MULTILINE)) == 4

    stem = cli("estimate", path, "--json").json["layers"][0]
    rows = re.findall(r"^\| `?([\w ]+)`? \| ([\d,]+) \|", page.read_text(), re.MULTILINE)
    stated = {cause: int(cycles.replace(",", "")) for cause, cycles in rows}
    assert stated == stem["causes"] | {"Total": stem["cycles"]}
    assert stated["dma"] == 16 + 100 + (9 * 32 * 3 + 608) // 8 + 4
    assert stated["mac"] == (16 // 2) * (16 // 2) * (16 // 8) * 9
    assert f"the MAC use is {stem['mac_use']:.0%}" in page.read_text()


def test_the_worked_target_file_is_the_shipped_one_in_all_that_it_states(tmp_path):
    text = "\n".join(blocks(ROOT / "docs/own-npu.md", "toml"))
    (tmp_path / "mine.toml").write_text(text)
    mine, shipped = npu_sim.load_target(tmp_path / "mine.toml"), npu_sim.load_target("nvdla-small")
    assert npu_sim.load_target(shipped, tomllib.loads(text)) == shipped
    model = npu_sim.load(MODELS / "tiny_cnn_int8.tflite")
    assert_same(*(npu_sim.Emulator(model, target).run(inputs_for(model)) for target in (mine, shipped)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        assert not anchor or anchor in anchors(linked), (name, anchor)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_source_paths_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/.])(?:npu_sim|tests|tools|targets)/[\w/.-]*\w", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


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
