/* What NVRTC knows without any header. */

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
struct Index { unsigned x; };
inline __attribute__((visibility("hidden"))) Index threadIdx, blockIdx;

#define BOTH(name, parameters, ...) \
    template <class T> static T name parameters { \
        if constexpr (sizeof(T) == 4) return __builtin_##name##f(__VA_ARGS__); \
        else return __builtin_##name(__VA_ARGS__); \
    }
#define ONE(f) BOTH(f, (T x), x)
#define TWO(f) BOTH(f, (T a, T b), a, b)
ONE(acos) ONE(asin) ONE(asinh) ONE(atan) ONE(atanh) ONE(ceil) ONE(cos) ONE(cosh) ONE(erf) ONE(exp)
ONE(expm1) ONE(fabs) ONE(floor) ONE(log) ONE(log1p) ONE(rint) ONE(sin) ONE(sinh) ONE(sqrt) ONE(tan)
ONE(tanh) ONE(trunc) TWO(atan2) TWO(fmod) TWO(hypot) TWO(pow) BOTH(fma, (T a, T b, T c), a, b, c)
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define fmaf __builtin_fmaf
#define sincosf __builtin_sincosf
static void sincos(double x, double *s, double *c) { *s = __builtin_sin(x), *c = __builtin_cos(x); }
