"""All that a `Transport` of your own is given and returns."""

from .comm.exchange import Exchange
from .dispatch.network import Network
from .dispatch.plan import Chunk
from .dispatch.results import ExpertResults
from .dispatch.transport import Batch, Delivery, Transfer, Transport

__all__ = ["Batch", "Chunk", "Delivery", "Exchange", "ExpertResults", "Network", "Transfer", "Transport"]
