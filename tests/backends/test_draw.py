"""Greedy rows and every filter, on every kind of row."""

import pytest
import torch

from tests.backends.twins import ONE_BATCH, SPLIT_VOCAB, Twins, slots_of
from tests.cases import DTYPES, PATTERNS, make_logits
from tests.support import MODEL, add, make_sampler, step
from trt_sampler import StepInputs

PROCESSED = {"logprobs": 3, "logprobs_mode": "processed", "return_kept_ids": True, "return_entropy": True}


def filters(vocab):
    return [
        {},
        {"temperature": 1.0},
        {"temperature": 0.3},
        {"temperature": 30.0},
        {"min_p": 0.05},
        {"min_p": 1e-6, "temperature": 1.5},
        *({"top_k": k} for k in (2, 50, 300, 1000, 1500, 3000, max(vocab - 1, 1))),
        *({"top_p": p} for p in (0.01, 0.5, 0.9, 0.999)),
        {"top_k": 50, "top_p": 0.95, "temperature": 0.8},
        {"top_k": 1000, "top_p": 0.7, "min_p": 0.01},
        {"top_k": 3000, "top_p": 0.9, "temperature": 2.0},
        {"top_p": 0.8, "min_p": 0.002, "temperature": 1.2},
    ]


def check_filters(logits, device, extras, steps=1):
    vocab = logits.shape[1]
    twins = Twins(vocab, device)
    for settings in filters(vocab):
        twins.add(settings | extras)
    rows = torch.arange(len(twins.requests))
    for shift in range(steps):
        twins.step(logits[(rows + shift) % len(logits)])


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab", [1000, 50_257])
def test_tokens(kernel_device, vocab, dtype, pattern):
    check_filters(make_logits(pattern, 5, vocab, dtype), kernel_device, {}, steps=2)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("vocab", "dtype"), [(1000, torch.float16), (50_257, torch.float32)], ids=str)
def test_kept_sets(kernel_device, vocab, dtype, pattern):
    check_filters(make_logits(pattern, 5, vocab, dtype, seed=1), kernel_device, PROCESSED)


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("extras", [{}, PROCESSED], ids=["tokens", "kept"])
def test_serving_vocabulary(kernel_device, extras, pattern):
    check_filters(make_logits(pattern, 5, 128_256, torch.bfloat16, seed=2), kernel_device, extras)


@pytest.mark.parametrize("pattern", ["real", "flat", "signed_zeros", "one_allowed"])
@pytest.mark.parametrize(("vocab", "dtype"), list(zip([1, 7, 33], DTYPES, strict=True)), ids=str)
def test_tiny_vocabularies(kernel_device, vocab, dtype, pattern):
    check_filters(make_logits(pattern, 5, vocab, dtype), kernel_device, PROCESSED, steps=3)


@pytest.mark.parametrize(
    ("vocab", "dtype", "pattern"),
    [
        (248_320, torch.bfloat16, "real"),
        (248_320, torch.float32, "narrow"),
        (248_320, torch.float16, "clustered"),
        (2**20, torch.bfloat16, "real"),
        (2**20, torch.float32, "tied"),
    ],
    ids=str,
)
def test_large_vocabularies(kernel_device, vocab, dtype, pattern):
    check_filters(make_logits(pattern, 3, vocab, dtype), kernel_device, {})


@pytest.mark.parametrize("pattern", ["real", "narrow", "tied", "mostly_banned", "signed_zeros"])
@pytest.mark.parametrize("mode", ["raw", "tempered"])
def test_logprobs_ranks_and_entropy(kernel_device, mode, pattern):
    extras = {"logprobs": 20, "logprobs_mode": mode, "logprob_token_ids": [0, 50_256], "return_entropy": True}
    check_filters(make_logits(pattern, 5, 50_257, torch.bfloat16, seed=3), kernel_device, extras)


@pytest.mark.parametrize("pattern", ["real", "tied"])
def test_the_longest_lists(kernel_device, pattern):
    twins = Twins(20_011, kernel_device, max_logprobs=2048, max_kept_ids=2048)
    for mode in ("raw", "processed"):
        for settings in ({}, {"top_k": 50}, {"top_k": 2048}, {"top_k": 2049}, {"temperature": 1.0}):
            twins.add(settings | {"logprobs": 2048, "logprobs_mode": mode, "return_kept_ids": True})
    twins.step(make_logits(pattern, 10, 20_011, torch.bfloat16))


@pytest.mark.parametrize("pattern", ["flat", "narrow", "tied", "negative"])
@pytest.mark.parametrize(
    ("vocab", "dtype"), [(66_008, torch.bfloat16), (SPLIT_VOCAB, torch.bfloat16), (40_000, torch.float32)], ids=str
)
def test_many_races_on_wide_rows(kernel_device, vocab, dtype, pattern):
    """Only some draws need a second round, or are dropped by top-p, so each setting gets many seeds."""
    twins = Twins(vocab, kernel_device, ONE_BATCH, max_num_sequences=250)
    for settings in ({}, {"top_p": 0.9}, {"top_p": 0.4}, {"top_p": 0.8, "min_p": 0.2}, {"top_p": 0.8, "min_tokens": 2}):
        twins.add(settings | {"temperature": 1.5, "n": 50, "end_id": 7})
    twins.step(make_logits(pattern, 250, vocab, dtype))


@pytest.mark.parametrize("top_k", [129, 256, 700, 2048])
def test_lists_full_of_ties_that_bf16_cannot_hold(kernel_device, top_k):
    twins = Twins(20_011, kernel_device, max_kept_ids=2048)
    for _ in range(2):
        twins.add({"top_k": top_k, "return_kept_ids": True})
    twins.step(torch.cat([make_logits(pattern, 1, 20_011) for pattern in ("flat", "tied")]) / 7)


@pytest.mark.parametrize(("vocab", "top_p", "count"), [(1000, 0.3, 300), (2**17, 0.5, 2**16), (8000, 0.75, 6000)])
def test_top_p_cuts_a_flat_row_exactly(device, vocab, top_p, count):
    sampler = make_sampler(vocab, device)
    request = add(sampler, top_p=top_p, return_kept_ids=True)
    step(sampler, [request], make_logits("flat", 1, vocab, torch.bfloat16))
    (kept,) = request.outputs[0].kept_sets
    assert (kept.count, kept.ids, kept.overflow) == (count, list(range(256)), True)


@pytest.mark.model
def test_real_logits(kernel_device):
    transformers = pytest.importorskip("transformers")
    text = "The river rose all night, and by morning 1, 2, 3, 4, 5 of the town's bridges were under water."
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float()(ids).logits[0]
    for dtype in DTYPES:
        check_filters(logits.to(dtype), kernel_device, {"logprobs": 5}, steps=3)


def test_every_batch_size(kernel_device):
    """The slots are put back before each size, so that one run of the reference serves all."""
    vocab, size = SPLIT_VOCAB, 1024
    logits = torch.cat([make_logits(name, 32, vocab, torch.bfloat16) for name in ("real", "tied")]).repeat(16, 1)
    mix = filters(vocab)

    def admit(device):
        sampler = make_sampler(vocab, device, max_num_sequences=size)
        return sampler, slots_of(sampler, [add(sampler, seed=row, **mix[row % len(mix)]) for row in range(size)])

    def tokens(sampler, slots, logits):
        out = sampler.make_outputs(len(slots), scores=False)
        sampler.step(StepInputs(logits=logits, slots=slots), out)
        return out.new_tokens.cpu()

    expected = tokens(*admit("cpu"), logits)
    sampler, slots = admit(kernel_device)
    logits, records = logits.to(sampler.device), sampler.core.table.records
    fresh, wrong = records.clone(), {}
    for batch in range(1, size + 1) if logits.is_cuda else (1, 33):
        records.copy_(fresh)
        rows = (tokens(sampler, slots[:batch], logits[:batch]) != expected[:batch]).nonzero()[:, 0].tolist()
        if rows:
            wrong[batch] = [(row, mix[row % len(mix)]) for row in rows[:2]]
    assert not wrong, f"{len(wrong)} batch sizes differ: {list(wrong.items())[:: len(wrong) // 8 + 1]}"
