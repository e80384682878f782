// The activation epilogue: the activation that the constant ACTIVATION selects, and its gradient.

// In the order of the activation names in the launch plans.
enum { IDENTITY, RELU, RELU6, LEAKY_RELU, SILU, GELU, GELU_TANH };

// SiLU and GELU are x * cdf(x), for a cumulative distribution function (CDF). This is its value and derivative.
struct Cdf {
  float value, derivative;
};

// The standard normal CDF, with an absolute error under 1e-7: formula 7.1.26 of Abramowitz and Stegun.
INLINE Cdf compute_normal_cdf(float x) {
  float gaussian = fast_exp2(x * x * (-0.5f * LOG2_E)), t = reciprocal(1.0f + 0.231641888f * fabs(x));
  float polynomial = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f)));
  float tail = gaussian * t * polynomial;
  return {x < 0.0f ? tail : 1.0f - tail, 0.39894228f * gaussian};
}

// sigmoid(u) and its derivative with respect to x.
INLINE Cdf compute_logistic_cdf(float u, float du_dx) {
  float value = reciprocal(1.0f + fast_exp2(-u * LOG2_E));
  return {value, value * (1.0f - value) * du_dx};
}

INLINE Cdf compute_cdf(float x) {
  constexpr float LINEAR = 1.59576912f, CUBIC = LINEAR * 0.044715f;
  return ACTIVATION == GELU   ? compute_normal_cdf(x)
                              : ACTIVATION == SILU ? compute_logistic_cdf(x, 1.0f)
                              : compute_logistic_cdf(x * (LINEAR + CUBIC * x * x), LINEAR + 3.0f * CUBIC * x * x);
}

INLINE float apply_activation(float x, float negative_slope) {
  if (ACTIVATION == IDENTITY) return x;
  if (ACTIVATION == LEAKY_RELU) return x * (x > 0.0f ? 1.0f : negative_slope);
  if (ACTIVATION <= RELU6) return x <= 0.0f ? 0.0f : ACTIVATION == RELU6 && x >= 6.0f ? 6.0f : x;
  return x * compute_cdf(x).value;
}

INLINE float compute_activation_gradient(float x, float cotangent, float negative_slope) {
  if (ACTIVATION == IDENTITY) return cotangent;
  if (ACTIVATION == LEAKY_RELU) return cotangent * (x > 0.0f ? 1.0f : negative_slope);
  if (ACTIVATION <= RELU6) return x <= 0.0f || (ACTIVATION == RELU6 && x >= 6.0f) ? 0.0f : cotangent;
  Cdf cdf = compute_cdf(x);
  return cotangent * (cdf.value + x * cdf.derivative);
}
