#!/usr/bin/env bash
# SmolLM2 on GSM8K, with the learner and vLLM on one Beaker GPU. Further arguments are passed on as settings.

EXP_NAME=${EXP_NAME:-smollm2_gsm8k}
NUM_GPUS=${NUM_GPUS:-1}
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

submit smollm2_gsm8k --vllm_num_engines 1 --single_gpu_mode "$@"
