"""``python -m safe_ops bench``. No test here depends on a time."""

import json
import types

import pytest
import torch

import safe_ops
from safe_ops.__main__ import main
from safe_ops._bench import command, timing
from safe_ops._bench.cases import CASES, Case


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(command, "_SECONDS", 0)
    monkeypatch.setattr(timing, "_TURN", 0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_covers_every_op_and_writes_the_same_figures(capsys, tmp_path, dtype):
    path = tmp_path / "my figures.json"
    arguments = ["--shape", "2", "4", "8", "16", "--dtype", dtype, "--device", "cpu"]
    assert main(["bench", *arguments, "--json", str(path)]) == 0
    printed, stored = capsys.readouterr(), json.loads(path.read_text())
    assert set(stored["ops"]) >= set(safe_ops.functional.__all__) and not stored["not timed"]
    assert printed.out.startswith(f"safe_ops {safe_ops.__version__}; torch {torch.__version__}")
    assert f"[{len(CASES)}/{len(CASES)}]" in printed.err
    relu = stored["ops"]["relu"]
    assert relu["bytes saved"] <= 132 < 2048 <= relu["eager's bytes saved"]
    (line,) = (line for line in printed.out.splitlines() if line.startswith("| relu |"))
    cells = [float(cell.replace(",", "")) for cell in line.split("|")[2:-1]]
    assert cells == pytest.approx(list(relu.values()), abs=0.006)


def test_wrong_result_is_not_timed(capsys, monkeypatch):
    monkeypatch.setitem(CASES, "relu", Case(torch.relu, torch.abs))
    assert main(["bench", "--shape", "16"]) == 1
    assert "relu was not timed: its result differs" in capsys.readouterr().out


def test_shape_that_an_op_cannot_take_fails_only_if_that_op_was_named(capsys):
    assert main(["bench", "--shape", "16"]) == 0
    assert "relu_max_pool2d was not timed" in capsys.readouterr().out
    assert main(["bench", "relu_max_pool2d", "--shape", "16"]) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gelu"], "'gelu' is no op"),
        (["--shape", "0"], "no positive whole number"),
        (["--dtype", "int8"], "invalid choice"),
        (["--device", "cuda:99"], "cannot be used"),
        (["--device", "meta"], "cannot be used"),
        (["--json", "no such folder/out.json"], "no such folder"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_a_gpu_is_timed_between_two_events(monkeypatch):
    log = []
    event = types.SimpleNamespace(
        record=lambda stream: log.append("record"),
        synchronize=lambda: log.append("wait"),
        elapsed_time=lambda end: 6.0,
    )
    monkeypatch.setattr(torch, "Event", lambda *_, **__: event)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: log.append("drain"))
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: None)
    assert timing._time(lambda: log.append("work"), 2, torch.device("cuda")).total == 0.003
    assert log == ["drain", "record", "work", "work", "record", "wait"]
