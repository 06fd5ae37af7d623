"""A placement finds its layers under whatever names its trace was recorded."""

import pytest

import moe_comm as mc

GRANITE = [f"model.layers.{number}.block_sparse_moe.experts" for number in (1, 2, 11)]
TWO_KINDS = [f"model.layers.1.mlp.{kind}_moe.experts" for kind in ("text", "vision")]


def found(names, layers):
    return list(mc.Placement({name: [[1], [0]] for name in names}).for_layers(layers).layers)


@pytest.mark.parametrize(
    ("name", "layers", "expected"),
    [
        (f"base_model.model.{GRANITE[0]}", GRANITE, 0),
        ("layers.11.block_sparse_moe.experts", GRANITE, 2),
        ("model.layers.1.mlp.experts", GRANITE, 0),
        ("model.layers.2.block_sparse_moe.router", GRANITE, 1),
        ("decoder.layers.11.mlp.router", GRANITE, 2),
        (f"module.{TWO_KINDS[1]}", TWO_KINDS, 1),
        ("blocks.1.moe", ["model.blocks.0.moe", "model.blocks.1.moe"], 1),
        ("moe", ["inner.moe", "moe"], 1),
    ],
)
def test_a_name_finds_its_layer(name, layers, expected):
    assert found([name], layers) == [layers[expected]]


@pytest.mark.parametrize(
    ("names", "layers", "message"),
    [
        (["model.layers.0.mlp.experts"], GRANITE, "has the layer 'model.layers.0.mlp.experts', but the model's are"),
        (["model.layers.1.self_attn"], GRANITE, "has the layer 'model.layers.1.self_attn'"),
        (["experts"], ["moe"], "has the layer 'experts'"),
        (["moe"], [str(number) for number in range(9)], "the model's are the 9 from '0' to '8'"),
        (["model.layers.1.mlp.experts"], TWO_KINDS, "could be any of"),
        (["model.layers.1.mlp.experts", GRANITE[0]], GRANITE, "both mean the layer"),
    ],
)
def test_a_name_that_finds_no_one_layer_is_refused(names, layers, message):
    with pytest.raises(ValueError, match=message):
        found(names, layers)
