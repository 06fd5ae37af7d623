"""The models that the commands know by name. `cost step` prices a whole one, and `bench` and `tune` run a layer."""

from typing import NamedTuple

from .model import Architecture, Model


class Shape(NamedTuple):
    """The sizes of one MoE layer's call."""

    tokens: int  # on each rank
    hidden: int
    ffn: int
    experts: int
    top_k: int


#: These are what transformers builds from the published configs, written out so that they need no transformers.
MODELS: dict[str, Architecture] = {
    "mixtral": Architecture(
        "mixtral",
        Model(
            layers=32,
            hidden=4096,
            heads=32,
            attention=41_943_040,
            experts=8,
            top_k=2,
            expert_ffn=14336,
            vocabulary=32000,
            attention_width=4096,
            attention_lora=26624,
            other=266_240 / 32,
        ),
    ),
    "qwen3-moe": Architecture(
        "qwen3_moe",
        Model(
            layers=48,
            hidden=2048,
            heads=32,
            attention=18_874_624,
            experts=128,
            top_k=8,
            expert_ffn=768,
            vocabulary=151936,
            attention_width=4096,
            attention_lora=17408,
            other=198_656 / 48,
        ),
    ),
    "deepseek-v3": Architecture(
        "deepseek_v3",
        Model(
            layers=61,
            hidden=7168,
            heads=128,
            attention=187_107_328,
            dense_ffn=2048,
            experts=256,
            top_k=8,
            expert_ffn=2048,
            vocabulary=129280,
            dense_layers=3,
            dense_layer_ffn=18432,
            attention_width=20480,
            attention_lora=99392,
            other=881_664 / 61,
        ),
        stored_format="fp8",
    ),
    "gpt-oss-120b": Architecture(
        "gpt_oss",
        Model(
            layers=36,
            hidden=2880,
            heads=64,
            attention=26_550_144,
            experts=128,
            top_k=4,
            expert_ffn=2880,
            vocabulary=201088,
            attention_width=4096,
            attention_lora=20736,
            windowed_share=0.5,
            window=128,
            expert_biases=True,
            other=214_848 / 36,
        ),
        stored_format="mxfp4",
    ),
    "llama-70b": Architecture(
        "llama",
        Model(
            layers=80,
            hidden=8192,
            heads=64,
            attention=150_994_944,
            dense_ffn=28672,
            vocabulary=128256,
            attention_width=8192,
            attention_lora=51200,
            other=1_318_912 / 80,
        ),
    ),
}

#: The tokens in a sequence, and so in one rank's call, unless a flag says otherwise.
SEQUENCE_LENGTH = 4096


def _layer_of(model: Model) -> Shape:
    return Shape(
        tokens=SEQUENCE_LENGTH,
        hidden=model.expert_hidden,
        ffn=model.expert_ffn,
        experts=model.experts,
        top_k=model.top_k,
    )


#: A layer of each MoE model above, and two that belong to no model.
PRESETS = {
    "small": Shape(tokens=2048, hidden=512, ffn=128, experts=64, top_k=8),
    **{name: _layer_of(preset.model) for name, preset in MODELS.items() if preset.model.experts},
    "fine-grained": Shape(tokens=24576, hidden=1536, ffn=256, experts=128, top_k=8),
}
