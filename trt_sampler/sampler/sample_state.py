"""What a caller holds of a step in flight."""

from torch import Tensor

from trt_sampler.backends import Mailbox
from trt_sampler.sampler.batch import Batch
from trt_sampler.sampler.pending_step import PendingStep
from trt_sampler.step import StepOutputs
from trt_sampler.step.output_buffer import OutputBuffer


class SampleState:
    """What `sample_async` returns. Its tensors are on the device, and later steps do not overwrite them.

    new_tokens: int32, the input token of each sequence's or beam's next row, in the order of the requests.
                After drafts, the last token emitted. Always a valid id.
    parents:    int32, like `new_tokens`: for a beam, which of its request's rows it continues (-1 if dead).
    outputs:    everything else, with one entry for each of `slots`.

    `internals` is for the sampler, and is no part of the API.
    """

    def __init__(
        self,
        plan: Batch,
        outputs: StepOutputs,
        buffer: OutputBuffer,
        mailbox: Mailbox,
        failures: dict[int, str],
    ) -> None:
        self.outputs = outputs
        self.internals = PendingStep(plan, buffer, mailbox, failures)
        self.new_tokens = outputs.new_tokens if plan.token_entries is None else self._by_next_row(outputs.new_tokens)

    @property
    def slots(self) -> list[int]:
        return self.internals.batch.host_slots.tolist()

    @property
    def parents(self) -> Tensor:
        return self._by_next_row(self.outputs.parents)

    def _by_next_row(self, values: Tensor) -> Tensor:
        entries = self.internals.batch.token_entries
        return values if entries is None else values.index_select(0, entries)
