#!/bin/bash
# Everything that needs a real GPU, in under nine minutes, from a bare checkout with no network.
#
#   bench/gpu_report.sh FOLDER [--rehearse] [--data TABLES] [STAGE...]
#
# Stages: tests sanitizer fashion compare tune extras (all by default). Each writes FOLDER/STAGE.log,
# and FOLDER/summary.txt says how each ended. PYTHON names the interpreter (default: python).
set -u

usage() { sed -n '2,7s/^# \?//p' "$0" >&2; exit 2; }

# Each stage's weight in the time that is left, so what one does not use goes to those after it.
declare -A weight=([tests]=90 [sanitizer]=40 [fashion]=20 [compare]=240 [tune]=80 [extras]=40)
budget=520 grace=8

[[ $# -ge 1 && $1 != -* ]] || usage
out=$(realpath -m "$1")
shift
rehearse=() data=() slice=() check=() stages=()
while (($#)); do
    case $1 in
        --rehearse) rehearse=(--rehearse) slice=(--rows 512 --epochs 4) check=(--check) budget=10800 ;;
        --data) (($# > 1)) || usage; data=(--data "$(realpath "$2")"); shift ;;
        *) [[ -v weight[$1] ]] || usage; stages+=("$1") ;;
    esac
    shift
done
((${#stages[@]})) || stages=(tests sanitizer fashion compare tune extras)
if [[ -n ${CUDASIM:-} ]] && ((!${#rehearse[@]})); then
    echo "This is a simulated device, and its times mean nothing. Add --rehearse." >&2
    exit 2
fi

cd "$(dirname "$0")/.." && mkdir -p "$out" || exit 2
python=${PYTHON:-python}
# With the back end forced, a GPU that does not work is an error and not a run of skipped tests.
export GPUNN_BACKEND=cupy PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE

note() { echo "$*" | tee -a "$out/summary.txt"; }
: >"$out/summary.txt"
failed=0 remaining=0
for stage in "${stages[@]}"; do ((remaining += weight[$stage])); done

for stage in "${stages[@]}"; do
    limit=$(((budget - SECONDS) * weight[$stage] / remaining))
    ((limit > 0)) || limit=1
    ((remaining -= weight[$stage]))
    compare=("$python" -m bench.compare --device cuda "${rehearse[@]}" --out "$out/$stage")
    case $stage in
        tests) command=("$python" -m pytest -m gpu -q) ;;
        sanitizer)
            if ! command -v compute-sanitizer >/dev/null; then
                note "sanitizer: skipped, compute-sanitizer is not installed"
                continue
            fi
            command=(compute-sanitizer --error-exitcode 1 "$python" -m pytest tests/backend -m gpu -q) ;;
        fashion) command=("$python" -m bench.fashion_mnist --device cuda "${slice[@]}") ;;
        compare) command=("${compare[@]}" --rows train) ;;
        tune) command=("$python" -m gpunn tune "${check[@]}") ;;
        extras) command=("${compare[@]}" "${data[@]}" --rows predict-one predict-bulk online own-rows scaling cold search) ;;
    esac
    started=$SECONDS
    # An interrupt, so that pytest and the comparison write what they have.
    timeout --signal=INT --kill-after=$grace "$limit" "${command[@]}" >"$out/$stage.log" 2>&1
    case $? in
        0) result=passed ;;
        124 | 137) result="stopped at its limit" failed=1 ;;
        *) result=FAILED failed=1 ;;
    esac
    ((${#rehearse[@]})) || result+=" ($((SECONDS - started)) s)"
    note "$stage: $result"
done
exit $failed
