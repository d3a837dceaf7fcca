// The update of one parameter. Twins of gpunn/optimizers.py, under the same names.
// The columns PLAN_* and SETTING_* are defined from gpunn/engines/ops.py.

// A model's numbers at one step, in the precision of its weights.
template <class T> struct Step {
    T scale, penalty, decay, step_size, momentum, forget_1, beta_2, forget_2, epsilon;
    bool nesterov;

    __device__ Step(const double* plan, const double* settings)
        : scale(plan[PLAN_INVERSE_BATCH_WEIGHT]), penalty(settings[SETTING_PENALTY]),
          decay(plan[PLAN_RATE] * settings[SETTING_WEIGHT_DECAY]), step_size(plan[PLAN_STEP_SIZE]),
          momentum(settings[SETTING_MOMENTUM]), forget_1(1 - settings[SETTING_MOMENTUM]),
          beta_2(settings[SETTING_BETA_2]), forget_2(1 - settings[SETTING_BETA_2]),
          epsilon(settings[SETTING_EPSILON]), nesterov(settings[SETTING_NESTEROV] != 0) {}

    // The batch's summed gradient with the penalty's. `weight` is the parameter, or 0 for a bias.
    __device__ T penalised(T gradient, T weight) const { return gradient + penalty * weight; }

    // `squares` is the sum of penalised² over the whole model.
    __device__ void clip(double squares, double max_norm) {
        const double norm = scale * sqrt(squares);
        if (norm > max_norm) scale *= T(max_norm / norm);
    }
};

namespace optimizer {

// Each returns the change of the parameter. Its moments lie `stride` apart.
struct sgd {
    template <class T> static __device__ T change(const Step<T>& s, T g, T* moments, long long) {
        const T velocity = *moments = s.momentum * *moments - s.step_size * g;
        return s.nesterov ? s.momentum * velocity - s.step_size * g : velocity;
    }
};

struct adam {
    template <class T> static __device__ T change(const Step<T>& s, T g, T* moments, long long stride) {
        const T m = s.momentum * moments[0] + s.forget_1 * g;
        const T v = s.beta_2 * moments[stride] + s.forget_2 * (g * g);
        moments[0] = m, moments[stride] = v;
        return -s.step_size * (m / (sqrt(v) + s.epsilon));
    }
};

}  // namespace optimizer

template <class Optimizer, class T>
__device__ T updated(const Step<T>& s, T theta, bool is_weight, T gradient, T* moments, long long stride) {
    const T weight = is_weight ? theta : T(0);
    const T g = s.penalised(gradient, weight) * s.scale;
    return theta - s.decay * weight + Optimizer::change(s, g, moments, stride);
}
