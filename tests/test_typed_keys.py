"""No key of a file that people type is dropped in silence."""

import json
import re
import warnings
from pathlib import Path

import pytest

import moe_comm as mc
from moe_comm.kernels.tuning import Tuning

SAMPLES = Path(__file__).parent / "samples"
LOADERS = {
    "links-1.json": mc.LinkProfile.load,
    "placement-1.json": lambda path: mc.Placement.load(path).layers,
    "tuning-1.json": lambda path: vars(Tuning.load(path)),
}


def text_of(sample):
    return (SAMPLES / sample).read_text()


@pytest.mark.parametrize("sample", LOADERS)
def test_a_slip_in_any_key_is_refused_or_kept(tmp_path, sample):
    text, path = text_of(sample), tmp_path / "file.json"
    keys = list(re.finditer(r'"([^"]+)":', text))
    layer_names = json.loads(text).get("layers", ())  # Only the model can tell whether these are right.
    assert len(keys) > 3
    for key in (key for key in keys if key[1] not in layer_names):
        name = key[1]
        for slip in (f'{name}":', f'"{name[:-1]}_":', f'"{name}s":', f'"{name}.":'):
            path.write_text(text[: key.start()] + slip + text[key.end() :])
            with pytest.raises(ValueError, match=r"file\.json"):
                LOADERS[sample](path)


@pytest.mark.parametrize("sample", LOADERS)
def test_a_further_key_is_a_note_or_is_named(tmp_path, sample):
    text, path, load = text_of(sample), tmp_path / "file.json", LOADERS[sample]

    def with_field(field):
        path.write_text(text.replace("{", "{" + field + ",", 1))
        return load(path)

    with warnings.catch_warnings(action="error"):
        expected = with_field('"Note": ["measured", 2026]')
    with pytest.warns(UserWarning, match='"cluster" has no effect'):
        assert with_field('"cluster": "west"') == expected
    with pytest.raises(ValueError, match=r'unknown field "blocks\.1\.moe": take it out'):
        with_field('"blocks.1.moe": [[0], [1]]')
    with pytest.raises(ValueError, match='"version" is given twice'):
        with_field('"version": 7')


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("all_reduce.native", "allreduce.native", 'did you mean "all_reduce.native"'),
        ("all_to_all.native", "all_to_all.ring", 'unknown factor "all_to_all.ring"'),
        ("0.9", "0", "must be more than 0"),
        ('"overlap": 0.5', '"overlap": 0.5, "Overlap": 1', "given twice"),
        ('"overlap": 0.5', '"overlap": 0.5, "overlaps": "1"', 'did you mean "overlap"'),
        ('"400gbit"', '"400gbit", "ports": 2', 'unknown field "ports"'),
        ('"overlap"', '"note": west, "overlap"', "takes the rest of its line"),
    ],
)
def test_a_profiles_slips_are_named(tmp_path, old, new, message):
    (tmp_path / "links.json").write_text(text_of("links-1.json").replace(old, new))
    with pytest.raises(ValueError, match=message):
        mc.LinkProfile.load(tmp_path / "links.json")


def test_factors_that_apply_to_no_group_are_named(tmp_path):
    (tmp_path / "links.json").write_text(text_of("links-1.json").replace("[8, 8]", "[]"))
    with pytest.warns(UserWarning, match='no effect without "factors_for"'):
        mc.LinkProfile.load(tmp_path / "links.json")
