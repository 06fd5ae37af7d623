"""The time of whole `moe-comm` commands that need no torch, over the time that importing torch takes."""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

COMMANDS = [
    "--help",
    "cost all-reduce --ranks 64 --size 1GB",
    "cost step --model deepseek-v3 --nodes 256",
    "report tests/samples/trace-1",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=7)
options = parser.parse_args()

lines = {"import torch": ["-c", "import torch"]} | {line: ["-m", "moe_comm", *line.split()] for line in COMMANDS}
seen = {name: [] for name in lines}
for _ in range(1 + options.rounds):  # The commands take turns, and the first round only fills the file cache.
    for name, arguments in lines.items():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, *arguments], cwd=Path(__file__).parents[1], check=True, stdout=subprocess.DEVNULL
        )
        seen[name].append(time.perf_counter() - start)
seconds = {name: statistics.median(times[1:]) for name, times in seen.items()}
for name, took in seconds.items():
    print(json.dumps({"command": name, "seconds": round(took, 3), "ratio": round(took / seconds["import torch"], 2)}))
