"""`make gpu`: everything that needs a GPU, from the source tree, with the results in one file.

Without a GPU it runs the same parts at small sizes, which shows only that the driver works.
"""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
ON_GPU = torch.cuda.is_available()
# Qwen3's experts, with a batch that is large enough to compare with published figures.
QWEN3 = "--preset qwen3-moe --tokens 32768" if ON_GPU else "--tokens 4 --hidden 16 --ffn 16 --experts 2 --top-k 1"
OTHER_SHAPES = {
    "bench-fine": "--preset fine-grained",
    "bench-wide": "--preset deepseek-v3 --experts 32",
    "bench-decode": "--preset qwen3-moe --tokens 16",
}


def parts(tuning: Path) -> dict[str, tuple[list[str], dict[str, str]]]:
    """By name: Python's arguments, and what to add to the environment."""
    full_size = "tests/kernels/test_at_full_size.py"
    tests = "tests/kernels/test_fused_routing.py"
    if ON_GPU:
        tests = f"tests/kernels --ignore tests/kernels/test_compiling.py --ignore {full_size}"
    workers = "--numprocesses 8" if ON_GPU and importlib.util.find_spec("xdist") else ""
    liger = "--liger" if ON_GPU and importlib.util.find_spec("liger_kernel") else ""
    check, bench = "-m moe_comm check", f"-m moe_comm bench layer --json {liger}"
    pytest = "-m pytest -q --tb=short -p no:cacheprovider"
    commands = {
        "check-1": check,
        "check-2": f"{check} --ranks 2",
        "check-4-flat": f"{check} --ranks 4 --layout flat",
        "check-4-hierarchical": f"{check} --ranks 4 --layout hierarchical",
        "tests": f"{pytest} {workers} {tests}",
        "fp8": f"{pytest} {full_size} -k repeat",
        "fine-tuning": f"{pytest} {full_size} -k packed",
        **({"launches": f"{pytest} {full_size} -k direct"} if ON_GPU else {}),
        "attention": "benchmarks/attention.py 2",
        "launch-order": "benchmarks/launch_order.py",
        "graph-1": "benchmarks/cuda_graph.py 1",
        "graph-2": "benchmarks/cuda_graph.py 2",
        "bench": f"{bench} {QWEN3}",
        **{name: f"{bench} {shape}" for name, shape in OTHER_SHAPES.items() if ON_GPU},
        "tune": f"-m moe_comm tune {QWEN3} --rounds {5 if ON_GPU else 1}",
        "bench-tuned": f"{bench} {QWEN3}",
    }
    tuned = {"MOE_COMM_TUNING": str(tuning)}
    extras = {"tune": tuned if ON_GPU else tuned | {"TRITON_INTERPRET": "1"}, "bench-tuned": tuned}
    return {name: (command.split(), extras.get(name, {})) for name, command in commands.items()}


def run(arguments: list[str], extras: dict[str, str], seconds: float) -> dict:
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1", **os.environ, "PYTHONPATH": paths, **extras}
    command, start, pipe = [sys.executable, "-u", *arguments], time.monotonic(), subprocess.PIPE
    streams = {"stdout": pipe, "stderr": pipe, "text": True, "errors": "replace"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **streams)
    try:
        output, errors = process.communicate(timeout=seconds)
        status = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
    finally:
        with suppress(ProcessLookupError):  # No rank may outlive its part, and hold the GPU.
            os.killpg(process.pid, signal.SIGKILL)
    if status == "timed out":
        output, errors = process.communicate()
    result = {
        "status": status,
        "command": " ".join(["python", *arguments]),
        "device": torch.cuda.get_device_name() if ON_GPU else "CPU",
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "seconds": round(time.monotonic() - start, 1),
        "errors": errors.splitlines()[-200:],
    }
    lines = output.splitlines()
    if status == "passed" and lines and lines[-1].startswith("{"):
        return result | {"figures": json.loads(lines[-1])}
    return result | {"output": lines}


def summary(figures: dict) -> str:
    """Returns a part's main figures in one line."""
    found = []
    for name, value in figures.items():
        if name.endswith("_ms"):
            found.append(f"{name.removesuffix('_ms').replace('_', ' ')} {value:.3g} ms")
        elif isinstance(value, dict) and "step_tflops" in value:
            found.append(f"{name} {value['step_tflops']:.3g} TFLOPS")
            if "step_host_ms" in value:
                found[-1] += f" (host {value['step_host_ms']:.3g} ms, device {value['step_device_ms']:.3g} ms)"
    return ", ".join(found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: all of {', '.join(parts(Path()))}")
    parser.add_argument("--results", type=Path, default=ROOT / "build/gpu.json", help="keeps other parts' results")
    parser.add_argument("--seconds", type=float, default=480, help="the most that a part may take")
    options = parser.parse_args()
    known = parts(options.results.resolve().with_name("tuning.json"))
    if unknown := [name for name in options.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(known)}")
    results, chosen = (
        json.loads(options.results.read_text()) if options.results.exists() else {},
        options.parts or known,
    )
    options.results.parent.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if ON_GPU else 'a CPU: there is no GPU'}")
    for name in chosen:
        print(f"{name:<22}", end="", flush=True)
        result = results[name] = run(*known[name], options.seconds)
        options.results.write_text(json.dumps(results, indent=1) + "\n")
        print(f"{result['status']:<10}{result['seconds']:>5.0f} s  {summary(result.get('figures', {}))}".rstrip())
        if result["status"] != "passed":
            print(*(f"    {line}" for line in result["output"][-10:] + result["errors"][-10:]), sep="\n")
    print(f"Wrote {options.results}")
    return int(any(results[name]["status"] != "passed" for name in chosen))


if __name__ == "__main__":
    sys.exit(main())
