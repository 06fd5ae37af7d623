"""The figures that follow from one rank's records alone. The live metrics and the report both use them."""

from collections.abc import Mapping

import numpy as np

from ...comm.activity import Activity
from .records import EXCHANGES, Header, Phase

_DISPATCH, _COUNTS = EXCHANGES.index(Activity.DISPATCH), EXCHANGES.index(Activity.COUNTS)
_LENDING = [EXCHANGES.index(Activity.LENT_WEIGHTS), EXCHANGES.index(Activity.LENT_GRADIENTS)]


def ratio(part: np.ndarray | float, whole: np.ndarray | float) -> np.ndarray:
    """Divides, and gives 0 where `whole` is 0."""
    part, whole = np.broadcast_arrays(np.asarray(part, float), np.asarray(whole, float))
    return np.divide(part, whole, out=np.zeros(part.shape), where=whole != 0)


def training_size(counters: np.ndarray | Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns a trained call's tokens over the mean call's. Evaluation's batches may well have another size."""
    return ratio(ratio(counters["trained_tokens"], counters["trained"]), ratio(counters["tokens"], counters["calls"]))


def bytes_sent(records: np.ndarray) -> np.ndarray:
    """Returns the sum over `records`, as `[layer, exchange, peer]`. These figures are most of a record."""
    return records["layers"]["bytes"].view("<i8").sum(0)


def layer_totals(header: Header, records: np.ndarray, sent: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each figure by layer, summed over `records`. `sent` is their `bytes_sent`."""
    layers = records["layers"]
    nodes = np.array(header.node_of_rank)
    remote = nodes[header.group] != nodes[header.rank]
    other = np.array(header.group) != header.rank
    by_peer = sent.sum(1)
    seconds = layers["seconds"].sum(0, dtype=np.float64)
    exposed = seconds[:, : len(EXCHANGES)].sum(1)

    # A plain all-to-all sends a row for each choice, in each pass that this layer made, and lends nothing.
    calls = layers["calls"].astype(np.int64)
    training = ratio(2 * layers["recomputed"] + layers["trained"] + layers["returned"], calls)
    passes = 2 + training * training_size(layers)
    plain = np.einsum("rl,rlp->lp", passes * layers["hidden"] * layers["itemsize"], layers["work"])
    dispatched = layers["rows"][:, :, _DISPATCH].sum((0, 2), dtype=np.int64)
    token_bytes = sent[:, _DISPATCH : _DISPATCH + 4].sum((1, 2))
    return {
        "inter_node_bytes": by_peer[:, remote].sum(1),
        "intra_node_bytes": by_peer[:, ~remote].sum(1),
        "plain_inter_node_bytes": plain[:, remote].sum(1),
        "plain_intra_node_bytes": plain[:, other & ~remote].sum(1),
        "padding_bytes": ratio(layers["padding"].sum(0, dtype=np.int64), dispatched) * token_bytes,
        "lent_bytes": sent[:, _LENDING].sum((1, 2)),
        "lent_experts": layers["lent"].sum((0, 2), dtype=np.int64),
        "choices": layers["load"].sum((0, 2), dtype=np.int64),
        "dropped": layers["load"].sum((0, 2), dtype=np.int64) - layers["kept"].sum((0, 2), dtype=np.int64),
        "compute_seconds": seconds[:, Phase.EXPERTS],
        "other_seconds": seconds[:, Phase.OTHER],
        "exposed_seconds": exposed,
        "hidden_seconds": np.maximum(seconds[:, Phase.IN_FLIGHT] - exposed, 0),
        "counts_seconds": seconds[:, _COUNTS],
    }


def step_metrics(header: Header, record: np.ndarray) -> dict[str, float]:
    """Returns a record's figures under names with slashes, by which TensorBoard and Weights & Biases group them."""
    steps = int(record["steps"][0])
    totals = layer_totals(header, record, bytes_sent(record))
    load = record["layers"]["load"][0]
    busiest = ratio(load.max(1) * np.array(list(header.layers.values())), load.sum(1))
    metrics = {"moe/step": float(record["step"][0] + steps - 1), "moe/busiest_expert": float(busiest.max())}
    metrics |= {f"moe/{key}": float(values.sum()) / steps for key, values in totals.items()}
    for number, name in enumerate(header.layers):
        prefix = f"moe/{name or 'layer'}"
        metrics[f"{prefix}/busiest_expert"] = float(busiest[number])
        metrics |= {f"{prefix}/{key}": float(values[number]) / steps for key, values in totals.items()}
    return metrics
