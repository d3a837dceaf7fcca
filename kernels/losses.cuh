// The losses, from the logits u. Twins of gpunn/formulas/losses.py, under the same names.
//
// Loss::row returns one row's loss and writes its delta times `weight`. The row's K values lie `stride`
// apart, so threads on neighbouring rows read neighbouring addresses. A team shares the K outputs.
// A row of weight zero gets a delta of exactly zero, whatever its logits.
namespace loss {

template <class T> __device__ T weighted(T x, T weight) { return weight == 0 ? T(0) : x * weight; }

// A loss that is a sum of one term an output, and whose score is a regression's.
template <class Loss> struct Separable {
    template <class T> static __device__ T output(T u) { return u; }

    template <class T, class Delta, class Team>
    static __device__ T row(const T* u, const T* t, Delta* delta, long long stride, int K, T weight, T parameter,
                            Team team) {
        T total = 0;
        for (int k = team.lane; k < K; k += team.lanes) {
            T slope;
            total += Loss::term(u[k * stride], t[k * stride], parameter, slope);
            delta[k * stride] = Delta(weighted(slope, weight));
        }
        return team.sum(total);
    }

    template <class T> static __device__ T score(const T* u, const T* t, const T* scale, long long stride, int K) {
        T total = 0;
        for (int k = 0; k < K; ++k) {
            const T residual = Loss::output(u[k * stride]) - t[k * stride];
            total += residual * residual * scale[k];
        }
        return total;
    }
};

struct squared_error : Separable<squared_error> {
    template <class T> static __device__ T term(T u, T t, T, T& delta) {
        delta = 2 * (u - t);
        return (u - t) * (u - t);
    }
};

struct half_squared_error : Separable<half_squared_error> {
    template <class T> static __device__ T term(T u, T t, T, T& delta) {
        delta = u - t;
        return delta * delta / 2;
    }
};

struct poisson : Separable<poisson> {
    template <class T> static __device__ T output(T u) { return exp(u); }
    template <class T> static __device__ T term(T u, T t, T, T& delta) {
        delta = exp(u) - t;
        return (t > 0 ? t * (log(t) - u) : T(0)) + delta;
    }
};

struct absolute_error : Separable<absolute_error> {
    template <class T> static __device__ T term(T u, T t, T, T& delta) {
        delta = T(u > t) - T(u < t);
        return delta * (u - t);
    }
};

struct huber : Separable<huber> {
    template <class T> static __device__ T term(T u, T t, T threshold, T& delta) {
        delta = fmin(fmax(u - t, -threshold), threshold);
        return delta * (u - t - delta / 2);
    }
};

struct quantile : Separable<quantile> {
    template <class T> static __device__ T term(T u, T t, T q, T& delta) {
        delta = u == t ? T(0) : T(u > t) - q;
        return delta * (u - t);
    }
};

struct binary_cross_entropy : Separable<binary_cross_entropy> {
    template <class T> static __device__ T term(T u, T t, T, T& delta) {
        const T small = exp(-fabs(u));
        delta = (u < 0 ? small : T(1)) / (1 + small) - t;
        return fmax(u, T(0)) - t * u + log1p(small);
    }

    template <class T> static __device__ T score(const T* u, const T* t, const T*, long long stride, int K) {
        bool right = true;
        for (int k = 0; k < K; ++k) right &= (u[k * stride] > 0) == (t[k * stride] > T(0.5));
        return right;
    }
};

struct cross_entropy {
    template <class T, class Delta, class Team>
    static __device__ T row(const T* u, const T* t, Delta* delta, long long stride, int K, T weight, T, Team team) {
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
            delta[k * stride] = Delta(weighted(exp(shifted) * share - target, weight));
        }
        return team.sum(total);
    }

    template <class T> static __device__ T score(const T* u, const T* t, const T*, long long stride, int K) {
        int chosen = 0, truth = 0;
        for (int k = 1; k < K; ++k) {
            if (u[k * stride] > u[chosen * stride]) chosen = k;
            if (t[k * stride] > t[truth * stride]) truth = k;
        }
        return chosen == truth;
    }
};

}  // namespace loss
