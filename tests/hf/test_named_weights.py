"""named_weights yields what stock transformers and PEFT write for the merged model, under any layout."""

import copy

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun, thorough
from ranks import topology
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
from hf_models import FAMILIES, small_model, token_ids, with_lora  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from streams import LiveBytes, assert_same_bits, described, streamed, tensors_in  # noqa: E402

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|no longer tied)")]
SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def untied(family, **settings):
    model = small_model(family, tie_word_embeddings=False, **settings)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    return model


def stock_files(model, folder):
    (model.merge_and_unload() if hasattr(model, "peft_config") else model).save_pretrained(folder)
    return tensors_in(folder)


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    """For each family, a folder with the base model, and the tensors that stock PEFT and transformers merge it to."""
    cases = {}
    for family in ("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "gpt_oss"):
        folder = tmp_path_factory.mktemp(family)
        untied(family).save_pretrained(folder / "base")
        model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(folder / "base"))
        cases[family] = folder / "base", stock_files(model, folder / "merged")
    return cases


def equals_stock_files(cases, expert_parallel, data_parallel, out):
    for family, (base, expected) in cases.items():
        model = with_lora(mc.hf.from_pretrained(base, topology(expert_parallel)))
        model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel)
        tensors = streamed(model)
        assert_close(tensors, expected)
        mc.hf.save_pretrained(model, out / family, merge_adapters=True)
        assert_same_bits(tensors_in(out / family), tensors)


@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "data_parallel"),
    [
        (2, 2, "ddp"),
        (2, 2, "fsdp"),
        (4, 4, "ddp"),
        (4, 2, "fsdp"),
        *thorough((4, 2, "ddp"), (4, 4, "fsdp"), (2, 1, "fsdp")),
    ],
)
def test_five_families_stream_as_their_stock_files(pools, merged, tmp_path, ranks, expert_parallel, data_parallel):
    pools[ranks].run(equals_stock_files, merged, expert_parallel, data_parallel, tmp_path)


def under_other_layouts(expected):
    redundant = mc.Placement({"model.layers.1.mlp.experts": [[0, 3, 7], [1, 3, 4], [2, 5, 7], [0, 3, 6]]})
    for count, expert_parallel, options in (
        (5, 4, {}),  # The last rank has no expert.
        (5, 4, {"data_parallel": "fsdp"}),
        (5, 2, {"data_parallel": "fsdp", "offload_policy": CPUOffloadPolicy(pin_memory=False)}),
        (8, 4, {"placement": redundant}),
    ):
        model = with_lora(mc.hf.convert(untied("gpt_oss", num_local_experts=count)))
        model = mc.parallelize(model, topology(expert_parallel), **options)
        assert_close(streamed(model), expected[count])
        only_first = dict(mc.hf.named_weights(model, first_rank_only=True))
        assert_close(only_first, expected[count] if dist.get_rank() == 0 else {})


def test_uneven_placed_and_offloaded_experts(four_ranks, tmp_path):
    models = {count: with_lora(untied("gpt_oss", num_local_experts=count)) for count in (5, 8)}
    four_ranks.run(under_other_layouts, {count: stock_files(model, tmp_path) for count, model in models.items()})


def in_stages(expected, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    model, stage = mc.hf.convert(untied("qwen2_moe")), dist.get_rank() // 2
    model.model.layers = nn.ModuleDict({str(stage): model.model.layers[stage]})
    if stage:
        model.model.embed_tokens = None
    else:
        model.model.norm = model.lm_head = None
    mc.parallelize(model, mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp"), data_parallel=None)
    assert_same_bits(streamed([model]), expected)
    mc.hf.save_pretrained([model], folder)
    assert_same_bits(tensors_in(folder), expected)
    model.model.norm = nn.RMSNorm(32)
    with pytest.raises(ValueError, match=r"two pipeline stages both hold model\.norm\.weight"):
        mc.hf.named_weights(model)


def test_every_pipeline_stage_gets_the_whole_model(four_ranks, tmp_path):
    four_ranks.run(in_stages, stock_files(untied("qwen2_moe"), tmp_path / "stock"), tmp_path / "ours")


def trained_once(look):
    model = mc.hf.convert(untied("mixtral"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    mc.parallelize(model, topology(), data_parallel="fsdp", mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ids = token_ids(dist.get_rank())
    loss = model(ids, labels=ids).loss
    seen = look(model)
    (loss + model(ids, labels=ids).loss).backward()
    optimizer.step()
    return seen, streamed(model)


def in_the_middle_of_a_step(expected):
    def look(model):
        tensors = streamed(model)
        if dist.get_rank() == 0:
            assert described(mc.hf.named_weights(model, device="meta")) == described(tensors.items())
        return tensors

    kept, after = trained_once(look)
    assert_same_bits(kept, expected)
    assert_same_bits(after, trained_once(lambda model: None)[1])
    assert not torch.equal(after["lm_head.weight"], kept["lm_head.weight"])


def test_between_the_passes_it_gives_the_master_weights_and_changes_nothing(two_ranks, tmp_path):
    two_ranks.run(in_the_middle_of_a_step, stock_files(untied("mixtral"), tmp_path))


def test_wrappers_leave_no_trace_and_no_tensor_is_the_models_own(tmp_path):
    expected = stock_files(untied("gpt_oss"), tmp_path)
    model = mc.hf.convert(untied("gpt_oss"))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    model.model.layers[1] = torch.compile(model.model.layers[1])
    model.model = torch.compile(model.model)
    for tensor in streamed(torch.compile(model)).values():
        tensor.zero_()
    assert_same_bits(streamed(model), expected)


RANDOM = {"r": 2, "init_lora_weights": False}
ADAPTERS = {
    "DoRA": lambda: peft.LoraConfig(target_modules=["q_proj", "o_proj"], use_dora=True, **RANDOM),
    "a bias": lambda: peft.LoraConfig(target_modules=["v_proj"], lora_bias=True, use_rslora=True, **RANDOM),
    "the embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"], **RANDOM),
    "the head": lambda: peft.LoraConfig(target_modules=["lm_head"], **RANDOM),
    "the router": lambda: peft.LoraConfig(target_modules=[], target_parameters=["mlp.gate.weight"], **RANDOM),
    "copies": lambda: peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "norm"], **RANDOM),
    "tokens": lambda: peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 7, 9], **RANDOM),
    "IA3": lambda: peft.IA3Config(target_modules=["k_proj", "o_proj"], feedforward_modules=["o_proj"]),
    "LoHa": lambda: peft.LoHaConfig(r=2, target_modules=["q_proj"]),
    "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
}


def with_moved_adapter(model, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def merges_as_it_computes(folder):
    ids = torch.arange(48)[None]
    for name, config in ADAPTERS.items():
        stock = with_moved_adapter(small_model("qwen2_moe", tie_word_embeddings=True), config())
        model = with_moved_adapter(mc.hf.convert(small_model("qwen2_moe", tie_word_embeddings=True)), config())
        mc.parallelize(model, topology(), data_parallel="fsdp")
        mc.hf.save_pretrained(model, folder, merge_adapters=True)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert loaded.config.tie_word_embeddings == (name not in ("the embedding", "the head", "copies")), name
        with torch.no_grad():
            for ours in (loaded, model):
                assert_close(ours(ids).logits, stock(ids).logits, atol=3e-4, rtol=3e-4, msg=name)


def test_dense_adapters_merge_to_what_the_model_computes_though_its_head_is_tied(two_ranks, tmp_path):
    two_ranks.run(merges_as_it_computes, tmp_path)


def test_only_the_adapters_that_the_model_computes_with_are_merged(tmp_path):
    def with_two(model):
        model = with_lora(model)
        model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
        model.set_adapter("second")
        return model

    base = stock_files(untied("mixtral"), tmp_path / "base")
    expected = stock_files(with_two(untied("mixtral")), tmp_path / "second")
    model = with_two(mc.hf.convert(untied("mixtral")))
    state = copy.deepcopy(model.state_dict())
    with torch.autocast("cpu"):
        assert_close(streamed(model), expected)
    with model.disable_adapter():
        assert_same_bits(streamed(model), base)
    assert_same_bits(model.state_dict(), state)
    model.merge_adapter()
    assert_close(streamed(model), expected)
    model.base_model.disable_adapter_layers()
    with pytest.raises(ValueError, match="merged but disabled"):
        mc.hf.named_weights(model)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PromptTuningConfig"),
        (
            lambda: peft.LoraConfig(target_modules=["q_proj"], alora_invocation_tokens=[3], task_type="CAUSAL_LM"),
            "alora",
        ),
    ],
)
def test_an_adapter_that_no_weights_can_express_is_refused_by_name(config, message):
    model = peft.get_peft_model(mc.hf.convert(untied("mixtral")), config())
    with pytest.raises(ValueError, match=f"{message}.* cannot be merged"):
        mc.hf.named_weights(model)


def test_a_head_that_servers_tie_is_left_out_as_in_the_stock_files(tmp_path):
    model = small_model("granitemoe", num_local_experts=4, tie_word_embeddings=True)
    expected = stock_files(model, tmp_path)
    assert "lm_head.weight" not in expected
    assert_same_bits(streamed(mc.hf.convert(model)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"dtype": torch.float8_e4m3fn}, "use expert_format"), ({"dtype": "half"}, "dtype"), ({"rename": {}}, "config")],
)
def test_bad_arguments_are_refused_at_the_call(options, message):
    with pytest.raises(ValueError, match=message):
        mc.hf.named_weights(mc.hf.convert(untied("mixtral")), **options)


def test_llama_4_streams_as_its_stock_files(tmp_path):
    def build():
        return untied("llama4_text", num_local_experts=4, head_dim=16, intermediate_size_mlp=24)

    def adapted(model):
        stacks = ["feed_forward.experts.gate_up_proj", "feed_forward.experts.down_proj"]
        return with_moved_adapter(model, peft.LoraConfig(target_modules=["q_proj"], target_parameters=stacks, **RANDOM))

    assert_close(streamed(adapted(mc.hf.convert(build()))), stock_files(adapted(build()), tmp_path))


def test_stacks_lie_as_in_the_source_where_transformers_loads_either_way(tmp_path):
    text = {name: getattr(untied("mixtral").config, name) for name in SIZES} | {
        "num_experts": 3,
        "moe_intermediate_size": 8,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "num_position_embeddings": 4}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})
    stock = stock_files(transformers.Qwen3VLMoeForConditionalGeneration(config), tmp_path)
    published = {
        name: tensor.mT.contiguous() if ".experts." in name else tensor.clone() for name, tensor in stock.items()
    }
    save_file(published, tmp_path / "model.safetensors", {"format": "pt"})
    assert_same_bits(streamed(mc.hf.from_pretrained(tmp_path, mc.Topology())), published)


def upcycled():
    model = mc.hf.upcycle(untied("llama"), 4, 2)
    return with_moved_adapter(model, peft.LoraConfig(target_modules=["q_proj"], **RANDOM))


def built_on_moe(expected):
    model = mc.parallelize(upcycled(), topology(), data_parallel="fsdp")
    assert_close(streamed(model), expected)
    inner = model.get_base_model()
    config = transformers.MixtralConfig(**{name: getattr(inner.config, name) for name in SIZES})
    assert_close(streamed(nn.ModuleDict({"mine": inner}), config=config, rename={r"^mine\.": ""}), expected)


def test_a_model_on_moe_streams_as_its_family(two_ranks, tmp_path):
    with pytest.raises(ValueError, match="pass merge_adapters=True"):
        mc.hf.save_pretrained(upcycled(), tmp_path / "ours")
    mc.hf.save_pretrained(upcycled(), tmp_path / "ours", merge_adapters=True)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
    assert_close(loaded(token_ids(0)).logits, upcycled()(token_ids(0)).logits, atol=1e-4, rtol=1e-4)
    two_ranks.run(built_on_moe, stock_files(loaded, tmp_path / "stock"))


def as_a_back_end(folder, sizes, merged):
    from transformers.distributed import DistributedConfig

    with as_under_torchrun():
        config = DistributedConfig(ep_implementation="moe_comm", **sizes)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    assert_same_bits(streamed(model), tensors_in(folder))
    if "tp_size" not in sizes:
        model = with_lora(model)
        for _ in range(2):
            assert_close(streamed(model), merged)


@pytest.mark.skipif(mc.hf.backend.EPImplementationInterface is None, reason="transformers has no back ends")
@pytest.mark.parametrize(
    "sizes", [{"fsdp_size": 4, "ep_size": 2}, *thorough({"tp_size": 2, "fsdp_size": 2, "ep_size": 4})]
)
def test_a_model_that_transformers_has_sharded(four_ranks, tmp_path, sizes):
    untied("gpt_oss").save_pretrained(tmp_path / "base")
    four_ranks.run(as_a_back_end, tmp_path / "base", sizes, stock_files(with_lora(untied("gpt_oss")), tmp_path))


def leaves_early(count):
    model = mc.parallelize(mc.hf.convert(untied("mixtral")), topology(), data_parallel="fsdp")
    for _ in zip(range(3), mc.hf.named_weights(model), strict=False):  # All ranks may stop at one place.
        pass
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"every rank must iterate.*rank 1 has gone on.*first_rank_only"):
            list(mc.hf.named_weights(model))
    else:
        list(zip(range(count), mc.hf.named_weights(model), strict=False))
    dist.barrier()
    assert "lm_head.weight" in streamed(model)


@pytest.mark.parametrize("count", [3, *thorough(0)])
def test_a_rank_that_stops_early_is_noticed(two_ranks, count):
    two_ranks.run(leaves_early, count)


def peak_in_layers(family, expert_parallel, options, folder):
    """The most that a rank holds beside the model, in layers' experts, and the collectives for each parameter."""
    count = "num_experts" if "num_experts" in FAMILIES[family] else "num_local_experts"
    sizes = {
        count: 24,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
        "vocab_size": 1500,
        "num_hidden_layers": 3,
    }
    model = with_lora(mc.hf.convert(untied(family, **sizes).bfloat16()))
    model = mc.parallelize(model, topology(expert_parallel), **options)
    with LiveBytes() as streaming:
        for _ in mc.hf.named_weights(model):
            pass
    with LiveBytes() as saving:
        mc.hf.save_pretrained(model, folder, merge_adapters=True)
    of_layer = 24 * 3 * 32 * 64 * 2
    return streaming.peak / of_layer, saving.peak / of_layer, streaming.collectives / len(list(model.parameters()))


EVERYWHERE = mc.Placement({f"model.layers.{layer}.mlp.experts": [range(16), range(8, 24)] for layer in range(3)})


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "options"),
    [
        (1, 1, {}),
        (2, 2, {}),
        (2, 2, {"placement": EVERYWHERE}),
        (4, 2, {"data_parallel": "fsdp"}),
        *thorough((2, 1, {"data_parallel": "fsdp"})),
    ],
)
def test_the_peak_is_at_most_two_layers_experts(pools, tmp_path, family, ranks, expert_parallel, options):
    for streaming, saving, collectives in pools[ranks].run(peak_in_layers, family, expert_parallel, options, tmp_path):
        assert 2 / 3 <= streaming <= 2
        assert saving <= 2
        assert collectives <= 2
