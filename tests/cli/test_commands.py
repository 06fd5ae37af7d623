"""The command line and the example, as users start them."""

import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
from helpers import THOROUGH, as_under_torchrun, load_example, needs_interpreter, thorough

from moe_comm.cli import main
from moe_comm.experts.blocked import BlockedExperts
from moe_comm.tools.diagnostics import check as checks
from moe_comm.tools.diagnostics.job import rank_environment
from moe_comm.tools.diagnostics.nccl import unsafe_settings

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
TINY = ["--hidden", "32", "--layers", "2", "--context", "32", "--batch", "8", "--experts", "8", "--top-k", "2"]


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    run = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout


def test_check_passes_under_torchrun():
    output = torchrun(2, "-m", "moe_comm", "check", "--layout", "flat")
    assert re.search(r"^kernels +(cpp|torch|triton)$", output, re.MULTILINE)
    assert "ranks: 2, nodes: 1" in output
    assert re.search(r"^ok +flat +FP8 wire", output, re.MULTILINE)
    assert " 0 failed" in output


@pytest.fixture
def few_checks(monkeypatch):
    cases, names = checks._cases, ("fp32", "4 chunks", "static shapes", "FP8 wire", "capacity")
    monkeypatch.setattr(checks, "_cases", lambda ranks: {name: cases(ranks)[name] for name in names})


@pytest.mark.usefixtures("few_checks")
def test_check_fails_on_a_wrong_gradient(capsys):
    result = BlockedExperts.weight_gradients
    with mock.patch.object(
        BlockedExperts, "weight_gradients", lambda self: [g if g is None else 1.01 * g for g in result(self)]
    ):
        assert main(["check"]) == 1
    assert re.search(r"^FAILED +one rank +fp32 +error 1.0e-02 in experts", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.usefixtures("few_checks")
def test_check_names_unsafe_settings_and_refuses_what_it_cannot_start(command, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_BLOCKING_WAIT", "1")
    assert re.search(r"^unsafe +TORCH_NCCL_BLOCKING_WAIT=1 .*: unset it$", command("check"), re.MULTILINE)
    assert "NCCL_LAUNCH_ORDER_IMPLICIT=1" in unsafe_settings({}, uses_nccl=True)[0]
    assert unsafe_settings({"NCCL_LAUNCH_ORDER_IMPLICIT": "1", "NCCL_MIN_CTAS": "8"}, uses_nccl=True) == []
    assert "ranks must be" in command("check", "--ranks", 0, fails=True)
    assert "no layout 'hierarchical'" in command("check", "--layout", "hierarchical", fails=True)


def test_ranks_pose_as_hosts_only_where_they_share_a_gpu():
    assert len({rank_environment(rank, 4, gpus=1)["NCCL_HOSTID"] for rank in range(4)}) == 4
    assert not any(name.startswith("NCCL") for gpus in (0, 4) for name in rank_environment(1, 4, gpus))


def test_check_starts_ranks_of_its_own(capfd):
    assert main(["check", "--ranks", "1"]) == 0
    assert re.search(r"[1-9]\d* passed, 0 failed", capfd.readouterr().out)


@needs_interpreter
def test_the_gpu_driver_runs_on_a_cpu_and_outlives_a_failure(tmp_path):
    def drive(*arguments):
        command = [sys.executable, ROOT / "benchmarks/gpu.py", "--results", tmp_path / "gpu.json", *arguments]
        environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        environment["PYTHONPATH"] = str(tmp_path / "bare")
        status = subprocess.run(command, env=environment, capture_output=True).returncode
        return status, json.loads((tmp_path / "gpu.json").read_text())

    (tmp_path / "bare").mkdir()
    for missing in ("chardet", "hjson", "plotly"):  # A GPU image does not have them.
        (tmp_path / "bare" / f"{missing}.py").write_text("raise ImportError(__name__)")
    assert drive("check-2", "--seconds", "0.5")[0] == 1
    (tmp_path / "tuning.json").write_text("{")
    parts = ["tune", "graph-2", "bench", "attention", *thorough("check-4-hierarchical", "tests", "fp8", "launch-order")]
    status, results = drive(*parts)
    failures = {name: result["status"] for name, result in results.items() if result["status"] != "passed"}
    assert (status, len(results), failures) == (1, len(parts) + 1, {"check-2": "timed out", "tune": "failed"}), results
    assert results["bench"]["figures"]["output_difference"] < 1e-5
    assert results["attention"]["figures"]["gradient_difference"] < 1e-5
    if THOROUGH:
        assert any(re.match("ok +as if 2 nodes", line) for line in results["check-4-hierarchical"]["output"])
        (tmp_path / "tuning.json").unlink()
        assert drive("tune", "bench-tuned")[0] == 0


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


def test_the_example_learns_with_dispatch_options(two_ranks):
    options = ["--wire-dtype", "fp8", "--chunks", 2, "--padded", "--max-tokens", 256, "--capacity-factor", 2]
    output = two_ranks.run(run_example, "--steps", 60, *options)[0]
    losses = figures(output, "loss")
    assert losses[-1] < 0.7 * losses[0]
    assert "tokens/s" in output


def test_the_example_learns_with_the_recipes(two_ranks):
    options = ["--optimizer", "muon", "--latent", 16, "--balance", "quantile", "--score", "sqrtsoftplus"]
    options += ["--activation", "clamped_swiglu", "--init-std", 0.05, "--experts", 7]
    losses = figures(two_ranks.run(run_example, "--steps", 60, *options)[0], "loss")
    assert losses[-1] < 0.7 * losses[0]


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


KILLED_ONCE = """
import os, runpy, sys, moe_comm
clip, calls = moe_comm.clip_grad_norm_, []
def clip_or_die(*arguments):
    calls.append(None)
    if len(calls) == 8 and (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
        os.kill(os.getpid(), 9)
    return clip(*arguments)
moe_comm.clip_grad_norm_ = clip_or_die
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_torchrun_restarts_a_killed_job_from_its_last_checkpoint(two_ranks, tmp_path, command):
    (tmp_path / "killed_once.py").write_text(KILLED_ONCE)
    steps, files = (
        ["--steps", 10, "--log-every", 5],
        ["--checkpoint", tmp_path / "saved", "--trace", tmp_path / "trace"],
    )
    script = [tmp_path / "killed_once.py", ROOT / "examples/train_lm.py"]
    output = torchrun(2, "--max-restarts", 1, *script, *TINY, *steps, *files, "--save-every", 5)
    assert "resumed from step 5" in output
    assert figures(output, "loss") == pytest.approx(figures(two_ranks.run(run_example, *steps)[0], "loss"), abs=2e-4)
    assert "PARTIAL TRACE" in command("report", tmp_path / "trace/earlier-1")
    assert "The trace has 5 steps" in command("report", tmp_path / "trace")


def upcycle_example(folder):
    example, arguments = load_example("upcycle"), ["--model", str(folder), "--context", "16", "--lr", "1e-2"]
    arguments += ["--output", str(folder / "out")]
    with mock.patch.object(sys, "argv", ["upcycle.py", *arguments]), redirect_stdout(io.StringIO()) as output:
        example.fine_tune(example.parse_arguments())
    return output.getvalue()


def test_the_upcycling_example_starts_at_the_dense_loss_and_learns(two_ranks, tmp_path):
    transformers = pytest.importorskip("transformers")
    from hf_models import letter_tokenizer, small_model

    small_model("llama", vocab_size=384).save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    dense, upcycled, tuned = figures(two_ranks.run(upcycle_example, tmp_path)[0], "held-out loss")
    assert upcycled == pytest.approx(dense, abs=2e-4)
    assert tuned < 0.7 * dense
    assert transformers.pipeline("text-generation", str(tmp_path / "out")).model.config.model_type == "mixtral"


def finetune_example(folder, *flags):
    example = load_example("finetune")
    flags = ["--model", folder, "--output_dir", folder / "tuned", "--context", 16, "--learning_rate", 1e-2, *flags]
    argv = mock.patch.object(sys, "argv", ["finetune.py", "--use_cpu", *map(str, flags)])
    with argv, as_under_torchrun(), redirect_stdout(io.StringIO()) as output:
        example.fine_tune(*example.parse_arguments())
    return output.getvalue()


@pytest.mark.parametrize("flags", [["--fsdp"], ["--lora", "4"], ["--lora", "4", "--expert-format", "fp8"]])
def test_the_fine_tuning_example_learns_and_its_export_has_its_loss(two_ranks, tmp_path, flags):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    from hf_models import letter_tokenizer, small_model

    small_model("granitemoe", num_local_experts=4).save_pretrained(tmp_path)
    letter_tokenizer().save_pretrained(tmp_path)
    (data := tmp_path / "text.txt").write_text("the quick brown fox\r\n" * 100, encoding="utf-16")
    before, after = figures(two_ranks.run(finetune_example, tmp_path, "--data", data, *flags)[0], "held-out loss")
    assert after < 0.9 * before

    kind = peft.AutoPeftModelForCausalLM if "--lora" in flags else transformers.AutoModelForCausalLM
    rows = load_example("finetune").sequences(mock.Mock(data=data, context=16), letter_tokenizer())[:8]
    batch = transformers.default_data_collator(rows)
    close = 0.05 if "--expert-format" in flags else 1e-3  # Stock PEFT puts the adapters on experts that are not packed.
    assert kind.from_pretrained(tmp_path / "tuned")(**batch).loss.item() == pytest.approx(after, abs=close)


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
