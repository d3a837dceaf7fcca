#!/bin/bash
# Everything that needs a real GPU, in three calls of under nine minutes, from a checkout with no network.
#
#   bench/gpu_report.sh FOLDER [--rehearse] [--data TABLES] 1 | 2 | 3 | STAGE...
#
#   1   tune fashion tests tables    `gpunn tune`, Fashion-MNIST, the GPU tests, table fits beside the CPU
#   2   compare larger extras        beside PyTorch and JAX: tiny, tabular, mnist and many, then the rest
#   3   memcheck racecheck ncu       NVIDIA's checks on every engine, and a profile of three kernels
#
# FOLDER gets a summary and an archive of the logs, both kept up to date in case the call is cut off.
# TABLES is a folder with housing.csv. FASHION_MNIST names a folder with Debian's four files of that set,
# and PYTHON the interpreter (default: python).
#
# The machine needs CuPy, NumPy, SciPy, scikit-learn, Numba, pandas, safetensors, tqdm, pytest, and for
# call 2 PyTorch and JAX. Wheels in .whl/ are installed into a temporary folder. Bring those that it lacks of:
#
#   pip download --no-deps -d .whl platformdirs wrapt pytest-xdist execnet hypothesis sortedcontainers
#
# gpunn needs the first two. The others run the tests in parallel, and the property tests. No GPU test needs Polars.
set -u

usage() { sed -n '2,/^set/s/^# \?//p' "$0" >&2; exit 2; }

declare -A calls=([1]="tune fashion tests tables" [2]="compare larger extras" [3]="memcheck racecheck ncu")
# Each stage's weight in the time that is left, so what one does not use goes to those after it.
declare -A weight=([tune]=90 [fashion]=30 [tests]=180 [tables]=220 [compare]=280 [larger]=170 [extras]=70
    [memcheck]=200 [racecheck]=200 [ncu]=120)
budget=520 grace=8

[[ $# -ge 2 && $1 != -* ]] || usage
out=$(realpath -m "$1")
shift
rehearse=() data=() slice=() check=() stages=() name=report
while (($#)); do
    case $1 in
        --rehearse) rehearse=(--rehearse) slice=(--rows 512 --epochs 4) check=(--check) budget=10800 ;;
        --data) (($# > 1)) || usage; data=(--data "$(realpath "$2")"); shift ;;
        [123]) read -ra more <<<"${calls[$1]}"; stages+=("${more[@]}") name+=-$1 ;;
        *) [[ -v weight[$1] ]] || usage; stages+=("$1") name+=-$1 ;;
    esac
    shift
done
((${#stages[@]})) || usage
if [[ -n ${CUDASIM:-} ]] && ((!${#rehearse[@]})); then
    echo "This is a simulated device, and its times mean nothing. Add --rehearse." >&2
    exit 2
fi

[[ -z ${FASHION_MNIST:-} ]] || FASHION_MNIST=$(realpath -m "$FASHION_MNIST")
cd "$(dirname "$0")/.." && mkdir -p "$out" && scratch=$(mktemp -d) || exit 2
logs=$scratch/$name summary=$out/$name.txt python=${PYTHON:-python} running=
mkdir "$logs"
: >"$summary"

note() { echo "$*" | tee -a "$summary"; }
archive() {
    tar -czf "$out/$name.part" -C "$scratch" "$name" 2>/dev/null # a log may grow meanwhile
    mv "$out/$name.part" "$out/$name.tar.gz"
}
finish() {
    if [[ -n $running ]]; then
        kill -INT "$running" && wait "$running"
        note "$stage: cut off"
    fi
    archive
    rm -rf "$scratch"
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

# With the back end forced, a GPU that does not work is an error and not a run of skipped tests.
export GPUNN_BACKEND=cupy PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}:$scratch/site"
unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
if compgen -G '.whl/*.whl' >/dev/null; then
    "$python" -m pip install -q --no-index --no-deps --no-compile --target "$scratch/site" .whl/*.whl \
        >"$logs/wheels.log" 2>&1 || note "wheels: FAILED, $(tail -n 1 "$logs/wheels.log")"
fi
"$python" -m gpunn info 2>&1 | tee -a "$summary"
((PIPESTATUS[0] == 0)) || { note "gpunn does not start. The top of $0 says which wheels to bring."; exit 1; }

failed=0 remaining=0
for stage in "${stages[@]}"; do ((remaining += weight[$stage])); done

for stage in "${stages[@]}"; do
    limit=$(((budget - SECONDS) * weight[$stage] / remaining))
    ((limit > 0)) || limit=1
    ((remaining -= weight[$stage]))
    compare=("$python" -m bench.compare --device cuda "${rehearse[@]}" --out "$logs/$stage")
    shown=40 # of the log's last lines, in the summary
    case $stage in
        tune) command=("$python" -m gpunn tune "${check[@]}") ;;
        fashion) command=("$python" -m bench.fashion_mnist --device cuda "${slice[@]}") ;;
        tests)
            command=(env OMP_NUM_THREADS=1 "$python" -m pytest -m gpu -q -rfEs) shown=1
            "$python" -c 'import xdist' 2>/dev/null && command+=(-n auto --maxprocesses 16 --dist worksteal) ;;
        tables) command=("$python" -m bench.table_speed "${rehearse[@]}" "${data[@]}") ;;
        compare) command=("${compare[@]}" --rows train --workloads tiny tabular mnist many) ;;
        larger) command=("${compare[@]}" --rows train --workloads modern field wide many-1024 wide-bfloat16 wide-tf32) ;;
        extras) command=("${compare[@]}" --rows predict-bulk predict-one online own-rows scaling cold) ;;
        memcheck | racecheck) # CuPy and cuBLAS make calls that are meant to fail, so those are not counted
            command=(compute-sanitizer --tool "$stage" --report-api-errors no --error-exitcode 1) shown=1
            command+=("$python" -m bench.every_engine) ;;
        ncu) # with the card's clocks left as they are
            command=(ncu --clock-control none --set full --kernel-name 'regex:one_block|spread_rows|spread_update')
            command+=("$python" -m bench.every_engine --profile) shown=0 ;;
    esac
    if [[ $stage == @(memcheck|racecheck|ncu) ]]; then
        if ((${#rehearse[@]})); then # NVIDIA's tools need a card, so only the program that they watch runs
            while [[ ${command[0]} != "$python" ]]; do command=("${command[@]:1}"); done
        elif ! command -v "${command[0]}" >/dev/null; then
            note "$stage: skipped, as ${command[0]} is not installed"
            continue
        fi
    fi
    started=$SECONDS
    # An interrupt, so that pytest and the comparison write what they have.
    timeout --signal=INT --kill-after=$grace "$limit" "${command[@]}" >"$logs/$stage.log" 2>&1 &
    running=$!
    for ((tick = 0; ; ++tick)); do
        kill -0 "$running" 2>/dev/null || break
        ((tick % 25)) || archive
        sleep 0.2
    done
    wait "$running"
    case $? in
        0) result=passed ;;
        124 | 137) result="stopped at its limit" failed=1 ;;
        *) result=FAILED failed=1 shown=40 ;;
    esac
    running=
    ((${#rehearse[@]})) || result+=" ($((SECONDS - started)) s)"
    note "$stage: $result"
    tail -n "$shown" "$logs/$stage.log" | sed 's/^/    /' | tee -a "$summary"
done
exit $failed
