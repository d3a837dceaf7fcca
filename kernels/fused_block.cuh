// What the ops of the fused kernel share. T, THREADS and TILE are defined by gpunn/engines/cuda/fused/source.py.
constexpr int WARPS = THREADS / 32;
constexpr int PACK = 16 / sizeof(T);  // the values that one instruction moves
constexpr int ROW_LANES = THREADS / TILE;  // neighbouring threads that share a row of data

// threadIdx.x, read afresh: else the addresses of every op are hoisted out of the loop over steps, and spill.
__device__ inline int thread() {
    unsigned index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < THREADS);
    return index;
}

template <int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };

template <int N = PACK> __device__ Pack<N>& pack_at(T* first) { return *reinterpret_cast<Pack<N>*>(first); }

// One of the steps is 1, and a pack runs that way. The other is an odd number of packs,
// so that eight neighbouring lines start in eight different groups of banks.
template <int R, int C, int R_STEP, int C_STEP> struct Matrix {
    static constexpr int ROWS = R, COLUMNS = C, ROW_STEP = R_STEP, COLUMN_STEP = C_STEP;
    T* data;

    __device__ T* address(int row, int column) const { return data + row * ROW_STEP + column * COLUMN_STEP; }
    static __device__ bool holds(int row, int column) { return row < ROWS && column < COLUMNS; }

    template <int N> __device__ Pack<N> load(int row, int column) const { return pack_at<N>(address(row, column)); }

    // Does nothing past the edge.
    template <int N> __device__ void store(int row, int column, Pack<N> values, bool adds = false) const {
        if (!holds(row, column)) return;
        if (adds) {
            const Pack<N> before = load<N>(row, column);
#pragma unroll
            for (int i = 0; i < N; ++i) values.at[i] += before.at[i];
        }
        pack_at<N>(address(row, column)) = values;
    }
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

// What one block knows of its model.
struct Model {
    T *shared, *gradient;  // both start with the weights' layout; the gradient may lie in global memory
    T* moments;
    long long moment_stride;
    double settings[SETTING_COLUMNS], plan[PLAN_COLUMNS];
    const unsigned* thresholds;  // of dropout, one a hidden layer
    const T* gains;
    T loss_parameter;
    int first_row;  // where this tile starts in its batch
    T weight;  // of this thread's row of the tile
    double loss, squares;  // this thread's parts of the epoch's totals

    // The warps' own results, combined in a fixed order. Every thread gets the same.
    template <class Combine> __device__ double reduce(double x, Combine combine) const {
        double* const parts = reinterpret_cast<double*>(shared) - WARPS;
        x = WarpTeam<32>().reduce(x, combine);
        if (thread() % 32 == 0) parts[thread() / 32] = x;
        __syncthreads();
        x = WarpTeam<WARPS>().reduce(parts[thread() % WARPS], combine);
        __syncthreads();
        return x;
    }
    __device__ double sum(double x) const {
        return reduce(x, [](double a, double b) { return a + b; });
    }
};
