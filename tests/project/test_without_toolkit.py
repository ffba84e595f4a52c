"""The command and `custom_generate` launch none of FlashInfer's kernels, so they must not build any."""

import pytest
import torch

from tests.integrations.generating import PROMPTS, small_model
from tests.support import MODEL, make_sampler
from trt_sampler import cli, sampling_utils
from trt_sampler.integrations.transformers import generate


@pytest.fixture
def no_toolkit(mocker):
    """On the CPU there is nothing to build, so the warm-up that would build on a GPU fails as well."""
    sampling_utils.require_flashinfer()
    error = RuntimeError("Could not find nvcc and default cuda_home='/usr/local/cuda' doesn't exist")
    mocker.patch("flashinfer.sampling.get_sampling_module", side_effect=error)
    mocker.patch("trt_sampler.sampling_utils.warm_up_flashinfer", side_effect=error)


pytestmark = pytest.mark.usefixtures("no_toolkit")


@pytest.mark.model
@pytest.mark.parametrize("more", [[], ["--draft-model", MODEL]], ids=["plain", "drafted"])
def test_the_readmes_command_answers(device, more, capsys):
    flags = ["--temperature", "0.8", "--top-k", "50", "--top-p", "0.95", "--seed", "1", "--max-tokens", "4", *more]
    assert cli.main(["generate", "Why is the sky blue?", "--model", MODEL, "--device", device, *flags]) == 0
    assert capsys.readouterr().out.strip()


def test_custom_generate_answers(device):
    model = small_model(device, vocab_size=43)  # a size for which no other test has left a sampler to reuse
    prompt, settings = torch.tensor(PROMPTS[:1], device=device), {"min_new_tokens": 3, "max_new_tokens": 3}
    tokens = model.generate(prompt, do_sample=True, top_k=5, top_p=0.9, custom_generate=generate, **settings)
    assert tokens.shape == (1, len(PROMPTS[0]) + 3)


def test_a_sampler_of_the_callers_own_still_says_at_once_that_the_kernels_do_not_build(device):
    with pytest.raises(RuntimeError, match="nvcc"):
        make_sampler(8, device)
