// Sums over a whole model, left in gridDim.x parts so that they fill the device. Grid: (parts, M).
constexpr int SUM_THREADS = 256;

template <class Term> __device__ double part_of_sum(long long count, Term term) {
    double own = 0;
    for (long long i = blockIdx.x * SUM_THREADS + threadIdx.x; i < count; i += gridDim.x * SUM_THREADS)
        own += term(i);
    return BlockTeam<1, SUM_THREADS>().sum(own);
}

// Collect and clear the running sums of an epoch. `totals` is (M, TOTAL_COLUMNS, parts).
__global__ void take_totals(double* losses, double* scores, long long B, double* squares, long long lanes,
                            double* totals) {
    const long long model = blockIdx.y;
    auto take = [&](int column, double* running, long long count) {
        const double part = part_of_sum(count, [&](long long i) {
            const double value = running[model * count + i];
            running[model * count + i] = 0;
            return value;
        });
        if (threadIdx.x == 0) totals[(model * TOTAL_COLUMNS + column) * gridDim.x + blockIdx.x] = part;
    };
    take(TOTAL_LOSS, losses, B);
    take(TOTAL_SCORE, scores, B);
    take(TOTAL_SQUARES, squares, lanes);
}

// The squared norm of the penalised gradient, for clipping. `parts` is (M, parts).
template <class T>
__global__ void gradient_squares(const T* theta, const T* gradient, const bool* is_weight, const double* now,
                                 const double* settings, long long P, double* parts) {
    const long long model = blockIdx.y;
    const Step<T> step(now + model * PLAN_COLUMNS, settings + model * SETTING_COLUMNS);
    const double part = part_of_sum(P, [&](long long i) {
        const double g = step.penalised(gradient[model * P + i], is_weight[i] ? theta[model * P + i] : T(0));
        return g * g;
    });
    if (threadIdx.x == 0) parts[model * gridDim.x + blockIdx.x] = part;
}
