// What formulas are made of: the PRIMITIVES of gpunn/program/formulas/tracing.py, for float and double.
// Each treats NaN as NumPy does, so that divergence is seen. A comparison gives 0 or 1.
namespace primitive {

template <class T> __device__ T add(T x, T y) { return x + y; }
template <class T> __device__ T subtract(T x, T y) { return x - y; }
template <class T> __device__ T multiply(T x, T y) { return x * y; }
template <class T> __device__ T divide(T x, T y) { return x / y; }
template <class T> __device__ T negative(T x) { return -x; }
template <class T> __device__ T absolute(T x) { return fabs(x); }
template <class T> __device__ T sign(T x) { return x > 0 ? T(1) : x < 0 ? T(-1) : x; }
template <class T> __device__ T weighted(T x, T weight) { return weight == 0 ? T(0) : x * weight; }

// CUDA's own fmax and fmin would drop a NaN.
template <class T> __device__ T maximum(T x, T y) { return x > y || x != x ? x : y; }
template <class T> __device__ T minimum(T x, T y) { return x < y || x != x ? x : y; }

template <class T> __device__ T less(T x, T y) { return x < y ? T(1) : T(0); }
template <class T> __device__ T less_equal(T x, T y) { return x <= y ? T(1) : T(0); }
template <class T> __device__ T equal(T x, T y) { return x == y ? T(1) : T(0); }
template <class T> __device__ T not_equal(T x, T y) { return x != y ? T(1) : T(0); }
template <class T> __device__ T where(T condition, T x, T y) { return condition != 0 ? x : y; }

template <class T> __device__ T sqrt(T x) { return ::sqrt(x); }
template <class T> __device__ T exp(T x) { return ::exp(x); }
template <class T> __device__ T expm1(T x) { return ::expm1(x); }
template <class T> __device__ T log(T x) { return ::log(x); }
template <class T> __device__ T log1p(T x) { return ::log1p(x); }
template <class T> __device__ T tanh(T x) { return ::tanh(x); }
template <class T> __device__ T expit(T x) { return 1 / (1 + ::exp(-x)); }  // an overflow gives 0, as it should
template <class T> __device__ T ndtr(T x) { return erfc(x * T(-0.7071067811865476)) / 2; }

// x / pi less its whole turns, with the digits that the product rounds away. CUDA's own sinf and cosf
// reduce large angles in a long branch that needs local memory.
__device__ inline float half_turns(float x) {
    const float high = 0.318309873f, low = 1.28412767e-8f;  // 1 / pi = high + low
    const float rounded = __fmul_rn(x, high), lost = fmaf(x, low, fmaf(x, high, -rounded));
    return (rounded - 2 * rintf(rounded / 2)) + lost;
}
__device__ inline float sin(float x) { return sinpif(half_turns(x)); }
__device__ inline float cos(float x) { return cospif(half_turns(x)); }
__device__ inline double sin(double x) { return ::sin(x); }
__device__ inline double cos(double x) { return ::cos(x); }

}  // namespace primitive
