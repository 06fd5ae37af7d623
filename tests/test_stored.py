"""Files as people save them, and paths as they type them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import small_layer
from hypothesis import assume, given
from hypothesis import strategies as st

import moe_comm as mc

EDITED = """// {note}
{{"format": "moe_comm placement", # {note}
 "version": 1, /* {note}
 */ "layers": {{{name}: [[0, 1,], [2, 3],],}},}}
"""


@given(
    st.text('aZ09._/#*" é€µß“', max_size=12),
    st.text("ab ,'é€µß“±§", max_size=30),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_comments_commas_encodings_and_line_ends(tmp_path, name, note, encoding, newline):
    text = EDITED.format(name=json.dumps(name, ensure_ascii=False), note=note)
    # Some cp1252, such as "ß§", is valid UTF-8 too, and is then read as that.
    assume(encoding != "cp1252" or text.isascii() or "\ufffd" in text.encode(encoding).decode(errors="replace"))
    (tmp_path / "p.json").write_text(text, encoding, newline=newline)
    assert mc.Placement.load(tmp_path / "p.json") == mc.Placement({name: [[0, 1], [2, 3]]})


PLACEMENT = mc.Placement({"": [[0]]})
TINY = '{"format":"moe_comm placement","version":1,"layers":{"":[[0]]}}'


def test_a_tiny_file_from_a_pipe():
    source, sink = os.pipe()
    with open(source), open(sink, "w") as file:
        file.write(TINY)
        file.close()
        assert mc.Placement.load(f"/dev/fd/{source}") == PLACEMENT


@pytest.mark.parametrize("text", [TINY + " /* no end", TINY.replace("0", "1e999"), "[" * 5000], ids=range(3))
def test_what_the_parser_stumbles_over_is_refused_by_name(tmp_path, text):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(ValueError, match=r"p\.json (is truncated|is not valid JSON)"):
        mc.Placement.load(tmp_path / "p.json")


@pytest.mark.parametrize("load", [mc.Placement.load, mc.LinkProfile.load])
def test_a_file_beyond_the_limit_is_refused_without_being_read_whole(load):
    with pytest.raises(ValueError, match="/dev/zero is larger than 8 MiB"):
        load("/dev/zero")


def test_a_placement_that_could_not_be_loaded_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="a placement may have 8,388,608"):
        mc.Placement({"a" * 2**23: [[0]]}).save(tmp_path / "p.json")
    assert not os.listdir(tmp_path)


def test_a_rank_with_very_many_experts_is_checked_in_one_pass():
    """Comparing each pair would take many minutes."""
    with pytest.raises(ValueError, match="has expert 299999 twice"):
        mc.Placement({"": [[*range(300_000), 299_999]]})


LINKS = '{"format": "moe_comm link profile", "version": 1, "inside_node": "nvlink", "across_nodes": %s\n}'


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("n" + " ," * 50_000, "without quotes has over 1000 characters: line 1"),
        ("[\n" + "'''a'''," * 20_000 + "]", "must begin on a line of its own"),
        ('{"latency": "%s", "bandwidth": 1e9}' % ("1" * 50_000 + "x1"), "latency: .* at most 100 characters"),
    ],
    ids=range(3),
)
def test_what_would_take_quadratic_time_is_refused(tmp_path, value, message):
    (tmp_path / "links.json").write_text(LINKS % value)
    with pytest.raises(ValueError, match=message):
        mc.LinkProfile.load(tmp_path / "links.json")


def test_what_is_not_text_is_refused_by_name(tmp_path):
    torch.save(torch.arange(100), tmp_path / "p.json")
    with pytest.raises(ValueError, match=r"p\.json is not text"):
        mc.Placement.load(tmp_path / "p.json")


def test_files_that_programs_write_need_neither_chardet_nor_hjson(tmp_path):
    code = """if True:
        import sys
        sys.modules.update(chardet=None, hjson=None)
        import torch, moe_comm as mc
        from moe_comm.cli import bench_collectives, bench_layer, check, main, tune
        from moe_comm.kernels.tuning import Tuning
        layer = mc.MoE(mc.TopKRouter(8, 4, 2), mc.Experts(8, 4, 4))
        with mc.record_traffic(layer, "trace") as recorder:
            layer(torch.randn(9, 8)).sum().backward()
            recorder.step()
        mc.save_checkpoint("saved", layer)
        mc.load_checkpoint("saved", layer)
        assert Tuning.load(sys.argv[1]).tiles
        assert main(["report", "trace"]) == 0
    """
    tuning = Path(__file__).parent / "samples" / "tuning-1.json"
    subprocess.run([sys.executable, "-c", code, tuning], check=True, cwd=tmp_path)


def test_writers_at_the_same_time_leave_one_file_and_no_killed_ones_draft(tmp_path):
    for name in (f".p[1].json.{'a' * 32}", ".p[1].json.mine"):
        (tmp_path / name).touch()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(PLACEMENT.save, [tmp_path / "p[1].json"] * 40))
    assert sorted(os.listdir(tmp_path)) == [".p[1].json.mine", "p[1].json"]
    assert mc.Placement.load(tmp_path / "p[1].json") == PLACEMENT


def test_a_tilde_and_capitals_work_everywhere(tmp_path, monkeypatch, command):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    layer = small_layer()
    with mc.record_traffic(layer, "~/trace") as recorder:
        layer(torch.randn(9, 16))
        recorder.step()
    for file in (tmp_path / "trace").iterdir():
        file.rename(file.with_suffix(file.suffix.upper()))
    assert "PARTIAL" not in command("report", "~/trace", "--csv=~/a.csv", "--html=~/a.html", "--alltoallv=~/a.txt")
    mc.place_experts("~/trace").save("~/p.json")
    mc.parallelize(layer, mc.Topology(), placement="~/p.json")
    mc.save_checkpoint("~/one", layer, extra={"step": 1})
    assert mc.load_checkpoint("~/one", layer) == {"step": 1}
    mc.Checkpoints("~/all", background=False).save(2, layer)
    assert mc.Checkpoints("~/all").resume(layer) == 2
    assert list((tmp_path / "here").iterdir()) == []
    assert len(list(tmp_path.iterdir())) == 8


def test_a_tilde_in_a_models_path(tmp_path, monkeypatch):
    pytest.importorskip("transformers")
    from hf_models import small_model

    monkeypatch.setenv("HOME", str(tmp_path))
    mc.hf.save_pretrained(mc.hf.convert(small_model("mixtral")), "~/model")
    assert (tmp_path / "model/config.json").exists()
    assert mc.hf.from_pretrained("~/model", mc.Topology()).config.model_type == "mixtral"
