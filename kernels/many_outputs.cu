// The loss where a thread a row would leave the device idle: LANES threads share a row's outputs.
// ROWS neighbouring rows make each read a whole 32-byte sector. Grid: (rows / ROWS, M).
template <class Loss, class T, class Delta, int ROWS, int LANES>
__global__ void __launch_bounds__(ROWS * LANES)
many_outputs(const T* u, const T* targets, const T* weights, const double* now, int K, int padded_K, int B,
             double parameter, Delta* delta, double* sums) {
    const long long model = blockIdx.y, row = blockIdx.x * ROWS + threadIdx.x % ROWS;
    const long long first = model * padded_K * B + row;
    const BlockTeam<ROWS, LANES> team;
    const T weight = weights[model * B + row];
    const T value = Loss::row(u + first, targets + first, delta + first, B, K, weight, T(parameter), team);
    if (team.lane == 0 && weight != 0)
        sums[model * B + row] += now[model * PLAN_COLUMNS + PLAN_LOSS_WEIGHT] * weight * value;
}
