// The threads that share one sum. Their order of addition is fixed, so results repeat.

// One thread does all of it.
struct Alone {
    static constexpr int lane = 0, lanes = 1;
    template <class T> __device__ T sum(T x) const { return x; }
    template <class T> __device__ T largest(T x) const { return x; }
};

// What another thread of the warp holds.
template <class T> __device__ T exchanged(const T& x, int distance) { return __shfl_xor_sync(~0u, x, distance); }

// The LANES threads of a block that have the same threadIdx.x % COLUMNS. Every thread gets the result.
template <int COLUMNS, int LANES> struct BlockTeam {
    static_assert(32 % COLUMNS == 0 && COLUMNS * LANES % 32 == 0, "each warp holds a share of every team");
    static constexpr int lanes = LANES, warps = COLUMNS * LANES / 32;
    const int lane = threadIdx.x / COLUMNS, column = threadIdx.x % COLUMNS;

    template <class T, class Combine> __device__ T reduce(T x, Combine combine) const {
        for (int distance = 16; distance >= COLUMNS; distance /= 2) x = combine(x, exchanged(x, distance));
        if constexpr (warps > 1) {
            __shared__ T parts[warps][COLUMNS];
            if (threadIdx.x % 32 < COLUMNS) parts[threadIdx.x / 32][column] = x;
            __syncthreads();
            x = parts[0][column];
            for (int warp = 1; warp < warps; ++warp) x = combine(x, parts[warp][column]);
            __syncthreads();
        }
        return x;
    }
    template <class T> __device__ T sum(T x) const {
        return reduce(x, [](T a, T b) { return a + b; });
    }
    template <class T> __device__ T largest(T x) const {
        return reduce(x, [](T a, T b) { return a > b ? a : b; });
    }
};
