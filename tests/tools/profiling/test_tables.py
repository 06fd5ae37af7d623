"""Every table adds up as it is printed, and no finding says nothing."""

import json
import re
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import record, report
from simulated import Job

from moe_comm._util.rounding import adding_up, percentages

UNITS = {"s": 10**6, "ms": 10**3, "us": 1, "B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "%": 1}
AMOUNT = r"(\d[\d.]*) ?(s|ms|us|B|kB|MB|GB|%)(?![a-z])"


def amounts(line):
    return [Decimal(number) * UNITS[unit] for number, unit in re.findall(AMOUNT, line)]


def lines_between(text, first, last):
    return re.search(f"{first}.*\n((?:.+\n)+?.*{last}.*)", text)[1].splitlines()


def assert_adds_up(rows, columns):
    *parts, total = (amounts(row)[-columns:] for row in rows)
    assert len(parts) > 1
    assert [sum(column) for column in zip(*parts, strict=True)] == total
    return total


def check_report(command, folder, html=None):
    text = command("report", folder, *(["--html", html] if html else []))
    step, share = assert_adds_up(lines_between(text, "Where it goes", "A typical step"), 2)
    assert (step, share) == (amounts(text)[0], 100)
    if html:
        page = html.read_text().rpartition("<h2>Where a typical step")[2].partition("</table>")[0]
        assert assert_adds_up(page.split("<tr>")[1:], 2) == [step, 100]

    result = report(command, folder)
    parts = {part["name"]: part["seconds"] for part in result["verdict"]["parts"]}
    assert sum(parts.values()) == pytest.approx(result["verdict"]["typical_step_seconds"])
    for key in (key for key in result["by_layer"][0] if key.endswith("_bytes")):
        assert sum(layer[key] for layer in result["by_layer"]) == result[key], key
    sent = result["inter_node_bytes"] + result["intra_node_bytes"]
    assert np.sum(result["byte_matrix"]) == sent
    assert sum(by["inter_node_bytes"] + by["intra_node_bytes"] for by in result["by_pass"].values()) == sent
    if len(result["by_layer"]) > 1:
        titles = re.search("busiest expert.* (sent.*)", text)[1].split()
        totals = assert_adds_up(lines_between(text, "busiest expert", "in all"), len(titles))
        expected = [sent / result["steps"], *(1e6 * parts[title] for title in titles[1:])]
        assert list(map(float, totals)) == pytest.approx(expected, rel=0.005)


def uneven_job(seed):
    generator = np.random.default_rng(seed)
    layers = (2, 11)[seed % 2]
    times = {name: generator.uniform(0.1, 9, 4).tolist() for name in ("before", "between", "after", "experts")}
    return Job(
        names=tuple(f"blocks.{number}.moe" for number in range(layers)),
        expert_parallel=(4, 2)[seed // 2 % 2],
        popularity=generator.integers(1, 999, (layers, 8)),
        link=generator.uniform(0.01, 3),
        steps=3,
        **times,
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_report_adds_up(tmp_path, command, seed):
    check_report(command, uneven_job(seed).write(tmp_path), tmp_path / "page.html" if seed == 3 else None)


@pytest.mark.slow
def test_the_report_of_real_ranks_adds_up(two_ranks, tmp_path, command):
    two_ranks.run(record, tmp_path, ranks_per_node=1, padded=True, capacity_factor=1.0)
    check_report(command, tmp_path)


@pytest.mark.parametrize("other", [{}, {"experts": 0, "link": 0}], ids=["whole", "routes only"])
def test_a_comparison_adds_up(tmp_path, command, other):
    a, b = uneven_job(0).write(tmp_path / "a"), Job(**other).write(tmp_path / "b")
    text = command("report", a, b)
    step, *parts, _ = (re.sub(r"[-+]\d+%", "", row) for row in lines_between(text, " change", "Tokens in a step"))
    assert_adds_up([*parts, step], 2)
    assert not re.search(r"[-+]0%", text)
    figures = json.loads(command("report", a, b, "--json"))["comparison"]["figures"]
    for run in "ab":
        step, *seconds = (figure[run] for figure in list(figures.values())[: len(parts) + 1])
        assert sum(seconds) == pytest.approx(step)


@given(st.lists(st.floats(1e-6, 1e6) | st.just(0.0), min_size=1, max_size=12).filter(any), st.integers(1, 4))
def test_rounding_keeps_the_sum_and_moves_no_term_by_a_whole_digit(values, digits):
    rounded, total = adding_up(values, digits), float(f"{sum(values):.{digits}g}")
    assert sum(rounded) == pytest.approx(total, rel=1e-9)
    assert [float(f"{value:.{digits}g}") for value in rounded] == pytest.approx(rounded, rel=1e-9)
    assert np.abs(np.subtract(rounded, values)).max() <= total * 10 ** (1 - digits) * (1 + 1e-9)
    assert sum(percentages(values)) == 100


@pytest.mark.parametrize(("moved", "is_told"), [(0, False), (1, False), (200, True)])
def test_lending_is_mentioned_only_if_it_changes_the_balance(tmp_path, command, moved, is_told):
    figures = {"lent": np.eye(8, dtype=int)[0], "moved": np.array([-moved, moved, 0, 0])}
    text = command("report", Job(popularity=np.array([900, *[100] * 7]), figures=figures).write(tmp_path))
    assert ("A step lends" in text, "before lending" in text) == (is_told, is_told)


def test_a_few_drops_do_not_show_as_none(tmp_path, command):
    kept = np.array([10**6 - 1, *[10**6] * 7])
    text = command("report", Job(popularity=np.full(8, 10**6), figures={"kept": kept}).write(tmp_path))
    assert "drops 0.00001% of all choices. It drops the most at expert 0 of layer 0. Raise" in text
