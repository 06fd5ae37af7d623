"""Units, link profiles, the cost model, and the commands that show them."""

import contextlib
import dataclasses
import io
import json
import math
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from moe_comm._util.units import format_size, format_time, parse_rate, parse_share, parse_size, parse_time
from moe_comm.cli import main
from moe_comm.collectives import ALGORITHMS, all_to_all_seconds, choose, executor, price
from moe_comm.links import LINK_PRESETS, Link, LinkProfile
from moe_comm.pricing import alpha_beta
from moe_comm.pricing.fit import Timing, fit_links
from moe_comm.tools.diagnostics import collective_bench

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[2] / "samples" / "links-1.json"
FACTORS = {"all_reduce.native": 0.9, "all_to_all.native": 1.25}
IN_SAMPLE = LinkProfile(Link(2e-6, 450e9), Link(7.5e-6, 50e9), 4, "nccl", 0.5, FACTORS, (8, 8))
SLOW_NETWORK = LinkProfile(Link(1e-5, 2e9), Link(1e-4, 5e7), backend="gloo")


def test_quantities_are_read_as_people_type_them():
    sizes = {"500MB": 5e8, "1.5 GiB": 1.5 * 2**30, "4096": 4096, "1e6": 1e6, "1,5 kB": 1500, "1,000,000 bytes": 1e6}
    rates = {"50GB/s": 5e10, "400gbit": 5e10, "400 Gb/s": 5e10, "400Gbps": 5e10, "1 MiB/sec": 2**20, ".5 GBps": 5e8}
    times = {"5us": 5e-6, "5\N{NO-BREAK SPACE}\N{MICRO SIGN}s": 5e-6, "1.5 msec": 1.5e-3, "2 seconds": 2, "0": 0}
    shares = {"10%": 0.1, "12,5 %": 0.125, "0.2": 0.2, "0": 0}
    for parse, expected in ((parse_size, sizes), (parse_rate, rates), (parse_time, times), (parse_share, shares)):
        assert {text: parse(text) for text in expected} == expected


@pytest.mark.parametrize(
    ("parse", "texts", "message"),
    [
        (parse_size, ["500M", "500Mb", "500mb", "1,500 MB"], "ambiguous"),
        (parse_rate, ["400G", "400gbps", "50gb/s"], "ambiguous"),
        (parse_rate, ["50", "50/s"], "no unit"),
        (parse_time, ["5", "5m"], "needs a unit"),
        (parse_size, ["5us", "5GB/s"], "unknown unit"),
        (parse_size, ["", "-1MB", "nan", "1.2.3MB", "1 2 MB"], "is not a size"),
        (parse_size, ["1e999"], "too large"),
        (parse_share, ["10", "8GB", "-5%"], "is not a share"),
    ],
)
def test_doubtful_quantities_are_refused(parse, texts, message):
    for text in texts:
        with pytest.raises(ValueError, match=message):
            parse(text)


@given(st.integers(0, 10**18), st.floats(1e-9, 1e6))
def test_what_is_printed_can_be_read_back(size, seconds):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)
    assert parse_time(format_time(seconds)) == pytest.approx(seconds, rel=1e-3)


def test_a_profile_survives_saving_and_editors(tmp_path):
    path, text = tmp_path / "new" / "links.json", SAMPLE.read_text()
    for profile in (IN_SAMPLE, LinkProfile.preset(), SLOW_NETWORK):
        profile.save(path)
        assert {LinkProfile.load(path), LinkProfile.from_dict(profile.as_dict())} == {profile}
    edited = text.replace('"ports_per_node": 4', '// "two" cards\n"Ports per node": "4", "note": "a // b"')
    for content in (text, text.replace("\n", "\r\n"), edited.replace("[8, 8]", "[8, 8.0,],")):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
            path.write_bytes(content.encode(encoding))
            assert LinkProfile.load(path) == IN_SAMPLE
    path.write_bytes(text.replace("7.5 us", "7,5 \N{MICRO SIGN}s").encode("cp1252"))
    assert LinkProfile.load(path) == IN_SAMPLE
    path.write_text(json.dumps({**json.loads(text), "inside_node": "pcie5"}))
    assert LinkProfile.load(path).inside_node == LINK_PRESETS["pcie5"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"400gbit"', "400", "across_nodes.bandwidth: '400' has no unit"),
        ('"400gbit"', '"400G"', "across_nodes.bandwidth: '400G' is ambiguous"),
        ('"400gbit"', '"0 GB/s"', "across_nodes.bandwidth must be more than 0"),
        ("2e-06", "2", "inside_node.latency: '2' needs a unit"),
        ('"latency": 2e-06,', "", "inside_node.latency: it is missing"),
        ("ports_per_node", "port_per_node", 'did you mean "ports_per_node"'),
        ('node": 4', 'node": 0', "ports_per_node must be"),
        ('node": 4', 'node": 4, "ports_per_node": 2', "given twice"),
        ('"version": 1', '"version": 2', "newer"),
        ("link profile", "placement", "is not a link profile file"),
        ("[8, 8]\n}", "[8", "not valid JSON: Expecting value: line 11"),
        ('"nccl",', '"nccl"]', "not valid JSON: .*line 7"),
        (SAMPLE.read_text(), " ", "is empty"),
    ],
    ids=range(13),
)
def test_a_faulty_profile_is_named_with_its_field(tmp_path, old, new, message):
    (tmp_path / "links.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"links.json.*{message}"):
        LinkProfile.load(tmp_path / "links.json")


def test_a_failed_save_leaves_the_old_file_alone(tmp_path):
    IN_SAMPLE.save(tmp_path / "links.json")
    with mock.patch("os.fsync", side_effect=OSError("disk full")), pytest.raises(OSError, match="disk full"):
        SLOW_NETWORK.save(tmp_path / "links.json")
    assert [LinkProfile.load(path) for path in tmp_path.iterdir()] == [IN_SAMPLE]


@given(st.integers(1, 33), st.integers(0, 10**10))
def test_on_one_tier_the_prices_are_the_textbook_formulas(n, size):
    alpha, whole, depth = 1e-5, size / 2e9, math.ceil(math.log2(n))
    spread = (n - 1) * (alpha + whole / n)
    formulas = {
        ("all_reduce", "ring"): 2 * spread,
        ("all_reduce", "tree"): 2 * depth * (alpha + whole),
        ("all_reduce", "root"): 2 * (n - 1) * (alpha + whole),
        ("broadcast", "tree"): depth * (alpha + whole),
        ("all_gather", "ring"): spread,
        ("reduce_scatter", "pairwise"): spread,
        ("all_to_all", "pairwise"): spread,
    }
    assert {key: price(*key, size, [n], SLOW_NETWORK).seconds for key in formulas} == pytest.approx(formulas)


@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([1e3, 3.5e6]))
def test_the_formulas_for_equal_nodes_give_what_counting_the_messages_gives(count, ranks, size):
    cases = [(collective, name) for collective, names in ALGORITHMS.items() for name in names]

    def prices():
        alpha_beta.traffic_of.cache_clear()
        return [dataclasses.astuple(price(*case, size, [ranks] * count, SLOW_NETWORK))[1:] for case in cases]

    with mock.patch.object(alpha_beta, "waves_on_equal_nodes", return_value=None):
        counted = prices()
    np.testing.assert_allclose(prices(), counted)


def test_an_exchange_lasts_as_long_as_its_busiest_port():
    sent, nodes = np.diag([1e12] * 4), [0, 0, 1, 1]
    assert all_to_all_seconds(sent, nodes, SLOW_NETWORK) == 0
    sent[0, 2] = sent[1, 3] = sent[3, 0] = sent[0, 1] = 5e7
    own_ports = dataclasses.replace(SLOW_NETWORK, ports_per_node=None)
    assert all_to_all_seconds(sent, nodes, SLOW_NETWORK) == pytest.approx(2.0001)
    assert all_to_all_seconds(sent, nodes, own_ports) == pytest.approx(1.0001)
    assert all_to_all_seconds(sent, nodes, dataclasses.replace(own_ports, overlap=1)) == pytest.approx(1)
    sent[1, 2] = 1e8  # Rank 2 now receives 150 MB in two messages, and rank 1 sends as much.
    assert all_to_all_seconds(sent, nodes, own_ports) == pytest.approx(3.0002)
    uniform = all_to_all_seconds(np.full((1024, 1024), 1000), np.arange(1024) // 8, own_ports)
    assert uniform == pytest.approx(price("all_to_all", "pairwise", 1_024_000, [8] * 128, own_ports).seconds)
    for wrong, message in ((sent[:3], r"must be \[4, 4\]"), (-sent, "0 or more"), (sent * np.nan, "finite")):
        with pytest.raises(ValueError, match=message):
            all_to_all_seconds(wrong, nodes, SLOW_NETWORK)


def test_auto_needs_a_clear_gain_and_against_nccl_a_measurement():
    assert choose("all_reduce", 10**8, (2, 2), SLOW_NETWORK) == "hierarchical"
    assert choose("all_reduce", 10**8, (2, 2), None) == choose("all_reduce", 10**8, (4,), SLOW_NETWORK) == "native"
    assert choose("all_reduce", 10**8, (2,) * 8, SLOW_NETWORK) == "native"  # The gain would be 7%.
    assert {choose(name, 10**9, (8, 8), LinkProfile.preset()) for name in ALGORITHMS} == {"native"}
    slow_nccl = dataclasses.replace(IN_SAMPLE, factors={"all_reduce.native": 2})
    assert choose("all_reduce", 10**9, (8, 8), slow_nccl) == "hierarchical"
    assert choose("all_reduce", 10**3, (8, 8), slow_nccl) == choose("all_reduce", 10**9, (8,), slow_nccl) == "native"


@pytest.mark.parametrize("changes", [{}, {"ports_per_node": 4, "overlap": 1.0}])
def test_the_fit_finds_the_links_that_made_the_times(changes):
    factors = {"factors": {"all_reduce.native": 1.4}, "factors_for": (4, 4)}
    truth = dataclasses.replace(SLOW_NETWORK, **factors, **changes)
    cases = [("all_reduce", name, (4, 4)) for name in ALGORITHMS["all_reduce"]] + [("all_reduce", "pairwise", (4,))]
    sizes = [2**12, 2**15, 2**18, 2**21, 2**24]
    timings = [Timing(*case[:2], size, case[2], 0) for case in cases for size in sizes]
    found = fit_links([timing._replace(seconds=timing.predicted(truth)) for timing in timings], "gloo")
    assert (found.ports_per_node, found.overlap) == (truth.ports_per_node, truth.overlap)
    for tier in ("inside_node", "across_nodes"):
        assert vars(getattr(found, tier)) == pytest.approx(vars(getattr(truth, tier)), rel=0.05)
    assert found.factor("all_reduce", "native", (4, 4)) == pytest.approx(1.4, rel=0.01)


def command(line):
    """The exit status, and what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        try:
            return main(line.split()), out.getvalue()
        except SystemExit as stop:
            return stop.code, out.getvalue()


def test_cost_prices_a_ring_and_a_single_root():
    line = "cost all-reduce --ranks 8 --size 500MB --bandwidth 50GB/s --latency 5us"
    ring, root = (json.loads(command(f"{line} --algorithm {name} --json")[1]) for name in ("ring", "root"))
    assert (ring["bytes_per_rank"], ring["seconds"]) == (875e6, pytest.approx(0.01757))
    assert root["bytes_through_busiest_rank"] == 7e9
    assert "17.57 ms" in command(line)[1]
    line = "cost all_reduce --nodes 2 --ranks 4 --size 25MB --across ethernet-100g --backend gloo --algorithm auto"
    assert json.loads(command(f"{line} --json")[1])["bytes_per_node"] == 25e6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cost all-reduce --ranks 8 --size 500M", "'500M' is ambiguous: write MB or MiB"),
        ("cost all-reduce --ranks 0 --size 1MB", "ranks must be a positive integer"),
        ("cost all-reduce --ranks 9 --nodes 2 --size 1MB", "9 ranks do not make 2 nodes"),
        ("cost all-reduce --ranks 100000 --size 1MB", "up to 4096 ranks"),
        ("cost all-reduce --size 1MB", "give --ranks"),
        ("cost all-reduce --ranks 2 --size 1MB --links nowhere.json", "cannot read nowhere.json"),
        ("bench collectives --save links.json", "2 or more ranks"),
        ("bench collectives --min-size 2MB --max-size 1MB", "sizes cannot rise"),
        ("bench collectives --collectives all-to-all --algorithms ring", "all_to_all has no algorithm ring"),
    ],
)
def test_the_commands_name_what_is_wrong(line, message):
    status, output = command(line)
    assert status == 2
    assert message in output


def bench(arguments, corrupt=False):
    exchange = executor._exchange

    def corrupting(incoming, outgoing, group):
        exchange(incoming, outgoing, group)
        if corrupt and dist.get_rank() == 1:
            incoming[0][1][-1] += 1

    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2"),
        mock.patch.object(executor, "_exchange", corrupting),
        mock.patch.object(collective_bench, "_MOST_REPEATS", 1),
        mock.patch("moe_comm.cli.bench_collectives.reuse_freed_memory"),
    ):
        return command(f"bench collectives --min-size 1001 --max-size 5kB --rounds 1 {arguments}")


def test_bench_collectives_checks_times_and_saves_a_profile(four_ranks, tmp_path):
    arguments = f"--algorithms native hierarchical --save {tmp_path}/links.json --dtype bf16 --json"
    statuses, outputs = zip(*four_ranks.run(bench, arguments), strict=True)
    found, links = json.loads(outputs[0]), LinkProfile.load(tmp_path / "links.json")
    assert statuses == (0, 0, 0, 0)
    assert (links.backend, links.factors_for, dict(links.factors)) == ("gloo", (2, 2), found["links"]["factors"])
    bus = {
        "broadcast": 1,
        "reduce": 1,
        "all_reduce": 1.5,
        "all_gather": 0.75,
        "reduce_scatter": 0.75,
        "all_to_all": 0.75,
    }
    rows = [row for row in found["results"] if row["ranks"] == 4]
    assert {row["collective"] for row in rows} == set(bus)
    for row in rows:
        assert row["correct"]
        assert row["algorithm_bandwidth"] == pytest.approx(row["size"] / row["seconds"])
        assert row["bus_bandwidth"] == pytest.approx(row["algorithm_bandwidth"] * bus[row["collective"]])


def test_bench_collectives_fails_on_a_wrong_result_on_any_rank(two_ranks, tmp_path):
    arguments = f"--collectives all-gather --algorithms ring --save {tmp_path}/links.json"
    (status, output), (other_status, _) = two_ranks.run(bench, arguments, corrupt=True)
    assert (status, other_status) == (1, 1)
    assert "WRONG" in output
    assert not list(tmp_path.iterdir())
