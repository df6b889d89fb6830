# The image for Beaker jobs. CUDA comes with torch's and vLLM's wheels, and the driver with the host.
FROM python:3.12-bookworm

# InfiniBand, for NCCL between nodes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /open_rl
RUN pip install --no-cache-dir vllm==0.32.0
COPY . .
RUN pip install --no-cache-dir '.[vllm,beaker,wandb,tensorboard]'

ENV VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 WANDB_ERROR_REPORTING=false PYTHONUNBUFFERED=1
CMD ["open-rl", "--help"]
