# The image for Beaker jobs. CUDA 13 comes with torch's and vLLM's wheels. The host needs driver 580 or newer.
FROM python:3.12.11-bookworm

# InfiniBand, for NCCL between nodes, and libseccomp, for the sandbox.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 libseccomp2 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /open_rl
COPY requirements-image.txt .
RUN pip install --no-cache-dir --no-deps --requirement requirements-image.txt
COPY . .
RUN pip install --no-cache-dir --no-deps --no-build-isolation .

ENV VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_ERROR_REPORTING=false PYTHONUNBUFFERED=1
CMD ["open-rl", "--help"]
