#!/usr/bin/env bash
# Installs a real vLLM that runs without a GPU into the virtual environment given as the only argument.
#
# The official wheel has no CPU kernels, so they are compiled from the official source archive, once per
# machine. vLLM's makers do not support this build: it is for tests. With a GPU, install the `vllm` extra.
set -euo pipefail

version=0.32.0
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
python=$(cd "$venv" && pwd)/bin/python
pip_install() { "$python" -m pip install --quiet --constraint "$root/constraints-vllm.txt" "$@"; }

pip_install torch
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
build_id=$("$python" -c 'import sys, torch; print(f"torch{torch.__version__}-{sys.implementation.cache_tag}")')
cache=${XDG_CACHE_HOME:-$HOME/.cache}/open_rl/vllm-$version-$build_id
source_dir=$cache/vllm-$version
kernels=$cache/_C_AVX2.abi3.so

fetch_source() {
    pip_install cmake jinja2 ninja packaging regex setuptools==77.0.3 setuptools-rust setuptools-scm wheel
    VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version "$python" -m pip download --quiet --dest "$cache" \
        --no-deps --no-binary vllm --no-build-isolation "vllm==$version"
    tar -xf "$cache/vllm-$version.tar.gz" -C "$cache"
}

compile_kernels() (
    cd "$source_dir/csrc/cpu"
    "$python" generate_cpu_attn_dispatch.py
    # Without the oneDNN operators vLLM uses torch's linear layer, and oneDNN need not be built.
    sed -i '/^#if defined(__AVX512F__) || defined(__AVX2__) || *\\$/s/ || defined(__AVX2__)//' torch_bindings.cpp
    local units=(activation cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu layernorm mamba_cpu mla_decode
        pos_encoding sampling_kernels sgl-kernels/fla spec_decode_utils torch_bindings utils)
    local python_headers
    python_headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    local flags=(-std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c
        -DNDEBUG -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2 -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED
        -I .. -I "$python_headers" -isystem "$site/torch/include" -isystem "$site/torch/include/torch/csrc/api/include")
    # Reading torch's headers is most of each unit's work, so that is done once.
    echo '#include <torch/all.h>' > torch_headers.h
    g++ "${flags[@]}" -x c++-header torch_headers.h
    printf '%s\n' "${units[@]}" | xargs -P "$(nproc)" -I UNIT g++ "${flags[@]}" -include torch_headers.h -c UNIT.cpp -o UNIT.o
    rm torch_headers.h.gch
    g++ -shared -s -fopenmp -o "$kernels.partial" "${units[@]/%/.o}" \
        -L "$site/torch/lib" -Wl,-rpath,\$ORIGIN/../torch/lib -lc10 -ltorch -ltorch_cpu
    mv "$kernels.partial" "$kernels"
)

if [[ ! -f $kernels ]]; then
    echo "Compiling vLLM's CPU kernels into $cache. This takes a few minutes, once."
    mkdir -p "$cache"
    fetch_source
    compile_kernels
fi

pip_install numba==0.65.0 intel-openmp==2024.2.1 --requirement "$source_dir/requirements/common.txt" \
    --editable "${root}[server]" pytest peft
pip_install --no-deps "vllm==$version"
"$python" -m pip uninstall --quiet --yes triton
cp "$kernels" "$site/vllm/"
# On a processor with AVX-512, vLLM looks for its kernels under these names. With bfloat16 instructions, it would
# also call some that this build lacks.
for module in _C _C_AVX512; do
    echo "import torch; torch.cpu._is_avx512_bf16_supported = lambda: False; import vllm._C_AVX2" > "$site/vllm/$module.py"
done

# In this version, the slot mapping that stands in for Triton takes arguments that its caller no longer passes.
"$python" - "$site/vllm/utils/cpu_triton_utils.py" <<'PYTHON'
import pathlib
import sys

path = pathlib.Path(sys.argv[1])
text = path.read_text()
start, end = text.index("def _compute_slot_mapping_kernel_impl"), text.index("def _ensure_int64")
lines = [
    "        KV_CACHE_BLOCK_SIZE,\n" if line == "        block_size,\n" else line
    for line in text[start:end].splitlines(keepends=True)
    if not line.startswith("    block_size: int,") and "BLOCKS_PER_KV_BLOCK" not in line
]
path.write_text(text[:start] + "".join(lines) + text[end:])
PYTHON
