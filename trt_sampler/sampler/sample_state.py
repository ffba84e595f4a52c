"""What a caller holds of a step in flight."""

from torch import Tensor

from trt_sampler.sampler.pending_step import PendingStep
from trt_sampler.step import StepOutputs


class SampleState:
    """What `sample_async` returns. Its tensors are on the device, and later steps do not overwrite them.

    new_tokens: int32, the input token of each sequence's or beam's next row, in the order of the requests.
                After drafts, the last token emitted. Always a valid id.
    parents:    int32, like `new_tokens`: for a beam, which of its request's rows it continues (-1 if dead).
    outputs:    everything else, with one entry for each of `slots`.

    `internals` is for the sampler, and is no part of the API.
    """

    def __init__(self, step: PendingStep, outputs: StepOutputs) -> None:
        self.internals, self.outputs = step, outputs
        self.new_tokens = self._by_next_row(outputs.new_tokens)

    @property
    def slots(self) -> list[int]:
        return self.internals.batch.host_slots.tolist()

    @property
    def parents(self) -> Tensor:
        return self._by_next_row(self.outputs.parents)

    def _by_next_row(self, values: Tensor) -> Tensor:
        entries = self.internals.batch.token_entries
        return values if entries is None else values.index_select(0, entries)
