"""The benchmarks' own arithmetic and guards. Nothing here asserts a time."""

import json
import sys
import time

import numpy as np
import pytest

from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.speed.attention import contenders, sections
from benchmarks.speed.attention.targets import crossover_length, targets
from benchmarks.speed.attention.timing import Entry, Result, Timer
from benchmarks.speed.attention.workload import Workload
from benchmarks.speed.gpu import jobs
from benchmarks.speed.gpu.targets import targets as gpu_targets
from benchmarks.target import Target
from tests.attention.cases import Case
from tests.needs import ROOT, needs

SMALL = Workload(batch=2, length=128, heads=2, dtype="float32", window=32, head_dim=16)


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[needs("compare")] * (x in ("quality.converted", "quality.search"))) for x in BENCHMARKS],
)
def test_each_benchmark_has_its_help_and_its_method(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"python -m benchmarks {name}" in capsys.readouterr().out
    assert f"`{name}" in (ROOT / "benchmarks" / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("measured", "status"), [(2, 0), (1.9, 1), (None, 1), (np.nan, 1)])
def test_a_target_that_is_missed_or_not_measured_fails_the_run(measured, status, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.speed.pooling.run", lambda _: ["A line", Target("ratio", measured, "at least", 2)])
    assert main(["speed.pooling"]) == status
    assert capsys.readouterr().out.endswith("at least 2: MISSED\n" if status else "at least 2: met\n")


def timer(deadline=float("inf")):
    return Timer(dtype="float32", matmul_size=16, rounds=1, seconds_per_turn=0, deadline=deadline)


@pytest.mark.parametrize("causal", [False, True])
def test_useful_work_counts_the_oracles_pairs(causal):
    work = SMALL.but(causal=causal, dilation=3, global_tokens=5)
    attended, _ = Case(128, 32, causal=causal, dilation=3, globals=(tuple(range(5)),) * 2).pattern()
    assert work.but(backward=False).useful_flops == 4 * attended.sum() * 16
    assert work.useful_flops == 3.5 * 4 * attended.sum() * 16


def test_a_wrong_contender_is_not_timed_and_a_missing_one_says_why(monkeypatch):
    def off_by_one(work):
        return contenders.in_jax(lambda work: contenders.ours("chunked", work.but(window=34)), work)

    def wrong_gradient(work):
        runner = sections.entry("loop", work).build(work)
        return runner._replace(probe=lambda: [x * (1 + 0.01 * (n == 2)) for n, x in enumerate(runner.probe())])

    monkeypatch.setitem(sys.modules, "tokamax", None)
    entries = [Entry("ours", SMALL, off_by_one), Entry("loop", SMALL, wrong_gradient)]
    results = timer().compare("peers", entries + [sections.entry(name, SMALL) for name in ("tokamax", "jax.nn cuDNN")])
    assert [result.milliseconds for result in results] == [None] * 4
    assert results[0].wrong.startswith("its output is off")
    assert results[1].wrong.startswith("its key gradient is off by 0.01")
    assert results[2].skipped.startswith("tokamax is not installed")
    assert results[3].skipped


def test_what_does_not_fit_in_time_or_memory_is_skipped(monkeypatch):
    entries = [sections.entry("reference", SMALL)]
    assert "time limit" in timer(deadline=time.monotonic()).compare("lengths", entries)[0].skipped
    monkeypatch.setattr(contenders, "device_memory", lambda device: 100_000)
    assert "out of memory" in timer().compare("lengths", entries)[0].skipped


def test_the_hopper_targets_need_mosaic_to_have_run_and_to_beat_every_peer():
    def met(mosaic_ms):
        times = dict.fromkeys(sections.PEERS) | {"mosaic": mosaic_ms, "tokamax": 1.0, "dense": 9.0}
        return [
            target.met
            for target in targets(
                [
                    Result("peers", name, "", SMALL.but(backward=backward), milliseconds=ms, tflops=ms and 270 / ms)
                    for name, ms in times.items()
                    for backward in (False, True)
                ],
                "hopper",
            )
        ]

    assert met(0.9) == [False, True, True, True]
    assert met(1.05) == [False, False, True, False]
    assert met(None) == [False] * 4


def test_the_crossover_is_where_banded_wins_for_good():
    times = {64: (1, 2), 128: (3, 2), 256: (3, 4), 512: (3, 8)}
    results = [Result("crossover", "", "", SMALL.but(length=n), milliseconds=ms) for n in times for ms in times[n]]
    assert crossover_length(results) == 256
    assert crossover_length(results[:4]) is None


@needs("compare")
def test_transformers_is_given_the_same_problem():
    assert timer().compare("peers", [sections.entry("transformers", SMALL)])[0].milliseconds


@needs("slow")
def test_the_benchmark_writes_every_section(tmp_path):
    sizes = sections.Sizes(SMALL, 1, (64, 128), (64,))
    main(["speed.attention", "--output", str(tmp_path), "--rounds", "1", "--sections", *sections.SECTIONS], sizes=sizes)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert not [result for result in results if result["wrong"]]
    assert all(result["milliseconds"] or result["skipped"] for result in results)
    timed = [result for result in results if result["milliseconds"]]
    assert {result["section"] for result in timed} == set(sections.SECTIONS)
    assert {result["name"] for result in timed} >= {"chunked", "reference", "loop", "jax.nn XLA", "dense"}
    assert np.isfinite([result["matmul_share"] for result in timed]).all()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"peers", "lengths", "features", "crossover"}


def test_every_gpu_target_is_met_by_figures_at_its_bound_and_missed_without_any():
    def call(forward, both, **peers):
        def results(number, ms):
            times = {"mosaic": ms} | {name: x[number] for name, x in peers.items()}
            return {name: {"name": name, "milliseconds": ms, "wrong": None} for name, ms in times.items()}

        return {"forward": results(0, forward), "both passes": results(1, both)}

    figures = {name: call(0.16, 0.56) for name in jobs.FULL_SIZE.calls} | {
        "plain": call(0.153, 0.54, tokamax=(0.19, 4.0)),
        "causal, window 4,096": call(0.9, 3.4, **{"jax.nn cuDNN": (0.97, 3.43)}),
        **{f"check of {name}": {"status": "passed"} for name in ("mosaic", "triton")},
        **{name: {"milliseconds": 58, "hours": 4} for name in jobs.FULL_SIZE.steps},
        **{f"first step of {name}": {"cold": 60, "warm": 15} for name in jobs.FULL_SIZE.commands},
    }
    assert all(target.met for target in gpu_targets(figures))
    assert not any(target.met for target in gpu_targets({}))
    slower = figures | {"padding mask": call(0.162, 0.56), "enwik8 stage 5": {"hours": 4.1}}
    missed = [target.what for target in gpu_targets(slower) if not target.met]
    assert missed == ["padding mask over plain, forward", "enwik8's whole recipe, hours"]


@needs("slow")
def test_the_gpu_benchmark_runs_its_workers_and_the_real_command(tmp_path):
    plan = jobs.Plan(
        calls={"plain": (SMALL.but(masked=True, document=50), ("chunked", "jax.nn cuDNN"))},
        steps={"enwik8 stage 1": {"name": "enwik8:tiny", "rows": 1}, "broken": {"name": "none such"}},
        commands=("quickstart",),
    )
    assert main(["speed.gpu", "--output", str(tmp_path), "--minutes", "30"], plan=plan) == 1
    figures = json.loads((tmp_path / "results.json").read_text())["figures"]
    assert figures["plain"]["both passes"]["chunked"]["milliseconds"] > 0
    assert figures["enwik8 stage 1"]["hours"] > 0
    assert "There is no config" in figures["broken"]["skipped"]
    assert all(figures["first step of quickstart"].values())
