"""Unpacks SGLang's unedited Python beside this interpreter's torch, to be run on a CPU.

    python -m tests.engines.sglang_environment FOLDER [RELEASE] && . FOLDER/env.sh

SGLang's wheel pins another torch and gigabytes of GPU libraries, so only its Python and what that imports are
unpacked. Of its models only GPT-2, Llama and its EAGLE head are switched on.
"""

import shlex
import shutil
import sys
from pathlib import Path

from tests.engines.wheels import not_installed, unpack
from trt_sampler.integrations.plug_in import SGLANG

PINNED = ["openai==2.8.0", "torchvision==0.28.0"]  # they hide an installed version; torchvision's is for torch 2.13
IF_ABSENT = """
aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 annotated-types==0.8.0 attrs==26.1.0 blake3==1.0.12 cffi==2.1.1
compressed-tensors==0.18.0 dill==0.4.1 distro==1.9.0 fastapi==0.116.1 frozenlist==1.8.0 gguf==0.19.0 httpcore==1.0.9
httpx==0.28.1 jiter==0.21.0 loguru==0.7.3 meteorjson==3.13.0 msgspec==0.23.0 multidict==7.3.0
partial-json-parser==0.2.1.1.post7 pillow==12.0.0 propcache==0.5.4 psutil==7.2.2 pybase64==1.5.4 pycparser==3.12
python-multipart==0.0.37 pyzmq==27.3.0 sentencepiece==0.2.1 setproctitle==1.3.8 sniffio==1.3.1 soundfile==0.13.1
starlette==0.47.3 uvicorn==0.58.0 uvloop==0.24.0 xxhash==4.1.0 yarl==1.25.1
"""
MODELS = {"gpt2", "llama", "llama_eagle"}  # importing the hundreds of others would slow every start
SETTINGS = """\
export PYTHONPATH={folder}${{PYTHONPATH:+:$PYTHONPATH}}
export SGLANG_USE_CPU_ENGINE=1 SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1
export SGLANG_DISABLED_MODEL_ARCHS={other_models}
export OMP_NUM_THREADS=1       # an engine is several processes, whose threads would spin on each other's cores
export TORCH_COMPILE_DISABLE=1 # compiling SGLang's small helpers takes longer than the tests do
export TRITON_INTERPRET=1
unset PYTHONDONTWRITEBYTECODE  # or each of an engine's processes would parse all of SGLang again
"""


def build(folder, release=SGLANG.releases[-1]):
    unpack([f"sglang=={release}"], folder, skip=["*.so", "*.md", "*/configs/*.json"], python="3.12")
    unpack(PINNED + not_installed(IF_ABSENT.split()), folder, skip=["*/tests/*", "torchvision*.so*"])
    # torchvision's compiled ops need a CUDA build of torch, and a text model calls none of them.
    for path in folder.glob("torchvision/_*_registrations.py"):
        path.write_text("")
    (folder / "sgl_kernel").mkdir(exist_ok=True)
    shutil.copyfile(Path(__file__).with_name("sglang_kernel_stand_in.py"), folder / "sgl_kernel" / "__init__.py")
    others = ",".join(sorted({path.stem for path in folder.glob("sglang/srt/models/*.py")} - MODELS))
    (folder / "env.sh").write_text(SETTINGS.format(folder=shlex.quote(str(folder)), other_models=others))


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve(), *sys.argv[2:])
