// What all the fused kernels share. T, THREADS and TILE are defined by gpunn/engines/cuda/fused/spec.py.
// A block works on a tile of TILE rows of one model's batch. A layer's values are a (TILE, units) matrix.
// A lane is one of a warp's 32 threads, a pack is 16 bytes of numbers, and a team is the lanes that share a sum.
constexpr int WARPS = THREADS / 32;
constexpr int PACK = 16 / sizeof(T);  // the values that one instruction moves

// threadIdx.x, read afresh: else the addresses of every op are hoisted out of the loop over steps, and spill.
__device__ inline int thread() {
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < THREADS);
    return index;
}

using FullPack = Pack<T, PACK>;

// The first `count` values, and zeros for the rest.
template <int N> __device__ Pack<T, N> first_of(Pack<T, N> pack, int count) {
    return pack_of<T, N>([&](int i) { return i < count ? pack[i] : T(0); });
}

template <int N = PACK> __device__ Pack<T, N>& pack_at(T* first) { return *reinterpret_cast<Pack<T, N>*>(first); }

// Row-major, in shared or global memory. With a STRIDE of 0 it is a vector that every row sees.
// Past COLUMNS, the last pack of a layer's values may hold anything, so every sum leaves that out.
template <int R, int C, int STRIDE> struct Matrix {
    static constexpr int ROWS = R, COLUMNS = C;
    T* data;

    __device__ T* address(int row, int column) const { return data + row * STRIDE + column; }
    template <int N> __device__ Pack<T, N> load(int row, int column) const { return pack_at<N>(address(row, column)); }
    template <int N> __device__ void store(int row, int column, Pack<T, N> values) const {
        pack_at<N>(address(row, column)) = values;
    }
    __device__ void save(int, int) const {}
};

// Values in shared memory that a later kernel needs too.
template <class Shared, class Global> struct Saved : Shared {
    Global copy;

    template <int N> __device__ void store(int row, int column, Pack<T, N> values) const {
        Shared::store(row, column, values), copy.store(row, column, values);
    }
    // For a value that was written through its address.
    __device__ void save(int row, int column) const { copy.store(row, column, Shared::template load<1>(row, column)); }
};

template <int VALUE> struct Filled {
    template <int N> __device__ Pack<T, N> load(int, int) const { return repeated<T, N>(VALUE); }
};

// A team, as in team.cuh, of LANES neighbouring threads of a warp.
template <int LANES> struct WarpTeam {
    static constexpr int lanes = LANES;
    const int lane = thread() % LANES;

    template <class V, class Combine> __device__ V reduce(V x, Combine combine) const {
#pragma unroll
        for (int half = LANES / 2; half > 0; half /= 2) x = combine(x, __shfl_xor_sync(~0u, x, half));
        return x;
    }
    template <class V> __device__ V sum(V x) const {
        return reduce(x, [](V a, V b) { return a + b; });
    }
    template <class V> __device__ V largest(V x) const {
        return reduce(x, [](V a, V b) { return a > b ? a : b; });
    }
};

// The threads' own results, combined in a fixed order. Every thread gets the same.
template <class V, class Combine> __device__ V block_reduce(V x, Combine combine) {
    __shared__ V parts[WARPS];
    x = WarpTeam<32>().reduce(x, combine);
    if (thread() % 32 == 0) parts[thread() / 32] = x;
    __syncthreads();
    x = WarpTeam<WARPS>().reduce(parts[thread() % WARPS], combine);
    __syncthreads();
    return x;
}

template <class V> __device__ V block_sum(V x) {
    return block_reduce(x, [](V a, V b) { return a + b; });
}

// A model's row of the plan in the weights' precision, as most cards are slow in float64.
struct alignas(16) Step {
    T plan[PLAN_COLUMNS];
    unsigned key;

    static __device__ Step from(const double* planned) {
        Step step;
#pragma unroll
        for (int column = 0; column < PLAN_COLUMNS; ++column) step.plan[column] = planned[column];
        step.key = planned[PLAN_KEY];
        return step;
    }
    __device__ bool has_batch() const { return plan[PLAN_INVERSE_BATCH_WEIGHT] != 0; }
};
static_assert(sizeof(Step) == STEP_BYTES);

// The inputs or the targets, where the user left them. Strides are in elements.
struct Data {
    const void* values;
    long long row_stride, column_stride;
    const double* scaling;
};

// The first argument of every kernel, filled in this order by gpunn/engines/cuda/fused/arguments.py.
struct Stack {
    Data inputs, targets;
    const int* order;  // (window, M, batch)
    const T* row_weights;  // likewise; null where every row counts 1
    long long window, models, batch, first_row;
    const double* plan;  // (steps, M, PLAN_COLUMNS)
    const T* settings;  // (M, SETTING_COLUMNS)
    const unsigned* thresholds;  // of dropout, (hidden layers, M)
    const T* gains;  // likewise
    T* constants;  // of the loss: (M, kinds, padded outputs)
    long long size;  // P
    T *parameters, *moments, *gradient;
    double* totals;  // (M, TOTAL_COLUMNS, parts), which the host adds up
    long long parts;

    __device__ const double* planned(long long step, long long model) const {
        return plan + (step * models + model) * PLAN_COLUMNS;
    }
    __device__ double& total(long long model, int column, int part) const {
        return totals[(model * TOTAL_COLUMNS + column) * parts + part];
    }
};
static_assert(sizeof(Stack) == STACK_BYTES);

// What the printed ops see.
struct Tile {
    const Stack& stack;
    const long long model;
    T *const shared, *const parameters;
    T* const gradient;  // in the one-block form
    T* const saved;  // in the spread form: this tile's rows of what later kernels read
    Step step;
    int first_row;  // in the batch
    T loss;  // this thread's part of the tile's

    __device__ void add_loss(T loss_of_row, T weight) {
        if (weight != 0) loss += step.plan[PLAN_LOSS_WEIGHT] * weight * loss_of_row;
    }
};
