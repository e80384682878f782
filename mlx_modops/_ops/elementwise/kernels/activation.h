// An activation or, with IS_BINARY, its gradient for a cotangent.
#include "activation_epilogue.h"
#include "pointwise.h"

struct ActivationFunctor {
  float negative_slope;

  INLINE float apply(int index, float x, float cotangent) {
    return IS_BINARY ? compute_activation_gradient(x, cotangent, negative_slope) : apply_activation(x, negative_slope);
  }
};

INLINE void run(ThreadContext context, Sizes sizes, StridedArray<T> input, StridedArray<T> cotangent,
                GLOBAL T* result) {
  map_elements(context, sizes, ActivationFunctor{sizes.negative_slope}, input, cotangent, result);
}
