// The spread form's second half: each block sums one patch of the gradient over the whole batch, in a fixed
// order, and applies the optimizer to it. The kernels know no architecture, only a table of patches.
#include "printed"

constexpr int UNIT_LANES = 8, INPUT_LANES = 4;  // so that a warp reads whole lines of 128 bytes
constexpr int LANE_INPUTS = PATCH_INPUTS / INPUT_LANES, PATCH_PACKS = PATCH_INPUTS * UNIT_LANES;
static_assert(PATCH_UNITS == UNIT_LANES * PACK && LANE_INPUTS % PACK == 0 && PATCH_PACKS <= THREADS);

// A row of the table that gpunn/engines/cuda/fused/spread.py makes.
struct alignas(16) Patch {
    int h, delta;  // their first columns in the saved rows; for a bias or a vector, h is a column of ones
    int start, stride;  // in the flat buffer
    int inputs, units;  // fewer than a whole patch's at an edge
    int decays, parameter;
};

// What the kernels below take, after the stack. `saved` is (M, rows, width), with rows of 0 past the batch.
struct Patches {
    const Patch* table;
    const T* rates;  // of each parameter
    T* saved;
    long long rows, width;
    const Step* now;
    double* norms;  // (M, patches)
    long long* cursor;
};

// Each warp takes every WARPS-th row straight from L2. The first PATCH_PACKS threads get a pack of the total each.
__device__ __forceinline__ FullPack sum_over_batch(const Patches& patches, const Patch& patch) {
    __shared__ FullPack parts[WARPS][PATCH_PACKS];
    const int warp = thread() / 32, unit_lane = thread() % UNIT_LANES, input_lane = thread() % 32 / UNIT_LANES;
    const int step = WARPS * int(patches.width);
    T* const first = patches.saved + (blockIdx.y * patches.rows + warp) * patches.width;
    T *h = first + patch.h + input_lane * LANE_INPUTS, *delta = first + patch.delta + unit_lane * PACK;
    FullPack sums[LANE_INPUTS] = {};
#pragma unroll 1
    for (int done = 0; done < int(patches.rows); done += ROWS_IN_FLIGHT * WARPS) {
        FullPack inputs[ROWS_IN_FLIGHT][LANE_INPUTS / PACK], errors[ROWS_IN_FLIGHT];
#pragma unroll
        for (int row = 0; row < ROWS_IN_FLIGHT; ++row, h += step, delta += step) {
            errors[row] = pack_at(delta);
#pragma unroll
            for (int k = 0; k < LANE_INPUTS; k += PACK) inputs[row][k / PACK] = pack_at(h + k);
        }
#pragma unroll
        for (int row = 0; row < ROWS_IN_FLIGHT; ++row)
#pragma unroll
            for (int k = 0; k < LANE_INPUTS; k += PACK) add_outer_product(sums + k, inputs[row][k / PACK], errors[row]);
    }
#pragma unroll
    for (int k = 0; k < LANE_INPUTS; ++k) parts[warp][(input_lane * LANE_INPUTS + k) * UNIT_LANES + unit_lane] = sums[k];
    __syncthreads();
    FullPack total = {};
    if (thread() < PATCH_PACKS) {
#pragma unroll
        for (int part = 0; part < WARPS; ++part) total = total + parts[part][thread()];
    }
    return first_of(total, patch.units - unit_lane * PACK);
}

// One kernel does it all, unless the whole gradient must be known first: to sum it over processes, or to clip it.
// Then one SUMS the gradient, one MEASURES its norm and one MOVES the parameters. Grid: (patches, M).
template <bool SUMS, bool MEASURES, bool MOVES>
__global__ void __launch_bounds__(THREADS, 2) spread_update(const Stack stack, const Patches patches) {
    const long long model = blockIdx.y;
    if (MOVES && model == 0 && blockIdx.x == 0 && thread() == 0) *patches.cursor += 1;
    const Patch patch = patches.table[blockIdx.x];
    const Step step = patches.now[model];
    if (!step.has_batch()) return;
    const int input = thread() / UNIT_LANES, unit = thread() % UNIT_LANES * PACK;
    const bool has_pack = input < patch.inputs && unit < patch.units;
    const long long at = model * stack.size + patch.start + input * patch.stride + unit;

    FullPack theta = {}, gradient = {};
    Moments<Rule> moments;
    if (has_pack && (MEASURES || MOVES)) theta = pack_at(stack.parameters + at);
    if (has_pack && MOVES) moments.load(stack, at);
    if constexpr (SUMS) gradient = sum_over_batch(patches, patch);
    else if (has_pack) gradient = pack_at(stack.gradient + at);
    if (has_pack && SUMS && !MOVES) pack_at(stack.gradient + at) = gradient;

    Optimizer<Rule> optimizer(stack, model, step);
    const Segment segment{patch.decays != 0, patches.rates[patch.parameter]};
    double* const norms = patches.norms + model * gridDim.x;
    if (MEASURES) {
        const double squared = block_sum(has_pack ? optimizer.squared_norm(theta, gradient, segment) : 0.0);
        if (thread() == 0) norms[blockIdx.x] = squared;
    }
    if (!MOVES) return;
    if (Rule::CLIPPED) {
        double own = 0;
        for (int other = thread(); other < gridDim.x; other += THREADS) own += norms[other];
        optimizer.clip(block_sum(own));
    }
    if (has_pack) {
        optimizer.move(theta, moments, gradient, segment);
        pack_at(stack.parameters + at) = theta;
        moments.store(stack, at);
    }
    if (Rule::PENALISED) {
        const T squares = step.plan[PLAN_LOSS_WEIGHT] * block_sum(optimizer.squares);
        if (thread() == 0) stack.total(model, TOTAL_SQUARES, blockIdx.x) += squares;
    }
}
