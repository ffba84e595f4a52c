"""One step of TRL's GRPO, which generates on this sampler and replays its draws. See docs/rl.md."""

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig

from trt_sampler.integrations.trl import GRPOTrainer

name = "EleutherAI/pythia-14m"
tokenizer = AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>", padding_side="left")
model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")


def reward_length(completions, **kwargs):
    return [float(len(text)) for text in completions]


config = GRPOConfig(
    output_dir="grpo",
    top_p=0.95,
    generation_kwargs={"max_kept_ids": 512},  # this sampler's own settings go here
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=8,
    max_steps=1,
    logging_steps=1,
    save_strategy="no",
    use_cpu=True,
    bf16=False,
)
dataset = Dataset.from_dict({"prompt": ["Once upon a time"]})
trainer = GRPOTrainer(model, reward_length, config, dataset, processing_class=tokenizer)
trainer.train()

assert trainer.state.log_history[0]["trt_sampler/tokens"] > 0  # the sampler drew them
