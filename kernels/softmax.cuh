// Softmax with cross-entropy, from one row's logits u and targets t. It sums along the row, so it is no formula.
// The row's K values lie `stride` apart, so threads on neighbouring rows read neighbouring addresses.

// Returns the row's loss, and writes its delta times `weight`. A team shares the K outputs.
// A row of weight zero gets a delta of exactly zero, whatever its logits.
template <class T, class Delta, class Team>
__device__ T softmax_loss(const T* u, const T* t, Delta* delta, long long stride, int K, T weight, Team team) {
    // One pass finds the largest logit and the sum of exponentials, rescaling the sum as it goes.
    T own_top = u[team.lane < K ? team.lane * stride : 0], own_sum = 0, mass = 0;
    for (int k = team.lane; k < K; k += team.lanes) {
        const T x = u[k * stride], smaller = exp(-fabs(x - own_top));
        own_sum = x > own_top ? own_sum * smaller + 1 : own_sum + smaller;
        own_top = fmax(own_top, x);
        mass += t[k * stride];
    }
    const T top = team.largest(own_top), sum = team.sum(own_sum * exp(own_top - top));
    const T log_sum = log(sum), share = team.sum(mass) / sum;
    T total = 0;
    for (int k = team.lane; k < K; k += team.lanes) {
        const T shifted = u[k * stride] - top, target = t[k * stride];
        total += target * (log_sum - shifted);
        delta[k * stride] = Delta(weight == 0 ? T(0) : (exp(shifted) * share - target) * weight);
    }
    return team.sum(total);
}

// Whether the largest logit is at the largest target.
template <class T> __device__ bool softmax_is_right(const T* u, const T* t, long long stride, int K) {
    int chosen = 0, truth = 0;
    for (int k = 1; k < K; ++k) {
        if (u[k * stride] > u[chosen * stride]) chosen = k;
        if (t[k * stride] > t[truth * stride]) truth = k;
    }
    return chosen == truth;
}
