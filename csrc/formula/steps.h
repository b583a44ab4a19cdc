// The pointwise steps, for the CPU and the GPU. Their derivatives are in _messages/steps.py.
#pragma once

#include "formula/functions.h"

// A step's name, whether it takes `a` alone or `b` too, and its value. `A` is their type, float or
// double. A comparison gives 1 or 0.
#define BARACUDA_STEPS(STEP)                                         \
  STEP(detach, 1, a)                                                 \
  STEP(add, 2, a + b)                                                \
  STEP(sub, 2, a - b)                                                \
  STEP(mul, 2, (a * b))                                              \
  STEP(div, 2, math::divide(a, b))                                   \
  STEP(neg, 1, -a)                                                   \
  STEP(reciprocal, 1, math::divide(A{1}, a))                         \
  STEP(square, 1, (a * a))                                           \
  STEP(pow, 2, math::pow(a, b))                                      \
  STEP(abs, 1, std::abs(a))                                          \
  STEP(sign, 1, blend<A>(a > 0, 1, blend<A>(a < 0, -1, 0)))          \
  STEP(frac, 1, a - std::trunc(a))                                   \
  STEP(exp, 1, math::exp(a))                                         \
  STEP(log, 1, math::log(a))                                         \
  STEP(sqrt, 1, math::sqrt(a))                                       \
  STEP(rsqrt, 1, math::rsqrt(a))                                     \
  STEP(sin, 1, math::sin(a))                                         \
  STEP(cos, 1, math::cos(a))                                         \
  STEP(tanh, 1, math::tanh(a))                                       \
  STEP(sigmoid, 1, math::sigmoid(a))                                 \
  STEP(normal_cdf, 1, math::normal_cdf(a))                           \
  STEP(relu, 1, math::maximum<A>(a, 0))                              \
  STEP(leaky_relu, 2, blend(a > 0, a, (a * b)))                      \
  STEP(elu, 2, blend(a > 0, a, math::expm1(a) * b))                  \
  STEP(silu, 1, math::sigmoid(a) * a)                                \
  STEP(gelu, 1, math::normal_cdf(a) * a)                             \
  STEP(gelu_tanh, 1, math::sigmoid(math::gelu_cubic(a)) * a)         \
  STEP(unit_softplus, 2, blend(a > b, a, math::log1p(math::exp(a)))) \
  STEP(clamp_min, 2, math::maximum(a, b))                            \
  STEP(clamp_max, 2, math::minimum(a, b))                            \
  STEP(minimum, 2, math::minimum(a, b))                              \
  STEP(maximum, 2, math::maximum(a, b))                              \
  STEP(gt, 2, blend<A>(a > b, 1, 0))                                 \
  STEP(ge, 2, blend<A>(a >= b, 1, 0))                                \
  STEP(lt, 2, blend<A>(a < b, 1, 0))                                 \
  STEP(le, 2, blend<A>(a <= b, 1, 0))                                \
  STEP(eq, 2, blend<A>(a == b, 1, 0))                                \
  STEP(ne, 2, blend<A>(a != b, 1, 0))                                \
  STEP(eq_or_nan, 2, blend<A>((a == b) | (a != a), 1, 0))            \
  STEP(if_true, 2, blend<A>(a != 0, b, 0))                           \
  STEP(if_false, 2, blend<A>(a != 0, 0, b))                          \
  STEP(either, 2, math::bitwise_or(a, b))                            \
  STEP(to_float16, 1, math::round_to<Float16>(a))                    \
  STEP(to_bfloat16, 1, math::round_to<BFloat16>(a))                  \
  STEP(to_float32, 1, math::round_to<float>(a))                      \
  STEP(to_float64, 1, a)                                             \
  STEP(relu_backward, 2, blend<A>(a <= 0, 0, b))                     \
  STEP(leaky_relu_slope, 2, blend<A>(a > 0, 1, b))                   \
  STEP(sigmoid_backward, 2, (1 - a) * b * a)                         \
  STEP(softplus_slope, 2, blend<A>(a > b, 1, math::sigmoid(a)))      \
  STEP(tanh_backward, 2, (1 - a * a) * b)

namespace baracuda {

#define BARACUDA_STEP_NAME(name, arity, value) name,
enum class Step : uint8_t { BARACUDA_STEPS(BARACUDA_STEP_NAME) };
#undef BARACUDA_STEP_NAME

#define BARACUDA_STEP_COUNT(name, arity, value) +1
constexpr int kStepCount = BARACUDA_STEPS(BARACUDA_STEP_COUNT);
#undef BARACUDA_STEP_COUNT

// For these `b` must be a number, which spares the GPU a register for each of its elements.
BARACUDA_INLINE constexpr bool has_setting(Step step) {
  return step == Step::pow || step == Step::leaky_relu || step == Step::leaky_relu_slope ||
         step == Step::elu || step == Step::unit_softplus || step == Step::softplus_slope;
}

template <Step kStep, class A>
BARACUDA_INLINE A compute(A a, [[maybe_unused]] A b) {
#define BARACUDA_STEP_VALUE(name, arity, value) \
  if constexpr (kStep == Step::name) return value;
  BARACUDA_STEPS(BARACUDA_STEP_VALUE)
#undef BARACUDA_STEP_VALUE
}

// Calls `body(arity, function)` with the step as a function of two `A`, and its arity as a type.
template <class A, class Body>
BARACUDA_INLINE void switch_step(Step step, const Body& body) {
#define BARACUDA_STEP_CASE(name, arity, value)        \
  case Step::name:                                    \
    return body(std::integral_constant<int, arity>{}, \
                [](A a, A b) { return compute<Step::name>(a, b); });
  switch (step) { BARACUDA_STEPS(BARACUDA_STEP_CASE) }
#undef BARACUDA_STEP_CASE
  __builtin_unreachable();
}

}  // namespace baracuda
