# The image for Beaker jobs. The host needs driver 580 or newer.
# CUDA's libraries come with torch's and vLLM's wheels. The base is for nvcc, without which vLLM turns FlashInfer off.
FROM nvidia/cuda:13.0.3-devel-ubuntu24.04

# Python 3.12 with its headers, for Triton; InfiniBand, for NCCL between nodes; and libseccomp, for the sandbox.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3.12-dev python3.12-venv git \
        ibverbs-providers libibverbs1 libseccomp2 \
    && rm -rf /var/lib/apt/lists/* \
    && python3.12 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH CUDA_HOME=/usr/local/cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Only the driver, so that the base's own CUDA libraries never replace the wheels'.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64

WORKDIR /open_rl
COPY requirements-image.txt .
RUN pip install --no-cache-dir --no-deps --requirement requirements-image.txt
COPY . .
RUN pip install --no-cache-dir --no-deps --no-build-isolation .

ENV VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_ERROR_REPORTING=false PYTHONUNBUFFERED=1
ENTRYPOINT []
CMD ["open-rl", "--help"]
