"""The names under which torch and numpy pickle their own values. Stored files hold these, so old ones stay listed."""

from collections.abc import Callable
from typing import cast

import numpy as np

#: All that the `.metadata` of a distributed checkpoint consists of, besides dtypes and Python's own containers.
IN_METADATA = frozenset(
    {
        "torch.Size",
        "torch.serialization._get_layout",
        "torch.distributed.checkpoint.filesystem._StorageInfo",
        "torch.distributed.checkpoint.metadata.BytesStorageMetadata",
        "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
        "torch.distributed.checkpoint.metadata.Metadata",
        "torch.distributed.checkpoint.metadata.MetadataIndex",
        "torch.distributed.checkpoint.metadata.StorageMeta",
        "torch.distributed.checkpoint.metadata.TensorProperties",
        "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
        "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
        "pathlib.PosixPath",
        "pathlib._local.PosixPath",
    }
)

#: What random generators consist of.
IN_GENERATORS = frozenset(
    {
        "torch._C.Generator",
        "numpy.random._mt19937.MT19937",
        "numpy.random._pcg64.PCG64",
        "numpy.random._pcg64.PCG64DXSM",
        "numpy.random._philox.Philox",
        "numpy.random._sfc64.SFC64",
        "numpy.random._pickle.__bit_generator_ctor",
        "numpy.random._pickle.__generator_ctor",
        "numpy.random._pickle.__randomstate_ctor",
        "numpy.random.bit_generator.SeedSequence",
        "numpy.random.bit_generator.__pyx_unpickle_SeedSequence",
    }
)


def _empty_array(*_: object) -> np.ndarray:
    """Returns an array for the pickle to fill. Numpy's own class would also build one from raw addresses."""
    return np.empty(0)


_scalar = cast(Callable[..., object], np.float64().__reduce__()[0])

#: What to call for each name in a pickled array or scalar, as numpy 1 and 2 write them.
IN_ARRAYS: dict[str, Callable[..., object]] = {
    "numpy.dtype": np.dtype,
    "numpy.ndarray": _empty_array,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}
