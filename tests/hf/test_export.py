"""Models on `MoE` become published families, which stock transformers loads."""

import copy
import errno
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from helpers import as_under_torchrun
from ranks import topology
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

import moe_comm as mc

transformers = pytest.importorskip("transformers")
from hf_models import arguments, letter_tokenizer, sequences, small_model, token_ids  # noqa: E402

ROUTERS = {
    "mixtral": {},
    "qwen2_moe": {"normalize": False},
    "qwen3_moe": {},
    "deepseek_v3": {"score": "sigmoid", "scale": 1.5, "groups": 2, "top_groups": 1, "bias_update_rate": 0.1},
}
RENAME = {r"^blocks\.": "model.layers.", "^embedding": "model.embed_tokens", "^norm": "model.norm", "^head": "lm_head"}


class Own(nn.Module):
    """A user's model: a family's attention under other names, round layers of ours."""

    def __init__(self, family, count=6, modules=False, shared=None, router=None, experts=None, layer=None):
        super().__init__()
        host = small_model(family, **({"num_hidden_layers": 3} if family == "deepseek_v3" else {}))
        shared = family in ("qwen2_moe", "deepseek_v3") if shared is None else shared
        for block in host.model.layers[family == "deepseek_v3" :]:
            stack = [mc.GatedMLP(32, 8) for _ in range(count)] if modules else mc.Experts(32, 8, count, **experts or {})
            gate = mc.TopKRouter(32, count, 2, **ROUTERS[family] | (router or {}))
            block.mlp = mc.MoE(gate, stack, mc.GatedMLP(32, 16) if shared else None, **layer or {})
            if gate.bias is not None:
                gate.bias.normal_(std=0.1)
        self.embedding, self.blocks, self.norm = host.model.embed_tokens, host.model.layers, host.model.norm
        self.head, self.hosts = host.lm_head, (host,)

    def forward(self, ids):
        return self.hosts[0](ids).logits

    def config(self, **changes):
        """With the MoE fields at their defaults."""
        config = copy.deepcopy(self.hosts[0].config)
        defaults = type(config)()
        words = "expert", "group", "moe_", "dense"
        for name in [name for name in vars(defaults) if any(word in name for word in words) and name[0] != "_"]:
            setattr(config, name, getattr(defaults, name))
        if config.model_type == "mixtral":
            config.intermediate_size = defaults.intermediate_size
        config.update(changes)
        return config


def assert_loads_as(folder, kind, model):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert loaded.config.model_type == kind
    assert not any(report.values()), report
    ids = token_ids(0, 12)
    expected = model.eval()(ids)
    assert_close(loaded(ids).logits, getattr(expected, "logits", expected), atol=1e-4, rtol=1e-4)


def export_own(folder, family, expert_parallel, data_parallel, options):
    model = Own(family, **options)
    config, placement = model.config(), None
    if data_parallel == "placed":
        data_parallel, placement = None, mc.Placement({"blocks.1.mlp": [[5, 0], [1, 4], [2, 5], [3, 0]]})
    model = mc.parallelize(model, topology(expert_parallel), data_parallel=data_parallel, placement=placement)
    mc.hf.export(model, folder, config, RENAME)


@pytest.mark.parametrize("family", ROUTERS)
@pytest.mark.parametrize(
    ("ranks", "expert_parallel", "data_parallel", "options"),
    [
        (2, 2, "ddp", {}),
        (4, 4, "placed", {"shared": False}),
        (4, 2, "fsdp", {"count": 10, "modules": True}),
        (4, 4, "fsdp", {}),  # The last rank has no expert.
    ],
)
def test_a_model_of_ones_own_loads_as_its_family(
    pools, tmp_path, family, ranks, expert_parallel, data_parallel, options
):
    pools[ranks].run(export_own, tmp_path, family, expert_parallel, data_parallel, options)
    assert_loads_as(tmp_path, family, Own(family, **options))


def export_stages(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "ep"))
    model, stage = Own("mixtral"), dist.get_rank() // 2
    config, model.blocks = model.config(), nn.ModuleDict({str(stage): model.blocks[stage]})
    for name in ("embedding",) if stage else ("norm", "head"):
        setattr(model, name, None)
    mc.parallelize(model, mc.Topology.from_mesh(mesh, expert="ep", pipeline="pp"), data_parallel=None)
    mc.hf.export([model], folder, config, RENAME)


def test_each_pipeline_stage_writes_its_own_layers(four_ranks, tmp_path):
    four_ranks.run(export_stages, tmp_path)
    assert_loads_as(tmp_path, "mixtral", Own("mixtral"))


def test_a_function_may_split_a_tensor_or_leave_one_out(tmp_path):
    model = Own("qwen3_moe")
    host, parts = copy.deepcopy(model.hosts[0]), ("q_proj", "k_proj", "v_proj")
    host.register_buffer("steps", torch.zeros(()))
    for block in host.model.layers:
        block.self_attn.qkv = nn.Parameter(torch.cat([vars(block.self_attn)["_modules"].pop(p).weight for p in parts]))

    def rename(name):
        names = [name.replace("qkv", f"{part}.weight") for part in parts]
        return None if name == "steps" else names if "qkv" in name else name

    mc.hf.export(host, tmp_path, model.config(), rename)
    assert_loads_as(tmp_path, "qwen3_moe", model)


LATENT = {"to_latent": nn.Identity(), "from_latent": nn.Identity()}


@pytest.mark.parametrize(
    ("family", "options", "changes", "message"),
    [
        ("mixtral", {"router": {"normalize": False}}, {}, "normalize=False"),
        ("mixtral", {"shared": True}, {}, "shared_expert"),
        ("mixtral", {"router": {"scale": 2}}, {}, "scale=2"),
        ("qwen3_moe", {"router": {"score": "sqrtsoftplus"}}, {}, "score='sqrtsoftplus'"),
        ("qwen3_moe", {"router": {"quantile_balancing": True}}, {}, "quantile_balancing"),
        ("qwen3_moe", {"router": {"groups": 2, "top_groups": 1}}, {}, "groups=2"),
        ("deepseek_v3", {"router": {"score": "softmax"}}, {}, "score='softmax'"),
        ("mixtral", {"experts": {"bias": True}}, {}, "bias=True"),
        ("mixtral", {"experts": {"limit": 3}}, {}, "limit=3"),
        ("mixtral", {"experts": {"activation": "relu"}}, {}, "activation='relu'"),
        ("mixtral", {"experts": {"activation": "geglu"}}, {}, "hidden_act='silu'"),
        ("mixtral", {"layer": LATENT}, {}, "to_latent"),
        ("mixtral", {"layer": {"dispatch": mc.DispatchConfig(capacity_factor=1.0)}}, {}, "capacity_factor"),
        ("mixtral", {}, {"num_experts_per_tok": 3}, "num_experts_per_tok=3, but the model needs 2"),
        ("mixtral", {}, {"vocab_size": 50}, r"head.weight is \[48, 32\], but the config makes lm_head.weight \[50"),
        ("mixtral", {}, {"num_hidden_layers": 3}, "2 MoE layers, but 3"),
    ],
)
def test_what_a_family_cannot_express_is_refused_by_name(tmp_path, family, options, changes, message):
    model = Own(family, **options)
    with pytest.raises(ValueError, match=message):
        mc.hf.export(model, tmp_path / "out", model.config(**changes), RENAME)
    assert not (tmp_path / "out").exists()


def test_names_that_do_not_fit_are_listed(tmp_path):
    model = Own("mixtral")
    with pytest.raises(ValueError, match=r"head.weight becomes head.weight, which .* nothing becomes lm_head.weight"):
        mc.hf.export(model, tmp_path, model.config(), dict(list(RENAME.items())[:3]))


def upcycled(family, settings, options):
    model = mc.hf.upcycle(small_model(family, **settings), 5, 2, **options)
    with torch.no_grad():
        for parameter in mc.expert_parameters(model):
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def save_upcycled(folder, *case):
    mc.hf.save_pretrained(mc.parallelize(upcycled(*case), topology()), folder)


SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}


@pytest.mark.parametrize(
    ("family", "settings", "options", "kind"),
    [
        ("llama", {"tie_word_embeddings": True, "head_dim": 8, "rope_theta": 50.0, "sliding_window": 2}, {}, "mixtral"),
        ("mistral", {"sliding_window": 3}, {"balance_loss": 0.1}, "mixtral"),
        ("qwen2", SLIDING, {"normalize": False}, "qwen2_moe"),
        ("qwen3", {"attention_bias": True}, {"mlps": ["model.layers.1.mlp"]}, "qwen3_moe"),
    ],
)
def test_an_upcycled_model_saves_as_its_family(two_ranks, tmp_path, family, settings, options, kind):
    two_ranks.run(save_upcycled, tmp_path / "two", family, settings, options)
    model = upcycled(family, settings, options)
    model.save_pretrained(tmp_path / "one")
    for folder in ("one", "two"):
        assert_loads_as(tmp_path / folder, kind, model)


@pytest.mark.parametrize(
    ("family", "settings", "options", "message"),
    [
        ("llama", {"attention_bias": True}, {}, "attention_bias"),
        ("llama", {}, {"mlps": ["model.layers.1.mlp"]}, r"dense MLPs in layers \[0\]"),
        ("qwen3", SLIDING, {}, "layer_types"),
    ],
)
def test_an_upcycled_model_that_its_family_cannot_express(tmp_path, family, settings, options, message):
    model = upcycled(family, settings, options)
    with pytest.raises(ValueError, match=message):
        mc.hf.save_pretrained(model, tmp_path)
    with pytest.warns(UserWarning, match=f"will not load this model's experts, since .*{message}"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"must be written by moe_comm\.hf\.save_pretrained"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_stock_trainer_still_resumes_an_upcycled_model(tmp_path):
    unbroken, resumed = (upcycled("llama", {}, {}) for _ in range(2))
    with pytest.warns(UserWarning, match="keeps the upcycled model's names"):  # noqa: PT031
        for model, checkpoint in ((unbroken, None), (resumed, str(tmp_path / "checkpoint-2"))):
            transformers.Trainer(model, arguments(tmp_path), train_dataset=sequences()).train(checkpoint)
    assert_close(resumed.state_dict(), unbroken.state_dict())


def fails_on_the_writing_rank(folder):
    import peft

    with as_under_torchrun():
        model = upcycled("llama", {}, {})
        trainer = mc.hf.Trainer(model, arguments(folder), processing_class=(tokenizer := letter_tokenizer()))
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    with (
        mock.patch.object(tokenizer, "save_pretrained", side_effect=full),
        pytest.raises(mc.CheckpointError, match="is full"),
    ):
        trainer.save_model()
    model = peft.get_peft_model(mc.hf.convert(small_model("mixtral")), peft.LoraConfig(target_modules=["o_proj"]))
    with mock.patch("shutil.copy", side_effect=full), pytest.raises(mc.CheckpointError, match="is full"):
        mc.hf.save_pretrained(model, folder)
    with pytest.raises(mc.CheckpointError, match="no values to save"):
        mc.hf.save_pretrained(upcycled("llama", {}, {}).to("meta"), folder)


def test_a_failure_on_the_writing_rank_is_raised_on_all(two_ranks, tmp_path):
    (tmp_path / "README.md").touch()
    two_ranks.run(fails_on_the_writing_rank, tmp_path)
