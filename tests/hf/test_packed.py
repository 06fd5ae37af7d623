"""Packed experts on real ranks, against stock transformers and PEFT on the decoded weights."""

import contextlib
import copy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, exchange_log, started, thorough
from models import whole, whole_state
from ranks import topology
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytest.importorskip("compressed_tensors")
from hf_models import arguments, logged, sequences, small_model, token_ids, with_lora  # noqa: E402
from quantised_files import (  # noqa: E402
    by_expert,
    edit_tensors,
    is_of_experts,
    qwen,
    stock_model,
    write,
    write_checkpoints,
)
from safetensors.torch import load_file  # noqa: E402

from moe_comm.experts.stores.packed import is_label, unpack  # noqa: E402
from moe_comm.hf.formats.files import Files  # noqa: E402
from moe_comm.parallel.discovery import layers  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:moe_comm does not know the form")]

PUBLISHED = ["fp8", "fp8 in square blocks", "mxfp4", "mxfp4 of deepseek", "int4", "nvfp4", "nvfp4 of modelopt"]
UNUSUAL = ["fp8 by halves", "fp8 by tensor", "fp8 by channel", "int4 by channel", "mxfp4 of compressed-tensors"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Gives the folder that has a format's `packed` and `decoded` checkpoints. The Qwen has `experts` experts."""
    written = {}

    def folder(format, experts=4):
        if (format, experts) not in written:
            written[format, experts] = write(tmp_path_factory.mktemp("files"), format, num_experts=experts).parent
        return written[format, experts]

    return folder


def load(folder, expert_parallel=None, expert_format="stored", **options):
    return mc.hf.from_pretrained(folder, topology(expert_parallel, 2), expert_format=expert_format, **options)


def stacks_of(model):
    return [p for name, p in model.named_parameters() if name.endswith(("gate_up_proj", "down_proj"))]


def step(model, ranks):
    """Plain gradient descent, so that the change of a weight is its gradient."""
    for rank in ranks:
        ids = token_ids(rank, 24)
        output = model(input_ids=ids, labels=ids, use_cache=False)
        (output.loss / len(ranks)).backward()
    torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1).step()
    return output.logits.float()


def assert_near(ours, theirs, tolerance, name):
    assert theirs.norm() > 0, name
    assert (ours - theirs).norm() <= tolerance * theirs.norm(), (name, (ours - theirs).norm() / theirs.norm())


def matches_stock(folder, expert_parallel=None, expert_format="stored", tolerance=2e-4, dispatch=None, **options):
    theirs = with_lora(stock_model(folder / "decoded"))
    before = copy.deepcopy(theirs.state_dict())
    ours = with_lora(load(folder / "packed", expert_parallel, expert_format, dispatch=dispatch or mc.DispatchConfig()))
    wrapper = mc.parallelize(ours, topology(expert_parallel, 2), **options)
    rank = dist.get_rank()
    others = [other for other in range(dist.get_world_size()) if other != rank]
    assert_near(step(wrapper, [rank]), step(theirs, [*others, rank]), tolerance, "logits")
    state, after = whole_state(ours), theirs.state_dict()
    adapters = [name for name in after if "lora_" in name and "visual" not in name]
    assert sum("experts" in name for name in adapters) >= 4
    for name in adapters:
        assert_near(state[name].reshape(after[name].shape) - before[name], after[name] - before[name], tolerance, name)
    assert {stack.dtype for stack in stacks_of(ours)} == {torch.uint8 if expert_format else torch.float32}
    with pytest.raises(ValueError, match="cannot be trained") if expert_format else contextlib.nullcontext():
        stacks_of(ours)[0].requires_grad_(bool(expert_format))
    assert ours.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()
    assert ours.num_parameters() == theirs.num_parameters()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("format", [*PUBLISHED, *thorough(*UNUSUAL)])
def test_logits_and_the_adapters_gradients_equal_those_on_decoded_weights(pools, checkpoint, ranks, format):
    pools[ranks].run(matches_stock, checkpoint(format))


BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("ranks", "format", "experts", "options"),
    [
        (4, "mxfp4", 4, {"expert_format": None}),
        (4, "fp8", 3, {"expert_format": None}),
        (4, "nvfp4", 3, {}),
        (4, "int4", 4, {"expert_parallel": 2}),
        (4, "mxfp4", 4, {"expert_parallel": 2, "data_parallel": "fsdp"}),
        (4, "nvfp4", 3, {"expert_parallel": 2, "data_parallel": "fsdp", "offload_policy": CPUOffloadPolicy(False)}),
        (4, "int4", 3, {"data_parallel": "fsdp"}),
        (3, "int4", 4, {"expert_parallel": 1, "data_parallel": "fsdp"}),
        (2, "fp8", 2, {"data_parallel": "fsdp", "mp_policy": BF16, "tolerance": 0.1}),
        (2, "fp8", 4, {"placement": mc.Placement({"model.layers.0.mlp.experts": [[3, 0, 1], [2, 1, 3]]})}),
    ],
)
def test_under_other_layouts(pools, checkpoint, ranks, format, experts, options):
    pools[ranks].run(matches_stock, checkpoint(format, experts), **options)


def matches_stock_on_torch_2_11(folder, **options):
    """Gives FSDP the two faults that it has with integer parameters in that release."""
    shard, choose_dtypes = FSDPParam._init_sharded_param, FSDPParam.init_dtype_attrs

    def shard_as_trainable(self, *args, **kwargs):
        shard(self, *args, **kwargs)
        torch.nn.Parameter(self.sharded_param)

    def cast_everything(self, mp_policy):
        choose_dtypes(self, mp_policy)
        self.param_dtype = mp_policy.param_dtype

    with (
        mock.patch.object(torch, "__version__", type(torch.__version__)("2.11.0")),
        mock.patch.multiple(FSDPParam, _init_sharded_param=shard_as_trainable, init_dtype_attrs=cast_everything),
    ):
        matches_stock(folder, **options)


def test_fsdp_takes_the_bytes_on_torch_2_11_too(two_ranks, checkpoint):
    options = {"expert_parallel": 1, "data_parallel": "fsdp", "mp_policy": BF16, "tolerance": 0.1}
    two_ranks.run(matches_stock_on_torch_2_11, checkpoint("fp8", 2), **options)


def lends(folder):
    with exchange_log() as events:
        matches_stock(folder, dispatch=mc.DispatchConfig(rebalance=True))
    return started(events, "lending experts")


def test_lent_experts_travel_packed(four_ranks, checkpoint):
    folder = checkpoint("nvfp4", 3)  # The rank without an expert borrows one.
    packings = layers(mc.hf.from_pretrained(folder / "packed", mc.Topology(), expert_format="stored"))[0].packings
    for events in four_ranks.run(lends, folder):
        assert {packing.nbytes for packing in packings} <= {row_bytes for *_, row_bytes in events}


def llama4_matches(folder):
    theirs = stock_model(folder / "decoded")
    values = load_file(folder / "decoded/model.safetensors")
    for name, stack in theirs.named_parameters():
        if is_of_experts(name):
            module, _, last = name.rpartition(".")
            parts = ("down_proj",) if last == "down_proj" else ("gate_proj", "up_proj")
            for expert, matrix in enumerate(stack.detach().mT):
                matrix.copy_(torch.cat([values[f"{module}.{expert}.{part}.weight"] for part in parts]))
    ids = token_ids(dist.get_rank())
    for expert_format in (None, "stored"):
        assert_near(load(folder / "packed", None, expert_format)(ids).logits, theirs(ids).logits, 2e-4, expert_format)


def test_llama_4_in_fp8(two_ranks, tmp_path):
    model = small_model("llama4_text", num_local_experts=4, head_dim=16, intermediate_size_mlp=24)
    write_checkpoints(model, tmp_path, "fp8 by channel", is_of_experts, by_expert)
    two_ranks.run(llama4_matches, tmp_path)


def reads_only_its_own(folder):
    reads, read = [], Files.read

    def logged_read(files, name, index=None):
        reads.append((name, index))
        return read(files, name, index)

    with mock.patch.object(Files, "read", logged_read):
        own = layers(load(folder / "packed"))[0].layout.local_experts
    of_experts = [(name, index) for name, index in reads if is_of_experts(name) and not name.endswith("_shape")]
    assert {int(name.split(".")[5]) if index is None else index for name, index in of_experts} == set(own)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_rank_reads_only_its_own_experts(two_ranks, checkpoint, format):
    two_ranks.run(reads_only_its_own, checkpoint(format))


def refuses_everywhere(folder):
    with pytest.raises(ValueError, match=r"expert 3.*infinite or NaN"):
        load(folder, expert_format="mxfp4")
    with pytest.raises(OSError, match="absent"):
        load(folder / "absent" if dist.get_rank() else folder, expert_format=None)


def test_if_one_rank_cannot_load_all_raise(two_ranks, tmp_path):
    qwen(num_experts=4).save_pretrained(tmp_path)
    name = "model.layers.0.mlp.experts.3.down_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors | {name: tensors[name] / 0})
    two_ranks.run(refuses_everywhere, tmp_path)


def behaves_like_any_model(folder):
    theirs, model = stock_model(folder / "decoded"), load(folder / "packed")
    ids = token_ids(dist.get_rank())
    assert torch.equal(model.generate(ids, max_new_tokens=3), theirs.generate(ids, max_new_tokens=3))
    assert mc.count_parameters(model) == theirs.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == theirs.num_parameters(exclude_embeddings=True)
    assert {name for name in model.state_dict() if not is_label(name)} == set(theirs.state_dict())

    stacks = [stack.clone() for stack in stacks_of(model)]
    twin = mc.materialize(copy.deepcopy(model).to(torch.bfloat16), "cpu")
    assert twin(ids).logits.dtype == twin.dtype == torch.bfloat16
    twin = peft.prepare_model_for_kbit_training(twin)
    assert twin.dtype == torch.float32
    peft.cast_mixed_precision_params(twin, torch.bfloat16)
    assert_close(stacks_of(twin), stacks)
    with pytest.raises(ValueError, match="add LoRA to them"):
        stacks_of(twin)[0].requires_grad = True
    for trained in (model, layers(model)[0].experts, stacks_of(model)[0]):
        with pytest.raises(ValueError, match="add LoRA to them with PEFT's target_parameters"):
            trained.requires_grad_(True)

    # The dense parameters train as they do beside frozen experts.
    for name, parameter in theirs.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    with pytest.warns(UserWarning, match="only the dense parameters will train"):
        wrapper = mc.parallelize(model, topology(None, 2))
    step(wrapper, [dist.get_rank()])
    step(theirs, [0, 1])
    assert_near(model(ids).logits, theirs(ids).logits, 1e-3, "logits")


def test_counts_casts_generation_and_dense_training(two_ranks, checkpoint):
    two_ranks.run(behaves_like_any_model, checkpoint("mxfp4"))


def saves_and_loads(folder, saves):
    ids = token_ids(dist.get_rank())
    model = with_lora(load(folder / "packed", 2))
    step(mc.parallelize(model, topology(2, 2), data_parallel="fsdp"), [dist.get_rank()])
    mc.save_checkpoint(saves / "all", model)
    mc.save_checkpoint(saves / "adapters", model, frozen=False)
    expected = model(ids).logits

    other = with_lora(load(folder / "packed"))
    for stack in stacks_of(other):
        stack.zero_()
    mc.load_checkpoint(saves / "all", other)
    assert_near(other(ids).logits, expected, 1e-4, "logits")

    floats = with_lora(load(folder / "packed", expert_format=None))
    with pytest.raises(mc.CheckpointError, match="does not fit this model"):
        mc.load_checkpoint(saves / "all", floats)
    mc.load_checkpoint(saves / "adapters", floats, frozen=False)
    assert_near(floats(ids).logits, expected, 1e-4, "logits")

    # These bytes have the same size, but their global scales multiply.
    alike = with_lora(load(saves / "modelopt/packed"))
    before = whole_state(alike)
    assert [stack.shape for stack in stacks_of(alike)] == [stack.shape for stack in stacks_of(other)]
    for frozen in (True, False):
        with pytest.raises(mc.CheckpointError, match=r"nvfp4.*_divided"):
            mc.load_checkpoint(saves / "all", alike, frozen=frozen)
    assert_close(whole_state(alike), before)
    with pytest.raises(RuntimeError, match="is not packed as the model's is"):
        alike.load_state_dict(other.state_dict(), strict=False)
    assert_close(
        [whole(v) for k, v in alike.state_dict().items() if v.dtype == torch.uint8],
        [v for v in before.values() if v.dtype == torch.uint8],
    )


def test_checkpoints_load_under_any_layout_but_only_into_the_same_packing(four_ranks, checkpoint, tmp_path):
    write(tmp_path / "modelopt", "nvfp4 of modelopt", num_experts=4)
    four_ranks.run(saves_and_loads, checkpoint("nvfp4"), tmp_path)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4", "nvfp4"])
def test_the_bytes_of_version_1_keep_their_values(tmp_path, format):
    sample = load_file(Path(__file__).parent.parent / "samples/packed-1.safetensors")
    sample = {name.removeprefix(f"{format}."): tensor for name, tensor in sample.items() if name.startswith(format)}
    products = {name: sample.pop(f"{name}.product") for name in ("gate_up_proj", "down_proj")}
    qwen(hidden_size=32, num_experts=2).save_pretrained(tmp_path)
    (layer,) = layers(mc.hf.from_pretrained(tmp_path, mc.Topology(), expert_format=format))
    layer.experts.load_state_dict(sample)
    unpack(layer, torch.float32)
    assert_close({name: stack @ torch.arange(32.0) for name, stack in layer.experts.named_parameters()}, products)


def trains(output, resume, folder, adapters=True, **settings):
    with as_under_torchrun(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if dist.is_initialized():
            kind, model = mc.hf.Trainer, load(folder / "packed", 2 if resume else 1)
        else:
            kind, model, settings = transformers.Trainer, stock_model(folder / "decoded"), {}
            model.model.layers[0].mlp.experts.requires_grad_(False)
        model = with_lora(model) if adapters else model
        trainer = kind(model, arguments(output, **settings), train_dataset=sequences())
        trainer.train(resume)
    if dist.is_initialized():
        assert {stack.dtype for stack in stacks_of(model)} == {torch.uint8}
        assert any("only the dense parameters" in str(warning.message) for warning in caught) != adapters
    return logged(trainer), trainer.floating_point_ops({"input_ids": token_ids(0)})


@pytest.mark.parametrize(
    ("adapters", "settings"), [(True, {"fsdp": True, "bf16": True}), (False, {}), *thorough((True, {}))]
)
def test_trainer_follows_the_stock_one_and_resumes_under_another_layout(
    two_ranks, checkpoint, tmp_path, adapters, settings
):
    folder, saved = checkpoint("int4"), str(tmp_path / "first/checkpoint-2")
    expected = trains(tmp_path / "alone", None, folder, adapters)
    runs = two_ranks.run(trains, tmp_path / "first", None, folder, adapters, **settings)
    runs += two_ranks.run(trains, tmp_path / "next", saved, folder, adapters, **settings)
    for run in runs:
        assert_close(run, expected, rtol=0.1 if settings.get("bf16") else 2e-3, atol=1e-4)
