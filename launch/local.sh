#!/usr/bin/env bash
# Trains here; with DRY_RUN=1, prints the plan. Further arguments are passed on as settings.

EXP_NAME=${EXP_NAME:-quickstart}
RUN_NAME=${RUN_NAME:-$EXP_NAME}
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

action=train
[[ ${DRY_RUN:-0} == 0 ]] || action=check
open_rl "$action" "${CONFIG:-quickstart}" \
    --exp_name "$EXP_NAME" \
    --run_name "$RUN_NAME" \
    --output_dir "${OUTPUT_ROOT:-runs}/$RUN_NAME" \
    "$@"
