# shellcheck shell=bash
# What the launch scripts share. A script sets EXP_NAME, sources this, and calls `submit` or `open_rl`.
# docs/reference/launch.md lists the variables.

set -euo pipefail

repository=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
RUN_NAME=${RUN_NAME:-${EXP_NAME}_$(date +%Y%m%d_%H%M%S)}

open_rl() {
    local command=("$repository/.venv/bin/open-rl")
    if command -v open-rl > /dev/null; then
        command=(open-rl)
    elif [[ ! -x ${command[0]} ]]; then
        command=(python3 -m open_rl)
    fi
    exec "${command[@]}" "$@"
}

# submit RECIPE [SETTING ...]
submit() {
    case ${BACKEND:-beaker} in
        beaker) submit_to_beaker "$@" ;;
        slurm) submit_to_slurm "$@" ;;
        *) echo "BACKEND is $BACKEND. Set it to beaker or slurm." >&2 && exit 2 ;;
    esac
}

submit_to_slurm() {
    local recipe=$1 output_root=${OUTPUT_ROOT:-$PWD/runs} options=() further
    shift
    [[ ${DRY_RUN:-0} == 0 ]] || options+=(--dry_run)
    [[ -z ${PARTITION:-} ]] || options+=(--partition "$PARTITION")
    [[ -z ${ACCOUNT:-} ]] || options+=(--account "$ACCOUNT")
    [[ -z ${TIME_LIMIT:-} ]] || options+=(--time_limit "$TIME_LIMIT")
    read -ra further <<< "${SBATCH:-}"
    [[ -z ${SBATCH:-} ]] || options+=(--sbatch "${further[@]}")
    open_rl launch --backend slurm ${options[@]+"${options[@]}"} \
        --gpus "${NUM_GPUS:-8}" \
        -- open-rl train "$recipe" \
        --exp_name "$EXP_NAME" \
        --run_name "$RUN_NAME" \
        --output_dir "$output_root/$RUN_NAME" \
        --checkpoint_state_dir "${CHECKPOINT_ROOT:-$output_root}/$RUN_NAME" \
        "$@"
}

submit_to_beaker() {
    local recipe=$1 bucket=${WEKA_BUCKET:-oe-adapt-default} options=() clusters secrets name root
    # Files in /tmp-3m expire, which suits checkpoints alone.
    local output_root=${OUTPUT_ROOT:-/weka/$bucket/open_rl} checkpoint_root=${CHECKPOINT_ROOT:-${OUTPUT_ROOT:-/tmp-3m}}
    shift
    if [[ ${DRY_RUN:-0} != 0 ]]; then
        options+=(--dry_run)
        BEAKER_IMAGE=${BEAKER_IMAGE:-open_rl}
    fi
    [[ -z ${WORKSPACE:-} ]] || options+=(--workspace "$WORKSPACE")
    [[ -z ${BUDGET:-} ]] || options+=(--budget "$BUDGET")
    read -ra clusters <<< "${CLUSTER:-ai2/jupiter ai2/ceres}"
    read -ra secrets <<< "${SECRETS-HF_TOKEN WANDB_API_KEY BEAKER_TOKEN SLACK_WEBHOOK_URL}"
    for name in ${secrets[@]+"${secrets[@]}"}; do
        options+=(--optional_secret "$name=${SECRET_PREFIX:-}$name")
    done
    [[ -z ${MIN_RUNTIME:-} ]] || options+=(--min_runtime "$MIN_RUNTIME")
    for root in "$output_root" "$checkpoint_root"; do
        if [[ $root =~ ^/weka/([^/]+) ]]; then
            options+=(--weka "${BASH_REMATCH[1]}")
        else
            options+=(--weka "$bucket$root:$root")
        fi
    done
    open_rl launch ${options[@]+"${options[@]}"} \
        --image "${BEAKER_IMAGE:?Set BEAKER_IMAGE to an image built from the Dockerfile.}" \
        --cluster "${clusters[@]}" \
        --priority "${PRIORITY:-normal}" \
        --preemptible \
        --gpus "${NUM_GPUS:-8}" \
        --weka "$bucket" \
        -- open-rl train "$recipe" \
        --exp_name "$EXP_NAME" \
        --run_name "$RUN_NAME" \
        --output_dir "$output_root/$RUN_NAME" \
        --checkpoint_state_dir "$checkpoint_root/$RUN_NAME" \
        "$@"
}
