"""The timeline, in Perfetto's file and in the page, and the rest of the page."""

import functools
import itertools
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, small_layer
from ranks import topology
from recordings import HOSTILE, report
from simulated import Job
from torch import nn
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.tools.record import stopwatch
from moe_comm.tools.record.clock import CudaClock
from moe_comm.tools.traces.records import Header, Phase

pytestmark = pytest.mark.slow

SAMPLES = Path(__file__).parents[2] / "samples"


def spans_by_rank(command, folder, *options):
    command("report", folder, "--perfetto", folder / "new/timeline.json", *options)
    events = json.loads((folder / "new/timeline.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "b" for event in events) == sum(event["ph"] == "e" for event in events)
    ranks = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    return {name: [e for e in events if e["pid"] == pid and e["ph"] == "X"] for pid, name in ranks.items()}


def train(folder, how):
    model = mc.parallelize(nn.Sequential(small_layer(), small_layer(shared=True)), topology())
    call = functools.partial(checkpoint, model.module, use_reentrant=False) if how == "recomputed" else model

    def loss(part):
        return call(own_tokens(40, 16, seed=part).requires_grad_()).sum()

    # Few pending marks, so that a step is handed in by parts.
    with mock.patch.object(stopwatch, "_MOST_PENDING", 7), mc.record_traffic(model, folder) as recorder:
        for _ in range(3):
            mc.accumulate_gradients(model, range(3), loss) if how == "interleaved" else loss(0).backward()
            recorder.step()
    dist.barrier()


@pytest.mark.parametrize("how", ["plain", "recomputed", "interleaved"])
def test_each_moment_of_a_step_is_in_one_phase(two_ranks, tmp_path, command, how):
    two_ranks.run(train, tmp_path, how)
    by_rank = spans_by_rank(command, tmp_path, "--timeline", "1")
    assert list(by_rank) == ["rank 0 (node 0)", "rank 1 (node 0)"]
    for step, *spans in by_rank.values():
        assert step["name"].startswith("step 1 ")
        assert [span["ts"] for span in spans] == [step["ts"], *(span["ts"] + span["dur"] for span in spans[:-1])]
        assert sum(span["dur"] for span in spans) == step["dur"]
        names = [span["name"] for span in spans]
        assert (names[0], names[-1]) == ("Before the first MoE layer", "After the last MoE layer")
        assert names.count(names[0]) == (3 if how == "interleaved" else 1)
        phases = {(span["name"], span["args"].get("layer")) for span in spans}
        passes = ["Dispatch", "Experts", "Combine"]
        assert phases >= set(itertools.product([*passes, *(f"{name}, backward" for name in passes)], "01"))
        assert ("Dispatch, recomputed" in names) == (how == "recomputed")
    verdict = report(command, tmp_path, "--steps", "1:2")["verdict"]
    mean = np.mean([spans[0]["dur"] for spans in by_rank.values()]) / 1e6
    assert verdict["typical_step_seconds"] == pytest.approx(mean, abs=1e-5)


def test_ranks_line_up_though_their_clocks_do_not(tmp_path, command):
    with mock.patch("time.time", side_effect=(1e9 + 3.7 * (n % 4) for n in itertools.count())):
        Job(after=[2, 30, 2, 9]).write(tmp_path)
    by_rank = spans_by_rank(command, tmp_path, "--timeline", "3").values()
    assert [spans[0]["ts"] for spans in by_rank] == pytest.approx([0, 28_000, 0, 7000], abs=2)
    ends = [[span["ts"] + span["dur"] for span in spans if span["name"] == "Combine"] for spans in by_rank]
    assert np.ptp(ends, 0).max() <= 2


def test_steps_that_have_no_timeline_are_refused(tmp_path, command):
    file = tmp_path / "timeline.json"
    Job().write(tmp_path)
    for folder, options, message in [
        (tmp_path, ["--timeline", "8"], "choose from 0 to 7"),
        (tmp_path, ["--timeline", "1", "--steps", "2:"], "choose from 2 to 7"),
        (tmp_path, ["--timeline", ",".join("012345678")], "can have 8 steps"),
        (SAMPLES / "trace-1", [], "has no timeline"),
    ]:
        assert message in command("report", folder, "--perfetto", file, *options, fails=True)
    assert not file.exists()
    (tmp_path / "rank-00001.spans").write_bytes(b"x" * 99)
    assert "PARTIAL TRACE: rank 1: missing or damaged timelines" in command("report", tmp_path, "--perfetto", file)


def test_a_record_of_several_steps_has_the_timeline_of_its_last(tmp_path, command):
    with mc.record_traffic(layer := small_layer(), tmp_path, steps_per_record=4) as recorder:
        for _ in range(6):
            layer(torch.randn(9, 16))
            recorder.step()
    assert spans_by_rank(command, tmp_path)["rank 0 (node 0)"][0]["name"].startswith("step 3 ")


def test_a_very_long_step_keeps_its_totals_and_the_start_of_its_timeline(tmp_path, command):
    with mock.patch.object(stopwatch, "MOST_SPANS", 10):
        Job().write(tmp_path)
    assert report(command, tmp_path)["verdict"]["typical_step_seconds"] == pytest.approx(0.0516)
    assert spans_by_rank(command, tmp_path)["rank 0 (node 0)"][1]["name"] == "Before the first MoE layer"


def test_a_gpus_times_are_taken_in_once_every_event_has_passed_and_never_waited_for():
    events = []

    def event(enable_timing):
        own = mock.Mock(ms=len(events), **{"query.return_value": False})
        own.elapsed_time = lambda other: other.ms - own.ms
        events.append(own)
        return own

    record = np.zeros(1, Header(0, [0], [0], {"moe": 2}).step_type)
    with mock.patch.multiple(torch.cuda, Event=event, current_stream=mock.Mock()):
        watch = stopwatch.Stopwatch(clock := CudaClock(torch.device("cuda")))
        watch.start(stopwatch.Step(record, keeps_spans=False))
        watch.enter(0, False)
        watch.mark(0, Phase.EXPERTS, False)
        watch.mark(0, Phase.BETWEEN_LAYERS, False)
        watch.stop()
    for own in reversed(events):
        assert record["seconds"] == 0
        own.query.return_value = True
        clock.catch_up()
    assert (record["seconds"][0], *record["outside"][0]) == pytest.approx((0.004, 0.001, 0, 0.001))
    assert not any(own.synchronize.called for own in events)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, command, tmp_path):
    """Opens the page of some traces, which must draw every chart with no error and no network."""
    page, problems = browser.new_page(), []
    for event in ("pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.on("request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or problems.append(request))

    def open_page(*traces):
        command("report", *traces, "--html", tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator(".cartesianlayer .subplot.xy").count() == page.locator(".chart:visible").count() > 0
        assert (page.title(), page.locator("img").count()) == ("Token traffic", 0)
        return page

    yield open_page
    page.close()
    assert problems == []


def test_the_page_draws_a_large_job_and_keeps_names_as_text(tmp_path, opened):
    names = (*(f"model.layers.{number}.mlp" for number in range(29)), f"model.layers.{HOSTILE}.mlp")
    popularity = np.random.default_rng(0).lognormal(4, 0.6, (30, 256)).astype(int)
    job = Job(64, 64, 8, names, 2, popularity, before=lambda step: 5000 if step == 0 else 2)
    page = opened(job.write(tmp_path / "<img src=x>"))
    assert "Hot experts" in page.locator("h1").text_content()
    assert page.locator("section", has_text="Traffic between ranks").locator(".shapelayer path").count() == 14
    labels = page.locator("section", has_text="Load on each expert").locator(".ytick text")
    assert (labels.count(), labels.first.text_content(), labels.last.text_content()) == (
        30,
        "layer 0",
        "…" + HOSTILE[-32:],
    )
    boxes = [label.bounding_box() for label in labels.all()]
    assert all(above["y"] + above["height"] <= below["y"] + 1 for above, below in itertools.pairwise(boxes))
    page.get_by_role("button", name="Step 0 (warm-up)").click()
    assert page.locator("#timeline .step:visible .ytick text").count() == 64


def test_a_page_has_only_the_charts_that_show_something(tmp_path, opened):
    with mc.record_traffic(layer := small_layer(), tmp_path / "alone"):
        layer(torch.randn(9, 16))
    titles = opened(tmp_path / "alone").locator("section:has(.chart) h2").all_text_contents()
    assert titles == ["Timeline", "Load on each expert"]
    assert "Timeline" not in opened(SAMPLES / "trace-1").locator("h2").all_text_contents()
    page = opened(Job(link=5).write(tmp_path / "a"), Job().write(tmp_path / "b"))
    assert "B is 1.74x as fast" in page.locator("h1").text_content()
