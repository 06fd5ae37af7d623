"""`routing_health` on real ranks, against figures that plain torch computes from every rank's tokens."""

import copy
import gc
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import own_tokens, sharded_layer, small_layer, thorough
from ranks import topology
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import moe_comm as mc
from moe_comm.layer.tally import SAMPLING_PERIOD, Sum

EXPERTS, TOP_K, HIDDEN = 8, 2, 16
LOSSES = {"balance_loss": 0.1, "z_loss": 0.01}


def batch(step, rank=None):
    """Tokens that favour a few experts, and a mask. Ranks differ in their numbers of tokens."""
    rank = (dist.get_rank() if dist.is_initialized() else 0) if rank is None else rank
    x = own_tokens(20 + 3 * rank, HIDDEN, seed=step, rank=rank) + 3 * own_tokens(HIDDEN, seed=99, rank=0)
    return x.requires_grad_(), torch.arange(len(x)) % 5 != step


def entropy(scores):
    shares = scores / scores.sum(1, keepdim=True)
    return -(shares * shares.log()).sum(1)


def of_job(figures):
    return {key.removeprefix("routing/"): value for key, value in figures.items() if key.count("/") == 1}


def with_one_collective(model):
    with (
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
        mock.patch.object(dist, "all_gather_object", side_effect=AssertionError),
    ):
        figures = mc.routing_health(model)
    assert all_reduce.call_count == (dist.is_initialized() and dist.get_world_size() > 1)
    assert all(type(value) is float for value in figures.values())
    return figures


def expected_figures(weight, steps, expert_map, capacity_factor):
    ranks, group = dist.get_world_size(), len(expert_map)
    rank_of = {expert: rank for rank, held in enumerate(expert_map) for expert in held}
    load, rows, dropped, entropies, balance, z_loss = torch.zeros(EXPERTS), torch.zeros(ranks), 0, [], [], []
    for step in range(steps):
        for rank in range(ranks):
            x, mask = batch(step, rank)
            logits = x.detach()[mask] @ weight.T
            counts = logits.topk(TOP_K).indices.flatten().bincount(minlength=EXPERTS)
            limit = len(x) if capacity_factor is None else math.ceil(capacity_factor * len(x) * TOP_K / EXPERTS)
            load += counts
            dropped += int((counts - limit).clamp(min=0).sum())
            for expert, count in enumerate(counts.clamp(max=limit)):
                rows[rank // group * group + rank_of[expert]] += count
            if step == 0:
                entropies.append(entropy(logits.softmax(1)))
            balance.append(0.1 * EXPERTS * float((counts / counts.sum() * logits.softmax(1).mean(0)).sum()))
            z_loss.append(0.01 * float(logits.logsumexp(1).square().mean()))
    figures = {
        "expert_skew": float(load.max() / load.mean()),
        "idle_experts": int((load == 0).sum()),
        "choices": float(load.sum()),
        "dropped": dropped,
        "dropped_fraction": dropped / float(load.sum()),
        "entropy": float(torch.cat(entropies).mean()),
        "balance_loss": sum(balance) / len(balance),
        "z_loss": sum(z_loss) / len(z_loss),
        "router_loss": (sum(balance) + sum(z_loss)) / len(balance),
    }
    return figures | ({"rank_skew": float(rows.max() / rows.mean())} if group > 1 else {})


def matches_plain_torch(folder, expert_parallel=None, expert_map=None, reentrant=None, data_parallel=None, **dispatch):
    layer = small_layer(router=LOSSES, **{"rebalance": False} | dispatch)
    weight, layout = layer.router.weight.detach().clone(), topology(expert_parallel, 2)
    placement = None if expert_map is None else mc.Placement({"": expert_map})
    model = mc.parallelize(layer, layout, data_parallel=data_parallel, placement=placement)
    mc.attach_aux_loss(model, 1.0)
    assert with_one_collective(model) == {}

    with mc.record_traffic(model, folder, steps_per_record=3) as recorder:
        for step in range(3):
            x, mask = batch(step)
            if reentrant is None:
                y = model(x, mask=mask)
            else:
                y = checkpoint(lambda x, mask=mask: model(x, mask=mask), x, use_reentrant=reentrant)
            y.sum().backward()
            mc.update_routers(model)
            recorder.step()
        recorded = torch.tensor([3 * recorder.metrics()[f"moe/{side}_node_bytes"] for side in ("intra", "inter")])
    dist.all_reduce(recorded)
    with torch.no_grad():
        model(batch(7)[0])
    model.eval()(batch(8)[0]).sum().backward()

    figures = with_one_collective(model)
    contiguous = torch.arange(EXPERTS).view(layout.expert_parallel, -1).tolist()
    expected = expected_figures(weight, 3, expert_map or contiguous, dispatch.get("capacity_factor"))
    intra, inter = recorded.tolist()
    expected |= {"intra_node_bytes": intra, "inter_node_bytes": inter, "sent_bytes": intra + inter}
    job = of_job(figures)
    if dispatch.get("rebalance"):
        assert job.pop("rank_skew") < expected.pop("rank_skew") - 0.1
    assert job == pytest.approx(expected, rel=1e-5)
    assert {key: figures[f"routing/layer/{key}"] for key in job} == job
    assert expected["expert_skew"] > 2
    assert (expected["dropped"] > 0) == ("capacity_factor" in dispatch)
    assert (intra > 0, inter > 0) == (layout.expert_parallel > 1, layout.expert_parallel > 2)
    assert with_one_collective(model) == {}
    return figures


@pytest.mark.parametrize(
    "options",
    [
        {"hierarchical": False, "chunks": 2},
        {"hierarchical": True, "reentrant": True},
        {"expert_parallel": 2, "data_parallel": "fsdp", "reentrant": False},
        {"expert_parallel": 1, "data_parallel": "ddp"},
        {"capacity_factor": 1.0, "expert_map": [[0, 7], [1, 6], [2, 5], [3, 4]]},
        {"capacity_factor": 1.0, "padded": True, "expert_parallel": 2},
        {"padded": True, "max_tokens": 32},
        {"rebalance": True},
        {"max_rows": 24},
        *thorough({"rebalance": True, "padded": True}, {"kernels": "torch"}, {"kernels": "triton"}),
    ],
    ids=str,
)
def test_figures_equal_those_of_plain_torch_and_bytes_the_recorders(four_ranks, tmp_path, options):
    first, *others = four_ranks.run(matches_plain_torch, tmp_path, **options)
    assert all(theirs == first for theirs in others)


def redundant_expert_and_a_move():
    layer = sharded_layer(rebalance=False)
    to_expert_0 = mc.Routing(torch.zeros(12, 1, dtype=torch.long), torch.ones(12, 1))
    layer(own_tokens(12, HIDDEN), routing=to_expert_0)
    alone = of_job(mc.routing_health(layer))
    layer(own_tokens(12, HIDDEN), routing=to_expert_0)
    mc.move_experts(layer, mc.Placement({"": [[0, 1, 2, 3, 4], [0, 4, 5, 6, 7]]}), None)
    assert of_job(mc.routing_health(layer)) == alone
    layer(own_tokens(12, HIDDEN), routing=to_expert_0)
    shared = of_job(mc.routing_health(layer))
    assert (alone["expert_skew"], alone["rank_skew"], alone["idle_experts"]) == (8, 2, 7)
    assert (shared["expert_skew"], shared["rank_skew"], shared["idle_experts"]) == (8, 1, 7)
    assert not {"entropy", "router_loss"} & shared.keys()


def test_a_redundant_expert_evens_out_the_ranks_but_not_the_experts(two_ranks):
    two_ranks.run(redundant_expert_and_a_move)


def accumulated(balance_over):
    router = LOSSES | {"balance_over": balance_over}
    model = nn.Sequential(small_layer(router=router), small_layer(router=router))
    model = mc.parallelize(model, topology())
    micro_batches, totals = [own_tokens(2, 6, HIDDEN, seed=seed) for seed in range(3)], []

    def loss_of(x):
        y = model(x)
        totals.append(mc.aux_loss(model).detach())
        return y.sum() + mc.aux_loss(model)

    mc.accumulate_gradients(model, micro_batches, loss_of)
    loads, figures = mc.update_routers(model), mc.routing_health(model)
    dist.all_reduce(total := torch.stack(totals).mean() / 2)
    assert figures["routing/router_loss"] == pytest.approx(float(total))
    for name in "01":
        load = loads[f"{name}.router"].double()
        assert figures[f"routing/{name}/choices"] == 2 * 3 * 12 * TOP_K
        assert figures[f"routing/{name}/expert_skew"] == pytest.approx(float(load.max() / load.mean()))
    assert figures["routing/expert_skew"] == max(figures[f"routing/{name}/expert_skew"] for name in "01")
    for x in micro_batches:
        loss_of(x).backward()
    assert mc.routing_health(model)["routing/sent_bytes"] == figures["routing/sent_bytes"]


@pytest.mark.parametrize("balance_over", ["sequence", "global_batch"])
def test_overlapping_micro_batches_count_once_each(two_ranks, balance_over):
    two_ranks.run(accumulated, balance_over)


def in_a_pipeline(together):
    """Each rank has two stages. All use the same names, and one of them has no MoE layer."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    layout, place = mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp"), mesh.get_local_rank("pp")
    first = nn.Sequential(nn.Linear(HIDDEN, HIDDEN) if place == 0 else small_layer(4, 1))
    parts = [first, nn.Sequential(small_layer(6 + 2 * place, 2 + place))]
    for module in [nn.ModuleList(parts)] if together else parts:
        mc.parallelize(module, layout, data_parallel=None)
    if together:  # `parallelize` has seen other names, so the ranks have to tell each other these once.
        mc.routing_health(parts)
    for part in parts:
        part(own_tokens(10, HIDDEN)).sum().backward()
    figures = with_one_collective(parts)
    assert [figures[f"routing/{stage}.0/choices"] for stage in range(3)] == [20, 40, 60]
    assert figures["routing/choices"] == 120
    if not together:  # The first two ranks now bring no MoE layer at all.
        parts[0](own_tokens(10, HIDDEN))
        assert with_one_collective(parts[0])["routing/0/choices"] == 20
    return figures


@pytest.mark.parametrize("together", [False, True])
def test_every_rank_of_a_pipeline_gets_the_figures_of_all_stages(four_ranks, together):
    first, *others = four_ranks.run(in_a_pipeline, together)
    assert all(theirs == first for theirs in others)


def split_sequences(role):
    layer, x = small_layer(router=LOSSES), own_tokens(2, 8, HIDDEN, rank=0)
    whole = copy.deepcopy(layer)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("split",))
    mc.parallelize(layer, mc.Topology.from_mesh(mesh, expert="split", **{role: "split"}), data_parallel=None)
    layer(x.chunk(2, dim=1)[dist.get_rank()])
    figures, routing = of_job(mc.routing_health(layer)), whole.router(x)
    assert figures["choices"] == 16 * TOP_K
    assert figures["router_loss"] == pytest.approx(routing.loss.item())
    assert figures["entropy"] == pytest.approx(
        entropy((x.flatten(0, 1) @ whole.router.weight.T).softmax(1)).mean().item()
    )


@pytest.mark.parametrize("role", ["context", "tensor"])
def test_split_sequences_count_no_token_twice(two_ranks, role):
    two_ranks.run(split_sequences, role)


class FirstExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = torch.zeros(())

    def forward(self, x, mask=None):
        self.loss += 1  # The tally must not rely on this tensor to keep its value.
        return mc.Routing(torch.tensor([[0, 1, 1]]).expand(len(x), 3), torch.ones(len(x), 3), self.loss)


@pytest.mark.parametrize(
    ("make", "scores"),
    [
        (lambda: mc.TopKRouter(HIDDEN, EXPERTS, 2, score="sigmoid", bias_update_rate=0.1), torch.sigmoid),
        (lambda: mc.TopKRouter(HIDDEN, EXPERTS, 2, score="sqrtsoftplus"), lambda x: x.exp().log1p().sqrt()),
        (lambda: mc.SinkhornRouter(HIDDEN, EXPERTS, 1), torch.sigmoid),
        (lambda: mc.SinkhornRouter(HIDDEN, EXPERTS, 2), torch.exp),
        (lambda: mc.ExpertChoiceRouter(HIDDEN, EXPERTS, 2), torch.exp),
    ],
)
def test_each_router_in_one_process(make, scores):
    layer, (x, mask) = mc.MoE(make(), mc.Experts(HIDDEN, 8, EXPERTS)), batch(0)
    layer(x.masked_fill(~mask[:, None], math.nan), mask=mask)
    figures, load = of_job(with_one_collective(layer)), layer.router.load.double()
    assert figures == pytest.approx(
        {
            "expert_skew": float(load.max() / load.mean()),
            "idle_experts": int((load == 0).sum()),
            "choices": float(load.sum()),
            "entropy": entropy(scores(x[mask] @ layer.router.weight.T)).mean().item(),
        }
        | dict.fromkeys(("dropped", "dropped_fraction", "sent_bytes", "intra_node_bytes", "inter_node_bytes"), 0)
    )


def test_a_router_of_the_users_own_has_a_load_and_a_loss_but_no_entropy():
    layer = mc.MoE(FirstExperts(), mc.Experts(HIDDEN, 8, EXPERTS))
    for _ in range(3):
        layer(own_tokens(10, HIDDEN))
    figures = of_job(mc.routing_health(layer))
    assert (figures["choices"], figures["idle_experts"], figures["router_loss"]) == (60, 6, 2)
    assert not {"entropy", "balance_loss", "z_loss"} & figures.keys()


def test_the_load_is_that_of_edited_and_of_replayed_routes():
    model, x = nn.Sequential(small_layer(router=LOSSES)), own_tokens(1, 10, HIDDEN)

    def only_expert_3(router, args, routing):
        routing.expert_ids.data.fill_(3)

    with model[0].router.register_forward_hook(only_expert_3):
        model(x)
    edited = of_job(mc.routing_health(model))
    with mc.replay_routes(model, torch.full((1, 10, 1, TOP_K), 5)):
        model(x)
    replayed = of_job(mc.routing_health(model))
    assert (edited["choices"], edited["idle_experts"]) == (replayed["choices"], replayed["idle_experts"]) == (10, 7)
    assert replayed["entropy"] == edited["entropy"] > 0
    assert replayed["z_loss"] == edited["z_loss"] > 0


def test_what_is_not_known_is_left_out():
    layer = small_layer(router=LOSSES)
    layer(own_tokens(0, HIDDEN))
    layer(own_tokens(4, HIDDEN), mask=torch.zeros(4, dtype=torch.bool))
    assert not {"expert_skew", "idle_experts", "dropped_fraction", "entropy"} & of_job(mc.routing_health(layer)).keys()
    layer(torch.full((4, HIDDEN), math.nan))
    figures = of_job(mc.routing_health(layer))
    assert figures["choices"] == 8
    assert not {"entropy", "router_loss"} & figures.keys()
    with pytest.raises(ValueError, match="needs a model with MoE layers"):
        mc.routing_health(nn.Linear(2, 2))


def test_a_long_window_samples_the_entropy_and_keeps_neither_graphs_nor_more_memory():
    layer, entropies, live = small_layer(router=LOSSES), [], []
    for step in range(193):
        x = own_tokens(4, HIDDEN, seed=step) * (1 + step % 3)
        (layer(x).sum() + mc.aux_loss(layer)).backward()
        if step % SAMPLING_PERIOD == 0:
            entropies += entropy((x @ layer.router.weight.T).softmax(1)).tolist()
        if step % 64 == 0 and step > 0:
            gc.collect()
            tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
            live.append((len(tensors) - 2 * len(entropies) // 4, sum(each.grad_fn is not None for each in tensors)))
            del tensors
    assert len(set(live)) == 1  # The samples wait in the same way as the rest, and are added up at the 64th.
    assert mc.routing_health(copy.deepcopy(layer)) == {}
    figures = of_job(mc.routing_health(layer))
    assert figures["choices"] == 193 * 4 * TOP_K
    assert figures["entropy"] == pytest.approx(sum(entropies) / len(entropies))


def test_sums_neither_overflow_nor_round():
    counts, losses = Sum(), Sum()
    losses.add(torch.tensor(2.0**24))
    for _ in range(1000):
        counts.add(torch.tensor([2**31 - 1, 1], dtype=torch.int32))
        losses.add(torch.tensor(1.0))
    assert counts.total().tolist() == [1000 * (2**31 - 1), 1000]
    assert losses.total().tolist() == [2**24 + 1000]


def compiled_like_eager(backend, **dispatch):
    torch.compiler.reset()
    layer = sharded_layer(router=LOSSES, **dispatch)
    mc.attach_aux_loss(layer, 1.0)

    def step(x, mask):
        return checkpoint(lambda x: layer(x, mask=mask), x, use_reentrant=False) if dispatch else layer(x, mask=mask)

    counter = CompileCounterWithBackend(backend)
    compiled, figures, graphs = torch.compile(step, backend=counter, fullgraph=bool(dispatch)), [], []
    for call in (compiled, step, compiled):
        for number in range(3):
            call(*batch(number)).sum().backward()
        figures.append(mc.routing_health(layer))
        graphs.append(counter.frame_count)
    assert len(set(graphs)) == 1
    assert figures[0] == figures[2] == pytest.approx(figures[1], rel=1e-5)
    assert {"entropy", "z_loss", "rank_skew"} <= of_job(figures[0]).keys()
    with torch.no_grad():
        compiled(*batch(0))
    assert mc.routing_health(layer) == {}


STATIC = {"padded": True, "max_tokens": 32, "capacity_factor": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "dispatch"), [("aot_eager", STATIC), ("aot_eager", {}), *thorough(("inductor", STATIC))]
)
def test_a_compiled_layer_gives_the_same_figures_and_is_not_compiled_again(two_ranks, backend, dispatch):
    two_ranks.run(compiled_like_eager, backend, limit=380, **dispatch)
