"""The command line and the example, as users start them."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from moe_comm.cli import main
from moe_comm.experts.compute import WeightGrads

ROOT = Path(__file__).parent.parent
TINY = ["--hidden", "32", "--layers", "2", "--context", "32", "--batch", "8", "--experts", "8", "--top-k", "2"]


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    run = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout


def test_check_passes_under_torchrun():
    output = torchrun(2, "-m", "moe_comm", "check")
    assert re.search(r"^kernels +(cpp|torch|triton)$", output, re.MULTILINE)
    assert "ranks: 2, nodes: 1" in output
    assert re.search(r"^ok +flat +FP8 wire", output, re.MULTILINE)
    assert " 0 failed" in output


def test_check_fails_on_a_wrong_gradient(capsys):
    result = WeightGrads.result
    with mock.patch.object(WeightGrads, "result", lambda self: [g if g is None else 1.01 * g for g in result(self)]):
        assert main(["check"]) == 1
    assert re.search(r"^FAILED +one rank +fp32 +error 1.0e-02 in experts", capsys.readouterr().out, re.MULTILINE)


def test_bench_layer_gives_consistent_figures_and_a_baseline_that_agrees():
    shape = ["--tokens", 64, "--hidden", 32, "--ffn", 16, "--experts", 8, "--top-k", 2, "--dtype", "fp32"]
    result = json.loads(torchrun(2, "-m", "moe_comm", "bench", "layer", *shape, "--rounds", 1, "--chunks", 2, "--json"))
    assert result["output_difference"] < 1e-5
    for figures in (result["moe_comm"], result["baseline"]):
        assert figures["forward_tflops"] * figures["forward_ms"] * 1e9 == pytest.approx(2 * 64 * 2 * 3 * 32 * 16)
        assert figures["dispatch_gb_per_s"] * figures["dispatch_ms"] * 1e6 == pytest.approx(64 * 2 * 32 * 4)
        assert figures["peak_mib"] > 0


def test_bench_layer_explains_what_it_cannot_run(capsys):
    assert main(["bench", "layer", "--preset", "mixtral", "--tokens", "8", "--hidden", "6", "--ffn", "10"]) == 0
    assert "No baseline" in capsys.readouterr().out
    assert main(["bench", "layer", "--preset", "deepseek-v3", "--experts", "65536"]) == 2
    assert "use more ranks, or fewer experts" in capsys.readouterr().err
    assert main(["bench", "layer", "--max-tokens", "4"]) == 2
    assert "set padded=True" in capsys.readouterr().err


def load_example(name="train_lm"):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def run_example(*arguments):
    """In the calling process, which may be a rank."""
    example, lines = load_example(), []
    with (
        mock.patch.object(sys, "argv", ["train_lm.py", *TINY, *map(str, arguments)]),
        mock.patch.object(example.Console, "print", lambda self, line="", **_: lines.append(str(line))),
    ):
        example.train(example.parse_arguments())
    return "\n".join(lines)


def figures(output, name):
    return [float(figure) for figure in re.findall(rf"{name} ([\d.]+)", output)]


def test_the_example_learns_under_torchrun_with_dispatch_options():
    options = ["--wire-dtype", "fp8", "--chunks", 2, "--padded", "--max-tokens", 256, "--capacity-factor", 2]
    output = torchrun(2, ROOT / "examples/train_lm.py", *TINY, "--steps", 60, *options)
    losses = figures(output, "loss")
    assert losses[-1] < 0.7 * losses[0]
    assert "tokens/s" in output


def interrupted(folder):
    save = load_example().mc.save_checkpoint

    def save_and_stop(*arguments, **options):
        save(*arguments, **options)
        raise KeyboardInterrupt

    with mock.patch("moe_comm.save_checkpoint", save_and_stop), pytest.raises(KeyboardInterrupt):
        run_example("--steps", 20, "--balance", "bias", "--checkpoint", folder, "--save-every", 10)


def test_the_example_resumes_under_another_layout(two_ranks, tmp_path):
    common = ["--steps", 20, "--balance", "bias", "--log-every", 5]
    unbroken = two_ranks.run(run_example, *common)[0]
    two_ranks.run(interrupted, tmp_path)
    layout = ["--expert-parallel", 1, "--data-parallel", "fsdp"]
    resumed = two_ranks.run(run_example, *common, *layout, "--checkpoint", tmp_path)[0]
    assert "resumed from step 10" in resumed
    assert figures(resumed, "loss") == pytest.approx(figures(unbroken, "loss")[2:], abs=2e-3)


def test_the_examples_experts_become_balanced_under_the_loss_and_under_the_bias():
    busiest = {
        how: figures(run_example("--steps", 150, "--log-every", 25, "--balance", how), "busiest expert")[-1]
        for how in ("none", "loss", "bias")
    }
    assert busiest["none"] > 2
    assert max(busiest["loss"], busiest["bias"]) < 1.4


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_example_reads_text_however_it_was_saved(tmp_path, encoding, newline):
    text, path = "naïve\ntext\n", tmp_path / "data.txt"
    path.write_text(text, encoding=encoding, newline=newline)
    assert bytes(load_example().read_text(path, 4).tolist()) == text.encode()
    with pytest.raises(ValueError, match="has 12 bytes of text, but --context 12 needs 13"):
        load_example().read_text(path, 12)
