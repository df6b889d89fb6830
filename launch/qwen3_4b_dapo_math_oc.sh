#!/usr/bin/env bash
# Qwen3-4B on DAPO-Math, with FSDP's layout and a memory budget. Further arguments are passed on as settings.

EXP_NAME=${EXP_NAME:-qwen3_4b_base_dapo}
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

submit qwen3_4b_dapo_math \
    --fsdp_shard_degree 2 \
    --fsdp_num_replicas 1 \
    --activation_memory_budget 0.5 \
    --use_rho_correction true \
    "$@"
