"""Torch's functions for nested containers of tensors."""

from .lookup import private

register_pytree_node = private("torch.utils._pytree:register_pytree_node")
tree_flatten = private("torch.utils._pytree:tree_flatten")
tree_flatten_with_path = private("torch.utils._pytree:tree_flatten_with_path")
tree_map_with_path = private("torch.utils._pytree:tree_map_with_path")
keystr = private("torch.utils._pytree:keystr")
tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map_only = private("torch.utils._pytree:tree_map_only")
