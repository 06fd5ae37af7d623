"""Files as people save them, and paths as they type them."""

import json

import pytest
import torch
from helpers import small_layer
from hypothesis import given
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
    (tmp_path / "p.json").write_text(text, encoding, newline=newline)
    assert mc.Placement.load(tmp_path / "p.json") == mc.Placement({name: [[0, 1], [2, 3]]})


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
