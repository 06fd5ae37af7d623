"""Charts step time against link speed and against node count, beside DeepSpeed. Needs root and matplotlib."""

import json
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt

HERE, SHAPE = Path(__file__).parent, "512,512,128,64,8"
MBITS, NODES, USUAL_MBIT, USUAL_NODES = (100, 400, 1600, 6400), (2, 4, 8), 100, 2


def measure(nodes, mbit):
    command = [HERE / "cluster.sh", str(nodes), "1", f"{mbit}mbit", HERE / "versus.py", SHAPE, "--rounds", "3"]
    command += ["--peers", "deepspeed"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    print(nodes, "nodes,", mbit, "Mbit/s:", result, flush=True)
    return result


by_speed = {mbit: measure(USUAL_NODES, mbit) for mbit in MBITS}
by_nodes = {nodes: by_speed[USUAL_MBIT] if nodes == USUAL_NODES else measure(nodes, USUAL_MBIT) for nodes in NODES}
figure, charts = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
titles = f"Mbit/s between {USUAL_NODES} nodes", f"nodes, at {USUAL_MBIT} Mbit/s"
for chart, results, title in zip(charts, (by_speed, by_nodes), titles, strict=True):
    for runner, label in {"deepspeed": "DeepSpeed", "moe_comm": "moe_comm", "gemms": "the bare GEMMs"}.items():
        style = ":" if runner == "gemms" else "o-"
        chart.plot(list(map(str, results)), [result[f"{runner}_ms"] for result in results.values()], style, label=label)
    chart.set(xlabel=title, ylabel="ms, forward and backward", ylim=0)
charts[0].legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "scaling.png", dpi=110)
