import pytest

import npu_sim
from npu_sim.explore.fitting.measurements import Measurement, read_measurements


@pytest.mark.parametrize(
    "text",
    [
        "model;npu_cycles;latency_ms\na.tflite;1200;2,5\n",
        "model\tnpu_cycles\tlatency_ms\na.tflite\t1200\t2.5\n",
        "sep=;\nBoard 2, at 400 MHz;;\n\nModel;NPU cycles;Latency (ms)\na.tflite;1,2E+03;2,50\n;;\n",
        "model,npu_cycles,latency_ms,note\na.tflite,1200,2.500,warm; second run\n",
    ],
)
def test_every_form_gives_the_same_measurement(tmp_path, text):
    (tmp_path / "a.tflite").touch()
    (tmp_path / "m.csv").write_text(text)
    assert read_measurements(tmp_path / "m.csv") == [Measurement(tmp_path / "a.tflite", 1200, 2.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "model;npu_cycles\na;1.200",
            r"line 2: npu_cycles is '1\.200', which could hold a decimal or a thousands",
        ),
        ('Title\nmodel,latency_ms\na,"1,200"', "line 3: latency_ms is '1,200'"),
        ("model,cycles,npu_cycles\na,1,2", "two columns are named npu_cycles"),
        ("name;time\na;1", "no line names the columns"),
    ],
)
def test_an_ambiguous_table_is_refused(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(npu_sim.InputError, match=message):
        read_measurements(tmp_path / "m.csv")
