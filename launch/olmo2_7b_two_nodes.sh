#!/usr/bin/env bash
# OLMo 2 7B on two Beaker nodes. Further arguments are passed on as settings.

EXP_NAME=${EXP_NAME:-olmo2_7b_rlvr}
# shellcheck source=common.sh
source "$(dirname "$0")/common.sh"

submit olmo2_7b_rlvr "$@"
