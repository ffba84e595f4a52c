"""Each slot's record on the device: writing it, and the room that it needs."""

from trt_sampler.state.table import NoFreeSlots, SlotTable

__all__ = ["NoFreeSlots", "SlotTable"]
