import torch
from models import whole
from torch.testing import assert_close

from moe_comm.parallel.discovery import stores_by_parameter


@torch.no_grad()
def assert_same_gradients(ours, original):
    """Compares a parallelized model with one in a single process. A gradient that is None must be so in both."""
    stores, expected = stores_by_parameter(ours), dict(original.named_parameters())
    assert any(parameter.grad is not None for parameter in expected.values())
    for name, parameter in ours.named_parameters():
        grad, wanted = parameter.grad, expected[name].grad
        assert (grad is None) == (wanted is None), name
        if grad is not None:
            grad = whole(stores[parameter].whole(grad) if parameter in stores else grad)
            assert_close(grad.reshape(wanted.shape), wanted, rtol=5e-4, atol=5e-5, msg=f"{name}: {{}}".format)
