"""The byte matrix, for other tools."""

import csv
import re
from pathlib import Path

import numpy as np

from ...comm.activity import Activity
from ..traces.figures import ratio
from ..traces.summary import Summary


def write_csv(summary: Summary, path: Path) -> None:
    """Writes a row for each layer and sender, with the bytes that it sent to each rank over the recording."""
    ranks = len(summary.nodes)
    with path.open("w", newline="", encoding="utf-8-sig") as file:  # Spreadsheets need the mark to read UTF-8.
        writer = csv.writer(file)
        writer.writerow(["layer", "from_rank", *(f"to_{rank}" for rank in range(ranks))])
        for number, name in enumerate(summary.names):
            for header in summary.trace.headers:
                if name not in header.layers:
                    continue
                row = np.zeros(ranks, np.int64)
                row[header.group] = summary.sent_by_layer[number, header.rank, : len(header.group)]
                writer.writerow([_as_text(name), header.rank, *row.tolist()])


def _as_text(name: str) -> str:
    """Quotes a name that a spreadsheet would run, such as =A1, or take for a number, such as 1.10."""
    return f"'{name}" if re.match(r"\s*[=+\-@]|[\t\r]|[\d\s.,:/eE+\-%]+$", name) else name


def write_alltoallv(summary: Summary, path: Path) -> None:
    """Writes the mean dispatch of one call, which is the one exchange that nccl-tests can repeat."""
    calls = (summary.totals["calls"] + summary.totals["recomputed"]).sum(0)
    mean = ratio(summary.byte_matrix(Activity.DISPATCH), calls[:, None])
    np.savetxt(path, mean.round(), fmt="%d")
