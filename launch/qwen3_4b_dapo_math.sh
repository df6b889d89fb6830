#!/usr/bin/env bash
# Qwen3-4B on DAPO-Math, on one Beaker node. Further arguments are passed on as settings.

EXP_NAME=${EXP_NAME:-qwen3_4b_base_dapo}
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

submit qwen3_4b_dapo_math "$@"
