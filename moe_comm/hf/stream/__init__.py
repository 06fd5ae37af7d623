"""A model as the whole tensors of its published files, which go to a server or to a folder."""
