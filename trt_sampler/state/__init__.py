"""Per-slot device state. Each feature's file turns its settings into part of a slot's record."""

from trt_sampler.state.table import NoFreeSlots, SlotTable

__all__ = ["NoFreeSlots", "SlotTable"]
