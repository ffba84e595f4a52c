"""The speculation benchmark's parts that need no engine: the fit of the drafter's scale, the launches, and memory."""

import torch

from trt_sampler.common.bitmask import bitmask_width
from trt_sampler.engine import ChainDrafts, EngineSampler, EngineState

SCALES = [2 ** (step / 4) for step in range(-8, 9)]
TRAINING_BATCH = 32


class Drafting:
    """An engine that replays the recording. Each of its steps is that of new requests, in the first slots.

    every_group: bind all that the vLLM plug-in binds for its graphs, though the requests use none of it.
    """

    def __init__(self, replays, settings, size, drafts, seed=0, every_group=False):
        self.target, self.drafter = replays
        self.drafts, self.device, vocab_size = drafts, self.target.rows.device, self.target.rows.shape[1]
        options = {"max_slots": size, "max_drafts": drafts, "max_seq_len": 64 if every_group else None}
        self.sampler = EngineSampler(vocab_size=vocab_size, device=self.device, **options)

        def zeros(*width):
            return torch.zeros(size, *width, dtype=torch.int32, device=self.device)

        state = {name: zeros() + (value if name == "top_k" else float(value)) for name, value in settings.items()}
        state["seeds"] = torch.arange(size, device=self.device) + (seed << 32)
        if "presence_penalty" in settings or every_group:
            state |= {"output_counts": zeros(vocab_size), "prompt_bitmask": zeros(bitmask_width(vocab_size))}
        if "presence_penalty" in settings:  # as after 128 tokens of the answers
            state["output_counts"][:, self.target.rows[:128].argmax(1)] = 1
        self.state = EngineState(**state)
        self.binding = self.draft_binding = self.sampler.bind(self.state)
        if every_group:
            counts = ("must_repeat", "num_biases", "num_allowed", "num_early_ids", "min_lengths", "num_bad_words")
            lists = ("bias_ids", "allowed_ids", "early_ids", "bad_tokens", "bad_offsets", "tokens")
            state |= {name: zeros() for name in counts} | {name: zeros(64) for name in lists}
            state |= {"min_p": zeros().float(), "biases": zeros(64).float()}
            self.draft_binding = self.sampler.bind(EngineState(**state), self.sampler.make_extras())

    def draft(self, logits, depth, lengths):
        return self.sampler.draft(self.draft_binding, logits, depth=depth, lengths=lengths)

    def prepare(self, places, factor=1.0, greedy=False):
        """Draws the drafts, from the drafter's logits times `factor`. Returns the call that verifies them."""
        self.state.seeds.add_(len(self.state.seeds))
        lengths, inputs = torch.ones_like(places), [torch.zeros_like(places)]
        for depth in range(self.drafts):
            logits = self.drafter.at(places + depth)
            logits = logits if factor == 1 else logits.float().mul_(factor)
            inputs.append(logits.argmax(1) if greedy else self.draft(logits, depth, lengths + depth))
        width, lengths = 1 + self.drafts, lengths + self.drafts
        first_rows = torch.arange(len(places) + 1, dtype=torch.int32, device=self.device) * width
        chains = ChainDrafts(first_rows=first_rows, input_ids=torch.stack(inputs, 1).flatten().int())
        logits = self.target.at((places[:, None] + torch.arange(width, device=self.device)).flatten())
        return lambda: self.sampler.step(self.binding, logits, lengths=lengths, drafts=chains)

    def tokens_a_step(self, places, factor=1.0, greedy=False):
        return self.prepare(places, factor, greedy)().counts.double().mean().item()


def fit(replays, settings, factor, *, drafts, entries, training, trials, scales=SCALES):
    """Tokens a step when the drafter's logits are multiplied by `factor`.

    Each figure is of one step of so many entries, whose drafts are all drawn before any is verified. So a fit does not
    move while it is measured, and a new sampler, whose scale is 1, serves for a fixed scale.
    """
    device, length = replays[0].rows.device, len(replays[0])
    places = torch.arange(entries, device=device) * length // entries

    def new(seed=0):
        return Drafting(replays, settings, entries, drafts, seed)

    def fitted(seed):
        engine, batch, rng = new(seed), min(TRAINING_BATCH, entries), torch.Generator().manual_seed(seed)
        for _ in range(training // (batch * drafts)):
            engine.prepare(torch.randint(length, (batch,), generator=rng).to(device), factor)()
        return engine.tokens_a_step(places, factor)

    return {
        "fitted": [fitted(seed) for seed in range(trials)],
        "fixed": {scale: new().tokens_a_step(places, factor * scale) for scale in scales},
        "greedy": new().tokens_a_step(places, greedy=True),
    }


def launches(replays, settings, batch, drafts, timer):
    """Microseconds in a graph: of the first and the last draft, of their verification, and of that of greedy drafts."""
    engine = Drafting(replays, settings, batch, drafts, every_group=True)
    places = torch.arange(batch, device=engine.device) * len(engine.target) // batch
    logits, first = engine.drafter.at(places), torch.ones_like(places)
    last = first + drafts - 1
    return {
        "first draft": timer.microseconds(lambda: engine.draft(logits, 0, first)),
        "last draft": timer.microseconds(lambda: engine.draft(logits, drafts - 1, last)),
        "torch's argmax": timer.microseconds(lambda: logits.argmax(1)),
        "verify": timer.microseconds(engine.prepare(places)),
        "verify greedy drafts": timer.microseconds(engine.prepare(places, greedy=True)),
    }


def draft_bytes(vocab_size, slots, drafts):
    """All that a sampler holds on the GPU for drawing and remembering drafts, beyond one that only steps."""

    def held(max_drafts):
        state = EngineState(seeds=torch.arange(slots, device="cuda"))
        logits, lengths = torch.randn(slots, vocab_size, device="cuda"), torch.ones_like(state.seeds)
        before = torch.cuda.memory_allocated()
        sampler = EngineSampler(vocab_size=vocab_size, max_slots=slots, max_drafts=max_drafts)
        binding = sampler.bind(state)
        for depth in range(max_drafts):
            sampler.draft(binding, logits, depth=depth, lengths=lengths + depth)
        sampler.step(binding, logits, lengths=lengths)
        return torch.cuda.memory_allocated() - before

    return held(drafts) - held(0)
