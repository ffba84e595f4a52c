"""Tokens a second of a whole decode loop in a CUDA graph, with this sampler and with each peer.

The model is a small transformer with random weights and a static KV cache. Each step's tokens feed the next.
Peers are shown by their best route, and are spared the update of their penalty counts. Writes decode.md.
"""

import sys
import time

import torch
from torch.nn import functional

from tests.benchmarks import peers
from tests.benchmarks.grid import MAIN_VOCAB
from tests.benchmarks.options import make_parser, parse
from tests.benchmarks.ours import Subject, require_running
from tests.benchmarks.report import table
from tests.benchmarks.results import hardware
from tests.benchmarks.rows import Inputs, Rows
from tests.benchmarks.timing import Timer, describe
from tests.benchmarks.workloads import WORKLOADS

HEAD_SIZE = 64
CONTEXT = 128
STEPS_IN_GRAPH = 4
LOGIT_DEVIATION = 4.0  # leaves a few likely tokens a row, as a trained model does
COLUMNS = ("no sampler", "trt_sampler", "torch", "flashinfer", "cake", "vllm", "tokenspeed")


class Transformer:
    """Decodes one token for each of up to `batch` sequences, all at the same position."""

    def __init__(self, vocab, width, layers, batch, device):
        rng = torch.Generator(device).manual_seed(0)
        like = {"device": device, "dtype": torch.bfloat16}

        def weights(rows, columns, scale):
            return torch.randn(rows, columns, generator=rng, **like) * scale

        shapes = ((3 * width, width), (width, width), (4 * width, width), (width, 4 * width))
        self._embedding = weights(vocab, width, 1)
        self._head = weights(vocab, width, LOGIT_DEVIATION / width**0.5)
        self._layers = [[weights(*shape, shape[1] ** -0.5) for shape in shapes] for _ in range(layers)]
        self._cache = torch.zeros(layers, 2, batch, width // HEAD_SIZE, CONTEXT, HEAD_SIZE, **like)
        self._places = torch.arange(CONTEXT, device=device)
        self.position = self._places.new_zeros(1)

    def step(self, tokens, logits):
        """Writes `logits`, and moves on one position."""
        x, batch = self._embedding[tokens], len(tokens)
        visible = (self._places <= self.position).view(1, 1, 1, -1)
        for (qkv, out, up, down), (keys, values) in zip(self._layers, self._cache[:, :, :batch], strict=True):
            q, k, v = functional.linear(_normed(x), qkv).view(batch, 3, -1, 1, HEAD_SIZE).unbind(1)
            keys.index_copy_(2, self.position, k)
            values.index_copy_(2, self.position, v)
            attended = functional.scaled_dot_product_attention(q, keys, values, visible)
            x = x.addmm(attended.reshape(batch, -1), out.T)
            x = x.addmm(functional.gelu(functional.linear(_normed(x), up)), down.T)
        torch.mm(_normed(x), self._head.T, out=logits)
        self.position += 1


def _normed(x):
    return functional.rms_norm(x, x.shape[-1:])


def tokens_per_second(model, subject, rows, batch, timer):
    """By the name of the sampler."""
    inputs = Inputs(rows.logits("real", batch))
    tokens = torch.zeros(batch, dtype=torch.int64, device=rows.device)
    step, out = subject.prepare(inputs)

    def ours():
        step()
        return out.new_tokens

    def reset():
        subject.reset()
        model.position.zero_()
        torch.arange(batch, out=tokens)

    def loop(sample):
        model.step(tokens, inputs.logits)
        drawn = sample()
        tokens.copy_(drawn[0] if isinstance(drawn, tuple) else drawn)

    fixed = torch.zeros_like(out.new_tokens)  # copied like any sampler's tokens, so that only sampling differs
    samplers = {"no sampler": lambda: fixed, "trt_sampler": ours}
    rates = {}
    for name, sample in (samplers | peers.routes(subject.workload, inputs, rows.histories())).items():
        try:
            reset()
            microseconds = timer.microseconds(lambda sample=sample: loop(sample), "graph", reset, STEPS_IN_GRAPH)
            if sample is ours:
                require_running(out)
        except Exception as error:
            print(f"{name} failed at batch {batch}: {describe(error)}")
            timer.release()
        else:
            column = name if name in samplers else peers.family(name)
            rates[column] = max(rates.get(column, 0), batch / microseconds * 1e6)
    return rates


def main(argv):
    parser = make_parser(__doc__)
    single = [name for name, workload in WORKLOADS.items() if workload.nodes == workload.width == 1]
    parser.add_argument("--workloads", nargs="+", choices=single, default=["top-k-50", "penalties"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32, 256])
    parser.add_argument("--vocab", type=int, default=MAIN_VOCAB)
    parser.add_argument("--width", type=int, default=1024, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--layers", type=int, default=8)
    options = parse(parser, argv)
    start, timer, largest = time.monotonic(), Timer(options.device), max(options.batches)
    rows = Rows(None, options.vocab, options.device)
    model = Transformer(options.vocab, options.width, options.layers, largest, options.device)
    title = (
        f"Tokens a second. {options.layers} layers of width {options.width}, vocabulary {options.vocab:,}, "
        f"context {CONTEXT}, bf16. {hardware(options.device)}"
    )
    lines, failed, text = [], False, title
    for name in options.workloads:
        subject = Subject(WORKLOADS[name], rows, largest)
        for batch in options.batches:
            if time.monotonic() - start > options.budget:
                break
            rates = tokens_per_second(model, subject, rows, batch, timer)
            failed |= "trt_sampler" not in rates
            lines.append([subject.workload.title, batch, *(f"{rates[c]:,.0f}" if c in rates else "" for c in COLUMNS)])
            text = f"{title}\n\n{table(['workload', 'batch', *COLUMNS], lines)}\n"
            (options.out / "decode.md").write_text(text)
    print(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
