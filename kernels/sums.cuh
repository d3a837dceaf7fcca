// Sums over a whole model, left in gridDim.x parts so that they fill the device. Grid: (parts, M).

// This block's part of term(0) + ... + term(count - 1).
template <int THREADS, class Term> __device__ double part_of_sum(long long count, Term term) {
    double own = 0;
    for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) own += term(i);
    return BlockTeam<1, THREADS>().sum(own);
}

// Collect and clear one total's running sums, (M, count). `totals` is (M, TOTAL_COLUMNS, parts).
template <int THREADS> __device__ void take_total(double* running, long long count, double* totals, int column) {
    const long long model = blockIdx.y;
    const double part = part_of_sum<THREADS>(count, [&](long long i) {
        const double value = running[model * count + i];
        running[model * count + i] = 0;
        return value;
    });
    if (threadIdx.x == 0) totals[(model * TOTAL_COLUMNS + column) * gridDim.x + blockIdx.x] = part;
}
