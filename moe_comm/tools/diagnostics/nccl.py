"""Settings under which the layer's exchanges may hang, or no longer hide behind compute."""

from collections.abc import Mapping

from ...kernels.gpu import SMS_FOR_NCCL

_BLOCKS_THE_HOST = "makes the host wait for every exchange, so nothing overlaps and no CUDA graph can be captured"
_HARMFUL = {
    ("TORCH_NCCL_BLOCKING_WAIT", "1"): _BLOCKS_THE_HOST,
    ("NCCL_BLOCKING_WAIT", "1"): _BLOCKS_THE_HOST,
    ("CUDA_LAUNCH_BLOCKING", "1"): _BLOCKS_THE_HOST,
    ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"): "lets all ranks hang for ever if one dies",
    ("CUDA_DEVICE_MAX_CONNECTIONS", "1"): "puts all streams in one queue, so a waiting exchange holds up the GEMMs",
}


def unsafe_settings(environment: Mapping[str, str], uses_nccl: bool) -> list[str]:
    """Returns a sentence for each harmful setting, with its remedy."""
    found = [
        f"{name}={value} {harm}: unset it" for (name, value), harm in _HARMFUL.items() if environment.get(name) == value
    ]
    for name in ("NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS"):
        if (value := environment.get(name, "")).isdecimal() and int(value) > SMS_FOR_NCCL:
            found.append(f"{name}={value} takes more than the {SMS_FOR_NCCL} SMs that grouped_mm leaves free: lower it")
    if uses_nccl and environment.get("NCCL_LAUNCH_ORDER_IMPLICIT") != "1":
        found.append(
            "Tokens and gradients travel on several communicators at once, which NCCL promises to be free of "
            "deadlock only with NCCL_LAUNCH_ORDER_IMPLICIT=1. That setting can cost some overlap, because each of "
            "NCCL's kernels then waits until the one before it has started: set it, unless you have timed both and "
            "prefer the speed to the promise"
        )
    return found
