// The threads that share one sum. Their order of addition is fixed, so results repeat.

// One thread does all of it.
struct Alone {
    static constexpr int lane = 0, lanes = 1;
    template <class T> __device__ T sum(T x) const { return x; }
    template <class T> __device__ T largest(T x) const { return x; }
};

// The LANES threads of a block that have the same threadIdx.x % COLUMNS. Every thread gets the result.
template <int COLUMNS, int LANES> struct BlockTeam {
    static constexpr int lanes = LANES;
    const int lane = threadIdx.x / COLUMNS;

    template <class T, class Combine> __device__ T reduce(T x, Combine combine) const {
        __shared__ T parts[COLUMNS * LANES];
        T* const own = parts + threadIdx.x;
        *own = x;
        __syncthreads();
        for (int half = LANES / 2; half > 0; half /= 2) {
            if (lane < half) *own = combine(*own, own[half * COLUMNS]);
            __syncthreads();
        }
        x = parts[threadIdx.x % COLUMNS];
        __syncthreads();
        return x;
    }
    template <class T> __device__ T sum(T x) const {
        return reduce(x, [](T a, T b) { return a + b; });
    }
    template <class T> __device__ T largest(T x) const {
        return reduce(x, [](T a, T b) { return a > b ? a : b; });
    }
};
