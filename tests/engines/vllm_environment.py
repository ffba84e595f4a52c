"""Unpacks vLLM's unedited Python beside this interpreter's torch, to be run on a CPU.

    python -m tests.engines.vllm_environment FOLDER [RELEASE] && . FOLDER/env.sh

vLLM's own wheel pins another torch, and its compiled kernels need a GPU. The scheduler, the GPU worker, its runner
and its sampler are the real ones here, with their Triton kernels interpreted.
"""

import shutil
import sys
from pathlib import Path

from tests.engines import wheels
from trt_sampler.integrations.plug_in import VLLM

REQUIRED = """
aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 annotated-types==0.8.0 anthropic==2.25.0 blake3==1.0.12
cachetools==8.0.5 cbor2==6.3.0 cloudpickle==3.1.3 compressed-tensors==0.20.1 docstring_parser==0.18.0 fastapi==0.136.3
frozenlist==1.8.0 httpcore==1.0.9 httpx==0.29.0 ijson==3.6.0 jmespath==1.1.0 lark==1.2.2 llguidance==1.7.6
llvmlite==0.47.0 loguru==0.8.0 meteorjson==3.13.0
model-hosting-container-standards==0.1.16 msgspec==0.23.0 multidict==7.3.0 numba==0.65.0
opentelemetry-api==1.46.2 orjson==3.13.0 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7 pillow==13.0.0
prometheus-fastapi-instrumentator==8.1.0 prometheus_client==0.27.0 propcache==0.5.4 protobuf==7.37.1 psutil==7.2.2
py-cpuinfo==9.0.0 pybase64==1.5.4 python-json-logger==4.2.0 python-multipart==0.0.37 pyzmq==27.3.0 sentencepiece==0.2.3
setproctitle==1.3.8 starlette==1.11.2 supervisor==4.3.0 tiktoken==0.14.0 uvicorn==0.58.0 uvloop==0.24.0
watchfiles==1.3.0 yarl==1.25.1
""".split()  # noqa: SIM905
# Required, but never imported for a text model on a CPU. Any other requirement of a release is unpacked too.
NOT_IMPORTED = """
PyNvVideoCodec depyf fastsafetensors humming-kernels instanttensor mcp mistral_common nvtx opencv-python-headless
opentelemetry-exporter-otlp opentelemetry-sdk opentelemetry-semantic-conventions-ai outlines_core quack-kernels tilelang
tokenspeed-mla torchaudio torchcodec torchvision
""".split()  # noqa: SIM905
SETTINGS = """\
export PYTHONPATH='{folder}'${{PYTHONPATH:+:$PYTHONPATH}}
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1
unset PYTHONDONTWRITEBYTECODE  # or each of an engine's processes would parse all of vLLM again
"""


def build(folder, release=VLLM.releases[-1]):
    wheels.unpack(
        [f"vllm=={release}"],
        folder,
        keep=["vllm/*.py", "*.dist-info/*"],
        skip=["vllm/third_party/deep_gemm/*", "vllm/third_party/fmha_sm100/*"],
    )
    wheels.unpack(wheels.not_installed(REQUIRED), folder, skip=["*.a"])
    wheels.unpack(wheels.still_required("vllm", folder, NOT_IMPORTED), folder)
    for compiled in ("_C_stable_libtorch", "vllm_flash_attn/_vllm_fa2_C"):  # imported, and never called on a CPU
        (folder / f"vllm/{compiled}.py").touch()
    shutil.copy(Path(__file__).with_name("vllm_on_cpu.py"), folder)
    wheels.add_entry_points(folder, "vllm_on_cpu", {"vllm.general_plugins": {"vllm_on_cpu": "vllm_on_cpu:install"}})
    wheels.add_plug_in(folder)
    (folder / "env.sh").write_text(SETTINGS.format(folder=folder))


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), *sys.argv[2:])
