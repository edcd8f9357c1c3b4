"""Programs as JSON: the round trip, the audit of edited files, and the stored format."""

import dataclasses
import json
import random
import warnings
from pathlib import Path

import pytest

import npu_sim
from npu_sim.formats.program import attributes
from npu_sim.ir import Operator
from npu_sim.machine.listing import format_program
from npu_sim.machine.work import Work
from tests.cli.running import cli
from tests.graphs import assert_same, inputs_for, target_with
from tests.support import MODELS, shared, shared_names

CNN = MODELS / "tiny_cnn_int8.tflite"
STORED = Path(__file__).with_name("program_version_1")
STORED_PACKAGES = ("npu_sim.ir", "npu_sim.ethosu")
"""Their operators can stand in a Program. Those that only the kernels make cannot."""
BUILDS = [
    ("reference", None),
    ("nvdla-small", None),
    ("multicore-example", None),
    ("ethos-u55-128", None),
    ("ethos-u85-256", None),
    ("ethos-u55-128", "cpu"),
]
PATTERNS = [
    "tflite/*.tflite",
    "onnx/*.onnx",
    "executorch/*/model.pte",
    "mil/*.ml*",
    "tosa/networks/*/test.tosa",
]
CORPUS = [name for each in [*PATTERNS, "mission/*/test.json"] for name in shared_names(f"corpus/{each}")]


def assert_round_trip(emulator, path):
    emulator.save_program(path)
    again = npu_sim.Emulator(emulator.model, program=path)
    ours, theirs = (dataclasses.replace(each.estimate(), notes=()) for each in (again, emulator))
    assert ours.to_dict() == theirs.to_dict()
    if not emulator.graph.cannot_run:
        inputs = inputs_for(emulator.model)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(1 + bool(emulator.graph.states)):
                assert_same(again.run(inputs), emulator.run(inputs))
        assert not [each for each in caught if "does not compute the model" in str(each.message)]
    again.save_program(second := path.with_suffix(".again"))
    assert second.read_text() == path.read_text()


@pytest.mark.parametrize(("target", "compiler"), BUILDS)
@pytest.mark.parametrize("name", ["tiny_cnn_int8.tflite", "tiny_cnn_qdq.onnx"])
def test_a_program_comes_back_with_the_same_bits_and_cycles(name, target, compiler, tmp_path):
    assert_round_trip(npu_sim.Emulator(npu_sim.load(MODELS / name), target, compiler), tmp_path / "p.json")


@pytest.mark.long
@pytest.mark.parametrize("target", ["reference", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("name", CORPUS)
def test_every_corpus_program_comes_back(name, target, tmp_path):
    try:
        model = npu_sim.load(shared(name))
        emulator = npu_sim.Emulator(model, target_with(1 << 26, target))
    except npu_sim.Error as refusal:
        # There is no program then, and the command must say so instead of writing one.
        done = cli("inspect", shared(name), "--target", target, "--save-program", tmp_path / "p.json")
        assert done.code and not (tmp_path / "p.json").exists(), refusal
    else:
        assert_round_trip(emulator, tmp_path / "p.json")


@pytest.fixture(scope="module")
def model():
    return npu_sim.load(CNN)


def document_of(model, path, target="reference"):
    npu_sim.Emulator(model, target).save_program(path)
    return json.loads(path.read_text())


def opened(model, path, document):
    path.write_text(json.dumps(document))
    return npu_sim.Emulator(model, program=path)


def first(document, kind):
    return next(each for each in document["programs"]["main"]["commands"] if each["command"] == kind)


@pytest.mark.parametrize("target", ["reference", "multicore-example", "ethos-u55-128"])
def test_a_missing_wait_is_refused_by_the_command_that_needed_it(model, target, tmp_path):
    document = document_of(model, tmp_path / "p.json", target)
    commands = max((each["commands"] for each in document["programs"].values()), key=len)
    loaded = commands.index(next(each for each in commands if each["command"] == "dma"))
    del commands[next(at for at, each in enumerate(commands) if each["command"] == "wait" and at > loaded)]
    with pytest.raises(npu_sim.ProgramError, match=r"p\.json: layer .* command \d+ uses .* without waiting"):
        opened(model, tmp_path / "p.json", document)


def test_a_program_must_wait_for_its_last_store(model, tmp_path):
    document = document_of(model, tmp_path / "p.json")
    document["programs"]["main"]["commands"].pop()
    with pytest.raises(npu_sim.ProgramError, match=r"command \d+ is unfinished at the end"):
        opened(model, tmp_path / "p.json", document)


def test_a_transfer_must_wait_for_the_transfer_whose_bytes_it_reads(model, tmp_path):
    document = document_of(model, tmp_path / "p.json")
    load = first(document, "dma")
    back = load | {"source": load["destination"], "destination": load["source"]}
    document["programs"]["main"]["commands"].insert(1, back)
    with pytest.raises(npu_sim.ProgramError, match=r"command 1 uses .* without waiting for the dma queue"):
        opened(model, tmp_path / "p.json", document)


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("dma", lambda c: c["destination"].update(address=1 << 30), "command 0 addresses bytes"),
        (
            "dma",
            lambda c: c["destination"].update(address=c["destination"]["address"] + 1),
            "command 3 reads",
        ),
        ("dma", lambda c: c["source"].update(region="flash"), "command 0: there is no region 'flash'"),
        ("dma", lambda c: c["source"].update(shape=[1, 8, 32, 3]), "command 0: the destination must be"),
        ("dma", lambda c: c["source"].update(adress=0), "command 0: source.adress: Extra inputs"),
        ("wait", lambda c: c.update(queue="dmaa"), "command 2: the queues are"),
        ("wait", lambda c: c.update(outstanding=-1), "command 2: outstanding: Input should be greater"),
        ("compute", lambda c: c["operator"].update(name="CONV"), "command 3: the name 'CONV' is not"),
        ("compute", lambda c: c["operator"].update(strid=[1, 1]), "command 3: CONV2D has no field 'strid'"),
        ("compute", lambda c: c["operator"].update(stride=[1, 1]), "command 3: it gives int8"),
        ("compute", lambda c: c["work"].update(kernel=[1, 1]), r"command 3: work.kernel must be \(3, 3\)"),
        ("compute", lambda c: c["work"].update(block=[0, 1, 1]), "command 3: work.block cannot be 0"),
    ],
)
def test_an_error_names_the_command(model, kind, edit, message, tmp_path):
    document = document_of(model, tmp_path / "p.json")
    edit(first(document, kind))
    with pytest.raises(npu_sim.ProgramError, match=message):
        opened(model, tmp_path / "p.json", document)


def test_a_schedule_without_overlap_keeps_the_bits_and_is_slower(model, tmp_path):
    document, own = document_of(model, tmp_path / "p.json"), npu_sim.Emulator(model)
    main = document["programs"]["main"]
    main["commands"] = [
        each
        for command in main["commands"]
        if command["command"] != "wait"
        for each in (command, {"command": "wait", "layer": command["layer"], "queue": command["command"]})
    ]
    del main["allocations"]
    serial, inputs = opened(model, tmp_path / "p.json", document), inputs_for(model)
    assert_same(serial.run(inputs), own.run(inputs))
    assert serial.estimate().npu_cycles > own.estimate().npu_cycles


def test_a_sound_program_that_computes_something_else_is_run_as_it_is_and_named(model, tmp_path):
    document = document_of(model, tmp_path / "p.json")
    first(document, "compute")["operator"]["input_zp"] = 100
    emulator, inputs = opened(model, tmp_path / "p.json", document), inputs_for(model)
    with pytest.warns(npu_sim.MiscompilationWarning, match="does not compute the model"):
        batch = emulator.run_batch({name: value[None] for name, value in inputs.items()})
    assert_same({name: value[0] for name, value in batch.items()}, emulator.run(inputs))


@pytest.mark.filterwarnings("ignore::npu_sim.HazardWarning")
@pytest.mark.parametrize("target", ["reference", "nvdla-small", "ethos-u85-256"])
def test_any_one_changed_field_runs_or_gets_an_error_of_ours(model, target, tmp_path):
    text, rng, outcomes = json.dumps(document_of(model, tmp_path / "p.json", target)), random.Random(0), set()
    for _ in range(25):
        document = json.loads(text)
        holder, key = rng.choice(list(document["programs"].values())), "commands"
        while (
            isinstance(holder[key], dict | list) and holder[key] and (key == "commands" or rng.random() < 0.9)
        ):
            holder = holder[key]
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = rng.choice([0, 1, -1, 3, 70, 1 << 40, None, "int16", [], [1], {}])
        try:
            emulator = opened(model, tmp_path / "p.json", document)
            emulator.estimate()
            emulator.run(inputs_for(model))
            outcomes.add("ran")
        except npu_sim.Error:
            outcomes.add("refused")
    assert "refused" in outcomes


def test_the_commands_write_and_read_a_program(model, tmp_path):
    path = tmp_path / "p.json"
    assert cli("inspect", CNN, "--target", "nvdla-small", "--save-program", path).code == 0
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    own = cli("run", CNN, "--target", "nvdla-small", "--output-dir", tmp_path, "--json").json
    given = cli("run", CNN, "--program", path, "--output-dir", tmp_path, "--json").json
    assert (given["outputs"], given["npu_cycles"]) == (own["outputs"], own["npu_cycles"])
    assert cli("estimate", CNN, "--program", path, "--sram-curve", "--json").json["target"] == "nvdla-small"
    assert cli("estimate", CNN, "--program", path, "--html", path).code == 2
    other = cli("run", MODELS / "ds_cnn.tosa", "--program", path, "--output-dir", tmp_path, "--json")
    assert "but the model takes" in other.json["message"]


def test_velas_program_is_refused_on_another_npu(model, tmp_path):
    document_of(model, tmp_path / "p.json", "ethos-u55-128")
    with pytest.raises(npu_sim.TargetError, match="for ethos-u55-128"):
        npu_sim.Emulator(model, "ethos-u55-256", program=tmp_path / "p.json")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a program file"),
        ('{"format": "npu-sim program"}', "version None"),
    ],
)
def test_other_files_are_refused(model, text, message, tmp_path):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(npu_sim.ProgramError, match=message):
        npu_sim.Emulator(model, program=tmp_path / "p.json")


def test_every_operator_has_a_name_in_the_file():
    def concrete(kind):
        for each in kind.__subclasses__():
            yield from [each] if "name" in vars(each) and each.__module__.startswith(STORED_PACKAGES) else []
            yield from concrete(each)

    assert set(concrete(Operator)) <= set(attributes.OPERATORS.values())


def test_the_fields_of_version_1_are_still_read():
    """A field of an operator is a field of the file, so renaming one needs a migration."""
    kinds = attributes.OPERATORS | attributes.WEIGHT_ENCODINGS | attributes.RECORD_ENCODINGS
    kinds |= attributes.TABLE_ENCODINGS | {"work": Work}
    for line in (STORED / "fields.txt").read_text().splitlines():
        name, *stored = line.split()
        fields = dataclasses.fields(kinds[name])
        assert {each.name for each in fields if each.default is dataclasses.MISSING} <= set(stored)
        assert set(stored) <= {each.name for each in fields}


def test_a_stored_program_of_version_1_runs():
    model = npu_sim.load(MODELS / "fully_connected.tosa")
    emulator, inputs = npu_sim.Emulator(model, program=STORED / "fully_connected.json"), inputs_for(model)
    assert_same(emulator.run(inputs), npu_sim.evaluate(model, inputs))
    assert "CONV2D" in format_program(emulator.program)


def test_vectors_follow_a_given_program_and_are_checked_from_their_copy(tmp_path):
    model, path, folder = npu_sim.load(CNN), tmp_path / "p.json", tmp_path / "v"
    roomy = npu_sim.Emulator(model, "reference")
    small = npu_sim.load_target("reference", {"memory.sram.size_bytes": roomy.program.sram_bytes // 2})
    npu_sim.Emulator(model, small).save_program(path)
    options = "--target", "reference", "--format", "hex", "--output-dir", folder
    own = len(npu_sim.write_vectors(model, folder, target="reference", formats=["hex"]).manifest.groups)
    assert cli("vectors", CNN, "--program", path, *options).code == 0
    assert len(json.loads((folder / "manifest.json").read_text())["groups"]) > own
    path.unlink()
    for each in folder.glob("sample0/0*/output.hex"):
        each.with_name("output.dut.hex").write_bytes(each.read_bytes())
    result = npu_sim.check_dumps(model, folder)
    assert (result.passed, result.stored_files, result.ignored) == (True, 0, [])
    assert cli("vectors", CNN, "--program", folder / "program.json", *options).code == 2
    assert cli("vectors", CNN, *options).code == 0
    assert not (folder / "program.json").exists()
