// A thread works on a pack of N neighbouring numbers, which it loads and stores 16 bytes at a time.

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T values[N];

    __device__ T& operator[](int k) { return values[k]; }
    __device__ const T& operator[](int k) const { return values[k]; }
};

// The pack of value(0) ... value(N - 1).
template <class T, int N, class Value> __device__ __forceinline__ Pack<T, N> pack_of(Value value) {
    Pack<T, N> pack;
#pragma unroll
    for (int k = 0; k < N; ++k) pack[k] = T(value(k));
    return pack;
}

template <class T, int N> __device__ Pack<T, N> repeated(T x) {
    return pack_of<T, N>([&](int) { return x; });
}

// Both convert, since numbers may be stored in a narrower type than they are worked on in.
template <class T, int N, class Stored> __device__ Pack<T, N> load(const Stored* from) {
    const Pack<Stored, N> stored = *reinterpret_cast<const Pack<Stored, N>*>(from);
    return pack_of<T, N>([&](int k) { return stored[k]; });
}

template <class T, int N, class Stored> __device__ void store(Stored* to, const Pack<T, N>& pack) {
    *reinterpret_cast<Pack<Stored, N>*>(to) = pack_of<Stored, N>([&](int k) { return pack[k]; });
}

template <class T, int N> __device__ Pack<T, N> operator+(const Pack<T, N>& a, const Pack<T, N>& b) {
    return pack_of<T, N>([&](int k) { return a[k] + b[k]; });
}

template <class T, int N> __device__ T sum_of(const Pack<T, N>& pack) {
    T sum = pack[0];
#pragma unroll
    for (int k = 1; k < N; ++k) sum += pack[k];
    return sum;
}

// For the sums of team.cuh.
template <class T, int N> __device__ Pack<T, N> exchanged(const Pack<T, N>& pack, int distance) {
    return pack_of<T, N>([&](int k) { return __shfl_xor_sync(~0u, pack[k], distance); });
}

// n / d, from the host's (2^64 - 1) / d: a GPU takes dozens of instructions to divide whole numbers.
// It is exact while (n + 1) * d < 2^64.
__device__ inline long long quotient(long long n, unsigned long long reciprocal) {
    return __umul64hi(n + 1, reciprocal);
}
