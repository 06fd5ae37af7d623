"""`moe-comm tune`, its file, and the layers that read it."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import FP8, needs_interpreter, needs_triton

import moe_comm as mc
from moe_comm.kernels import tuning
from moe_comm.kernels.tuning import Tile, Tuning
from moe_comm.pricing.presets import PRESETS, Shape
from moe_comm.tools.diagnostics import tune
from moe_comm.tools.diagnostics.dry_run import dry_run

pytestmark = needs_triton
SAMPLE = Path(__file__).parents[1] / "samples/tuning-1.json"
TINY = ["--tokens", 140, "--hidden", 16, "--ffn", 16, "--experts", 2, "--top-k", 1, "--rounds", 1]


@pytest.fixture
def use(monkeypatch):
    def use(path):
        monkeypatch.setenv("MOE_COMM_TUNING", str(path))
        tuning._read_once.cache_clear()

    yield use
    tuning._read_once.cache_clear()


def gemms_of(shape, ranks, **options):
    from compiling import recorded_launches

    with recorded_launches() as launches:
        dry_run(shape, torch.bfloat16, mc.DispatchConfig(**options), ranks)
    return [arguments for _, programs, arguments in launches if programs and "BLOCK_K" in arguments]


def test_layers_follow_the_stored_file(use):
    assert (gemms_of(PRESETS["qwen3-moe"], 1)[0]["BLOCK_N"], gemms_of(PRESETS["deepseek-v3"], 8)) == (256, [])
    use(SAMPLE)
    assert gemms_of(PRESETS["qwen3-moe"], 1)[0]["BLOCK_N"] == 128
    assert gemms_of(PRESETS["deepseek-v3"], 8)


def test_decoding_has_a_tile_of_its_own():
    assert gemms_of(PRESETS["qwen3-moe"]._replace(tokens=16), 1)[0]["BLOCK_M"] == 16


@needs_interpreter
@pytest.mark.slow
def test_the_fastest_choices_are_stored_beside_earlier_ones_and_then_used(command, tmp_path, use):
    fastest = Tile(32, 32, 16, 2, 7, 1)

    def seconds(self, steps, rounds):
        return {choice: 1.0 if choice in (fastest, "fused") else 2.0 for choice in steps}

    Tuning.load(SAMPLE).save(path := tmp_path / "tuning.json")
    with (
        mock.patch.object(tune.Tuner, "_time", seconds),
        mock.patch.object(tune, "_CANDIDATES", {batch: [fastest] for batch in tune._CANDIDATES}),
    ):
        assert "2.00x" in command("tune", *TINY, "--ranks", 2, "--wire-dtype", "fp8", "--output", path)
    stored = Tuning.load(path)
    assert (len(stored.tiles), list(stored.gemms.values())) == (1 + 6 + 4 + 4, ["fused"] * 2)
    use(path)
    for tokens in (140, 40, 4):
        launches = gemms_of(Shape(tokens, 16, 16, 2, 1), 2, wire_dtype=FP8)
        assert [arguments["num_stages"] for arguments in launches[:6]] == [fastest.stages] * 6


@needs_interpreter
def test_tuning_stops_in_time_and_keeps_what_it_has(command, tmp_path):
    assert "Stopped after" in command("tune", *TINY, "--seconds", 0, "--output", tmp_path / "t.json")
    assert len(Tuning.load(tmp_path / "t.json").tiles) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "newer than 1"),
        ({"tiles": {"a": [100, 128, 64, 4, 3, 2]}}, 'the tile "a" has m 100'),
        ({"tiles": {"a": [128]}}, "must be a list of m, n, k"),
        ({"gemms": {"a": "cutlass"}}, "must be one of"),
        ({"gemms": None}, 'needs "tiles" and "gemms"'),
    ],
)
def test_a_damaged_file_is_named(tmp_path, use, change, message):
    (path := tmp_path / "tuning.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    use(path)
    with pytest.raises(ValueError, match=f"tuning.json.*{message}"):
        gemms_of(PRESETS["qwen3-moe"], 1)
