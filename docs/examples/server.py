"""From the body of an OpenAI chat request to streamed chunks. docs/server.md explains it."""

import time
import uuid
from collections import deque

import torch
from openai.types.chat import ChatCompletionChunk

from trt_sampler import FinishReason, Request, TorchSampler
from trt_sampler.executor import end_ids, load_model, load_tokenizer
from trt_sampler.integrations.openai_api import chat_logprobs, check_served, finish_reason
from trt_sampler.integrations.params import from_openai
from trt_sampler.integrations.xgrammar import SchemaCompiler
from trt_sampler.text import Detokenizer, StructuredAnswer, Vocabulary, build_bitmask, string_bans

name, device = "EleutherAI/pythia-14m", "cuda" if torch.cuda.is_available() else "cpu"
model, tokenizer = load_model(name, device), load_tokenizer(name)
tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"  # it has none
vocabulary = Vocabulary(tokenizer, model.config.vocab_size)
schemas = SchemaCompiler(vocabulary)
args = TorchSampler.Args(vocab_size=model.config.vocab_size, max_num_sequences=4, max_seq_len=256, device=device)
sampler = TorchSampler(args)


@torch.inference_mode()
def forward(sequences):  # stands in for your engine, which has a KV cache and runs them as one batch
    return vocabulary.ban_unused(torch.stack([model(ids[None]).logits[0, -1] for ids in sequences]))


class Chat:
    def __init__(self, body):
        """Raises ValueError, which is the client's fault: answer it with status 400."""
        check_served(body)
        params = from_openai(body, end_id=end_ids(model, tokenizer), ignore=("stop", "response_format"))
        if params.use_beam_search or params.picks_best or params.n > args.max_num_sequences:
            raise ValueError(f"this server streams up to {args.max_num_sequences} samples, and ranks none")
        if params.prompt_logprobs is not None or params.logprob_token_ids:
            raise ValueError("this server reports no prompt_logprobs or logprob_token_ids")
        self.request = Request(vocabulary.encode(body.get("messages"), limit=args.max_seq_len), params)
        stop, form = body.get("stop") or (), body.get("response_format")
        self.detokenizer = Detokenizer(self.request, vocabulary, stop=stop)
        self.structured = []
        if form not in (None, {"type": "text"}):
            self.structured = [StructuredAnswer(schemas.constraint(form, params.end_ids), self.request, vocabulary)]
        self.constraints = [*self.structured, *string_bans(vocabulary, stop, (), params.min_tokens).values()]
        self.head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": name}
        self.begun = set()

    def chunk(self, delta):
        if delta.finish_reason is FinishReason.ERROR:
            return {"error": {"type": "server_error", "message": self.request.error}}
        for answer in self.structured if delta.finish_reason else ():
            if fault := answer.fault(self.detokenizer.completions()[delta.index]):
                return {"error": {"type": "server_error", "message": fault}}
        role = {} if delta.index in self.begun else {"role": "assistant"}
        self.begun.add(delta.index)
        choice = {
            "index": delta.index,
            "delta": {**role, "content": delta.text},
            "finish_reason": finish_reason(delta),
            "logprobs": chat_logprobs(vocabulary, delta, self.request.params.logprobs),
        }
        return {**self.head, "object": "chat.completion.chunk", "choices": [choice]}


def serve(waiting):
    """Yields a chat and its next chunk. More chats may join the deque `waiting` between any two."""
    running, sequences, row_of, state = [], [], {}, None
    while waiting or running:
        while waiting and waiting[0].request.params.num_slots <= sampler.num_free_slots:
            chat = waiting.popleft()
            try:
                sampler.add_request(chat.request)
            except ValueError as error:  # such as a prompt that is too long
                yield chat, {"error": {"type": "invalid_request_error", "message": str(error)}}
                continue
            running.append(chat)
            row_of |= {(chat, index): len(sequences) for index in chat.request.live_samples}  # one prefill for all
            sequences.append(torch.tensor(chat.request.prompt_ids).to(device, non_blocking=True))
        if not running:
            continue
        logits = forward(sequences)

        if state is not None:  # the host reads the last step while the GPU runs that forward pass
            sampler.update_requests(state)
        for chat in running:
            for index in chat.detokenizer.update():
                sampler.stop(chat.request, index)
            for delta in chat.detokenizer.deltas():
                yield chat, chat.chunk(delta)
        running = [chat for chat in running if not chat.request.finished]

        samples = [(chat, index) for chat in running for index in chat.request.live_samples]
        rows = [row_of[sample] for sample in samples]  # the row of a sample that has just ended is left unread
        rules = [([], [])] * len(sequences)
        for row, (chat, index) in zip(rows, samples, strict=True):
            if chat.constraints:
                rules[row] = chat.constraints, chat.request.outputs[index].token_ids
        bitmask = build_bitmask(rules, args.vocab_size)
        state = sampler.sample_async([chat.request for chat in running], logits, logits_rows=rows, bitmask=bitmask)
        sequences = [
            torch.cat([sequences[row], token[None]]) for row, token in zip(rows, state.new_tokens, strict=True)
        ]
        row_of = {sample: row for row, sample in enumerate(samples)}
    sampler.drain()


if __name__ == "__main__":
    # Three chats ask for six slots of the four, so the last one joins the batch while the others run.
    hello = {"messages": [{"role": "user", "content": "Say hello."}], "seed": 1, "max_tokens": 16}
    mood = {"type": "object", "properties": {"happy": {"type": "boolean"}}, "required": ["happy"]}
    chats = [
        Chat({**hello, "response_format": {"type": "json_schema", "json_schema": {"name": "mood", "schema": mood}}}),
        Chat({**hello, "n": 3, "stop": [".", " the"], "logprobs": True, "top_logprobs": 2}),
        Chat({**hello, "n": 2, "top_p": 0.9}),
    ]
    texts = {}
    for chat, chunk in serve(deque(chats)):
        (choice,) = ChatCompletionChunk.model_validate(chunk, strict=True).choices
        key = chats.index(chat), choice.index
        texts[key] = texts.get(key, "") + choice.delta.content
    print(texts)
    assert texts[0, 0] in ('{"happy": true}', '{"happy": false}')
