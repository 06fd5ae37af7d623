"""What a pass saves comes back in the containers that it was in, whatever a transport has put into its handle."""

import collections

import torch

from moe_comm.layer.saved import split_tensors

Pair = collections.namedtuple("Pair", "first second")


def test_containers_keep_their_types_and_get_new_tensors():
    x, splits = torch.arange(3.0), [1, 2]
    tree = (x, Pair([x + 1, None], splits), {"b": x + 2, "a": x.shape}, collections.defaultdict(list, c=x.sort()))
    tensors, skeleton = split_tensors(tree)
    assert [tensor.tolist()[0] for tensor in tensors] == [0, 1, 2, 0, 0]

    new = [tensor + 10 for tensor in tensors]
    first, pair, named, with_default = skeleton.filled(new)
    assert first is new[0]
    assert pair.first[0] is new[1]
    assert pair.first[1] is None
    assert pair.second is splits
    assert list(named.items()) == [("b", new[2]), ("a", torch.Size([3]))]
    assert with_default["c"].values is new[3]
    assert with_default["c"].indices is new[4]
    assert with_default["missing"] == []
    assert tree[2]["b"] is tensors[2]


def test_a_skeleton_keeps_no_tensor_alive():
    x = torch.ones(3)
    reference = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())
    skeleton = split_tensors([{"rows": (x,)}])[1]
    del x
    assert reference.expired()
    assert skeleton.filled([1]) == [{"rows": (1,)}]
