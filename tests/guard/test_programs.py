"""A seeded sample of the random programs of programs.py."""

import contextlib

import pytest

import safe_ops

from ..harness import HEARS_EVERY_POINTER, SHOWS_INNER_NODE, assert_equal
from . import programs
from .programs import AS_STOCK, RECOMPUTED, SILENT, WRITING, generate, judge

pytestmark = pytest.mark.filterwarnings("ignore::safe_ops.StaleParameterWarning")


def test_no_guard_is_wrong_and_few_alarms_are_false(extension):
    counts, wrong = programs.survey(range(250))
    assert wrong == []
    assert counts["protect"]["right"] > 170 and counts["diagnose"]["right"] > 50
    assert all(verdicts["false alarm"] <= 3 for verdicts in counts.values())
    assert not counts["recompute"]["false alarm"]
    # recompute() is no guard. On the plain engine, what a Function closes over can change unseen.
    assert counts["recompute"][AS_STOCK] <= 30 or not extension  # It is then stock.
    assert all(counts[guard][AS_STOCK] <= (0 if extension else 1) for guard in programs.GUARDS)


def test_protect_cures_every_program_that_recomputes_nothing(extension):
    outcomes = []
    for seed in range(1000, 1200):
        program, guard = generate(seed, without=RECOMPUTED), programs.GUARDS["protect"]()
        outcomes.append(programs.outcome(program, guard, programs.oracle(program)))
        # A custom Function could hold the array whose memory this step overwrites.
        if {("scribble", 0), ("state", 6)} <= {step[:2] for step in program}:
            assert outcomes.pop() != "wrong"
    # What could be the noise of an in-place RReLU is refused where that cannot be told.
    refusals = 0 if extension or SHOWS_INNER_NODE else 2
    assert "wrong" not in outcomes and outcomes.count("refused") <= refusals


def test_guards_pass_every_program_that_overwrites_nothing(extension):
    for seed in range(2000, 2100):
        program = generate(seed, without=(*WRITING, "scribble"))
        program = [step for step in program if step[1] != programs.TRAINING_NORM]
        assert set(judge(program).values()) == {"right"}, seed


def test_patch_is_right_or_keeps_stocks_error(extension):
    outcomes = []
    for seed in range(3000, 3200):
        program = [s for s in generate(seed, without=SILENT) if s[1] != programs.TRAINING_NORM]
        wanted = programs.oracle(program)
        outcomes.append(programs.outcome(program, safe_ops.patch(), wanted))
    assert "wrong" not in outcomes and min(map(outcomes.count, ("right", "refused"))) > 40


def test_program_that_stock_gets_right_runs_unchanged(extension):
    """Here a refusal is a failure. The plain engine may refuse what it cannot judge."""
    checked = 0
    for seed in range(4000, 4150):
        program = programs.accepted_by_stock(generate(seed, without=("unseen",)))
        if programs.outcome(program, contextlib.nullcontext(), programs.oracle(program)) != "right":
            continue
        checked, wanted = checked + 1, programs.run(program)
        for name, block in {**programs.GUARDS, "recompute": safe_ops.recompute}.items():
            got = programs.results(program, block())
            if extension and HEARS_EVERY_POINTER:
                assert_equal(got, wanted, msg=f"{name}, seed {seed}")
            else:
                assert got is None or programs.agree(got, wanted), (name, seed)
    assert checked > 80
