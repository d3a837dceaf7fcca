// The hidden activations: a(u) beside a'(u). Twins of gpunn/formulas/activations.py, under the same names.
namespace activation {

// Written so that NaN passes through, and divergence is seen.
struct relu {
    template <class T> static __device__ T value(T u) { return u < 0 ? T(0) : u; }
    template <class T> static __device__ T slope(T u) { return u < 0 ? T(0) : T(1); }
};

struct leaky_relu {
    template <class T> static __device__ T value(T u) { return u * slope(u); }
    template <class T> static __device__ T slope(T u) { return u < 0 ? T(0.01) : T(1); }
};

struct sigmoid {
    template <class T> static __device__ T value(T u) { return 1 / (1 + exp(-u)); }
    template <class T> static __device__ T slope(T u) {
        const T h = value(u);
        return h * (1 - h);
    }
};

struct tanh {
    template <class T> static __device__ T value(T u) { return ::tanh(u); }
    template <class T> static __device__ T slope(T u) {
        const T h = value(u);
        return 1 - h * h;
    }
};

struct identity {
    template <class T> static __device__ T value(T u) { return u; }
    template <class T> static __device__ T slope(T) { return 1; }
};

struct gelu {
    template <class T> static __device__ T normal_cdf(T u) { return erfc(u * T(-0.7071067811865476)) / 2; }
    template <class T> static __device__ T value(T u) { return u * normal_cdf(u); }
    template <class T> static __device__ T slope(T u) {
        return normal_cdf(u) + u * exp(-u * u / 2) * T(0.3989422804014327);
    }
};

struct silu {
    template <class T> static __device__ T value(T u) { return u * sigmoid::value(u); }
    template <class T> static __device__ T slope(T u) {
        const T gate = sigmoid::value(u);
        return gate + u * gate * (1 - gate);
    }
};

}  // namespace activation
