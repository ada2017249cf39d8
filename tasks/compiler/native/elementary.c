/* The functions that kernels call, in the names of floats.h.

   The common ones reduce their argument and sum a Taylor series, to within a few units in the last
   place. The rare ones, and rare arguments, go to the C library one lane at a time. */

#define LIBRARY(name) BY_WIDTH(__builtin_##name##f, __builtin_##name)
#define DIGITS BY_WIDTH(23, 52)
#define BIAS BY_WIDTH(127, 1023)
#define INFINITE ((S)UNBOUNDED)
#define PI 3.14159265358979323846

INLINE V signed_as(V size, V x) { return (V)((Bits)size | ((Bits)x & (Bits)all(-0.0))); }
INLINE V within(V x, S low, S high) {
#if REGISTER_BYTES == 32 && FLOAT_BYTES == 4 && REAL_BYTES == 4
    /* These too pass on a NaN, as their second argument. */
    return __builtin_ia32_maxps256(all(low), __builtin_ia32_minps256(all(high), x));
#else
    return pick(x < low, all(low), pick(x > high, all(high), x));
#endif
}

#define BY_LANE(f, ...) ({ V y; EACH(LANES) y[i] = LIBRARY(f)(__VA_ARGS__); y; })
#define FROM_LIBRARY(f) V NAME(f)(V x) { return BY_LANE(f, x[i]); }
FROM_LIBRARY(sqrt)
FROM_LIBRARY(sinh)
FROM_LIBRARY(cosh)
FROM_LIBRARY(asinh)
FROM_LIBRARY(atanh)
V NAME(hypot)(V a, V b) { return BY_LANE(hypot, a[i], b[i]); }
V NAME(fmod)(V a, V b) { return BY_LANE(fmod, a[i], b[i]); }

/* Rounding. Adding this leaves the nearest integer in a number's last bits. */
#define SHIFT ((S)(3LL << (DIGITS - 1)))

V NAME(round)(V x) {
    S whole = (S)(1LL << DIGITS);
    return pick(size_of(x) < whole, signed_as((size_of(x) + whole) - whole, x), x);
}
V NAME(floor)(V x) { V y = NAME(round)(x); return pick(y > x, y - 1, y); }
V NAME(ceil)(V x) { return -NAME(floor)(-x); }
V NAME(trunc)(V x) { return signed_as(NAME(floor)(size_of(x)), x); }

/* The sum of x^k / (first + stride k)! for k below count. */
INLINE V factorial_series(V x, int first, int stride, int count) {
    static const double factorial[] = {
        1, 1, 2, 6, 24, 120, 720, 5040, 40320, 362880, 3628800, 39916800, 479001600, 6227020800,
        87178291200, 1307674368000, 20922789888000, 355687428096000};
    V sum = all(1 / factorial[first + stride * (count - 1)]);
    UNROLLED for (int k = count - 2; k >= 0; k--)
        sum = sum * x + (S)(1 / factorial[first + stride * k]);
    return sum;
}

/* The sum of x^k / (2k + 3) for k below count. */
INLINE V odd_series(V x, int count) {
    V sum = all(1.0 / (2 * count + 1));
    UNROLLED for (int k = count - 2; k >= 0; k--) sum = sum * x + (S)(1.0 / (2 * k + 3));
    return sum;
}

/* The first part has so few digits that its product with an exponent is exact. */
#define LN2_HIGH ((S)BY_WIDTH(0x1.62ep-1, 0x1.62e42feep-1))
#define LN2_LOW ((S)BY_WIDTH(3.194618494530942e-05, 1.9082149292705877e-10))

INLINE V two_to(Bits k) { return (V)((k + BIAS) << DIGITS); }

/* exp(r) - 1, where x = r + k log 2. */
INLINE V reduced_exp(V x, Bits *k) {
    V shifted = x * (S)1.4426950408889634 + SHIFT, n = shifted - SHIFT;
    V r = x - n * LN2_HIGH - n * LN2_LOW;
    *k = (Bits)shifted - (Bits)all(SHIFT);
    return r + r * r * factorial_series(r, 2, 1, BY_WIDTH(6, 12));
}

V NAME(exp)(V x) {
    Bits k;
    V y = reduced_exp(within(x, BY_WIDTH(-105, -746), BY_WIDTH(89, 710)), &k) + 1;
    /* In two factors, which reach both the subnormal numbers and infinity. */
    return y * two_to(k >> 1) * two_to(k - (k >> 1));
}

V NAME(expm1)(V x) {
    Bits k;
    V y = reduced_exp(within(x, -50, BY_WIDTH(89, 710)), &k), half = two_to(k >> 1);
    V rest = two_to(k - (k >> 1));
    return pick(x > 50, (y + 1) * half * rest, y * (half * rest) + (half * rest - 1));
}

V NAME(log)(V x) {
    Bits tiny = x < (S)BY_WIDTH(0x1p-126, 0x1p-1022);
    Bits bits = (Bits)pick(tiny, x * (S)0x1p60, x);
    /* x = m 2^k, with m between the roots of 1/2 and 2. */
    Bits k = (bits - (Bits)all(0.7071067811865476)) >> DIGITS;
    V f = (V)(bits - (k << DIGITS)) - 1, s = f / (f + 2);
    V n = (V)(k - (tiny & 60) + (Bits)all(SHIFT)) - SHIFT;
    V y = n * LN2_HIGH + (f - s * (f - 2 * s * s * odd_series(s * s, BY_WIDTH(4, 10))) + n * LN2_LOW);
    y = pick(x == 0, all(-INFINITE), pick(x < 0, all(NOT_A_NUMBER), y));
    return pick(x < INFINITE, y, x);
}

V NAME(log1p)(V x) {
    V u = x + 1, y = NAME(log)(u);
    return pick((u > 0) & (u < INFINITE), y + (x - (u - 1)) / u, y);
}

V NAME(sigmoid)(V x) { return 1 / (1 + NAME(exp)(-x)); }
V NAME(softplus)(V x, V threshold) { return pick(x > threshold, x, NAME(log1p)(NAME(exp)(x))); }

V NAME(tanh)(V x) {
#if FLOAT_BYTES == 4
    /* A ratio fitted to a relative error of 2e-8, up to 9. Where tanh rounds to 1, it rises
       above 1. */
    x = within(x, -12, 12);
    V q = x * x;
    V top = (((1.33842864e-08f * q + 2.06358194e-05f) * q + 0.00349745751f) * q + 0.133826871f) * q;
    V bottom = (((7.79024739e-07f * q + 0.000328851706f) * q + 0.0258843603f) * q + 0.467160084f) * q;
    return within(x * (top + 1) / (bottom + 1), -1, 1);
#else
    V e = NAME(expm1)(-2 * size_of(x));
    return signed_as(size_of(e / (e + 2)), x);
#endif
}

V NAME(erf)(V x) {
#if FLOAT_BYTES == 4
    /* Interpolants at Chebyshev points: of erf(x) / x below 1, and of erfc(x) exp(x²) above. */
    static const float near[] = {
        7.87587511e-05, -0.00080168643, 0.00518908743, -0.026854212, 0.112835947,
        -0.376126267, 1.12837917};
    static const float far[] = {
        -0.00593402257, 0.0109451338, 0.0613541489, -0.286535607, 0.529070574,
        -0.485939507, 0.0458379091, 0.55847992, 0.000305017748};
    V q = x * x, t = 1 / within(size_of(x), 1, 4), small = all(0), large = all(0);
    UNROLLED EACH(7) small = small * q + near[i];
    UNROLLED EACH(9) large = large * t + far[i];
    return pick(q < 1, x * small, signed_as(1 - large * NAME(exp)(-q), x));
#else
    return BY_LANE(erf, x[i]);
#endif
}

/* Each lane's result depends on that lane alone. */
#define PATCHED(y, rare, ...) ({ Bits m = rare; any(m) ? pick(m, BY_LANE(__VA_ARGS__), y) : y; })

/* The parts of pi / 2 give exact products up to REDUCIBLE. */
#define REDUCIBLE ((S)BY_WIDTH(6000, 1e6))
APART void far_sincos(V x, V *y) {
    y[0] = PATCHED(y[0], size_of(x) > REDUCIBLE, sin, x[i]);
    y[1] = PATCHED(y[1], size_of(x) > REDUCIBLE, cos, x[i]);
}

void NAME(sincos)(V x, V *y) {
    V shifted = x * (S)(2 / PI) + SHIFT, n = shifted - SHIFT;
    V r = x - n * (S)BY_WIDTH(0x1.922p+0, 0x1.921fb544p+0) - n * (S)BY_WIDTH(-0x1.2aep-18, 0x1.0b4611a6p-34);
    r = r - n * (S)BY_WIDTH(-0x1.deap-31, 0x1.3198a2ep-69) - n * (S)BY_WIDTH(0x1.184698p-44, 0x1.b839a252049c1p-104);
    V q = -r * r;
    V odd = r + r * q * factorial_series(q, 3, 2, BY_WIDTH(4, 8));
    V even = 1 + q * factorial_series(q, 2, 2, BY_WIDTH(5, 8));
    UNROLLED EACH(2) {
        Bits k = (Bits)shifted + (int)i;
        y[i] = (V)((Bits)pick((k & 1) == 0, odd, even) ^ ((k & 2) << (8 * FLOAT_BYTES - 2)));
    }
    if (any(size_of(x) > REDUCIBLE)) far_sincos(x, y);
}
V NAME(sin)(V x) { V y[2]; NAME(sincos)(x, y); return y[0]; }
V NAME(cos)(V x) { V y[2]; NAME(sincos)(x, y); return y[1]; }
V NAME(tan)(V x) { V y[2]; NAME(sincos)(x, y); return y[0] / y[1]; }

V NAME(atan)(V x) {
    /* From the nearest multiple of pi / 4, the tangent is at most that of pi / 8. */
    V a = size_of(x);
    Bits middle = a > (S)0.41421356237309503, far = a > (S)2.414213562373095;
    V r = pick(far, all(-1), pick(middle, a - 1, a)) / pick(far, a, pick(middle, a + 1, all(1)));
    V base = pick(far, all(PI / 2), pick(middle, all(PI / 4), all(0)));
    return signed_as(base + (r - r * r * r * odd_series(-r * r, BY_WIDTH(8, 20))), x);
}

V NAME(atan2)(V a, V b) {
    V ratio = a / b, angle = NAME(atan)(size_of(ratio));
    V fast = signed_as(pick((Bits)b < 0, (S)PI - angle, angle), a);
    return PATCHED(fast, ratio != ratio, atan2, a[i], b[i]);
}

V NAME(asin)(V x) { return NAME(atan2)(x, NAME(sqrt)((1 - x) * (1 + x))); }
V NAME(acos)(V x) { return NAME(atan2)(NAME(sqrt)((1 - x) * (1 + x)), x); }

V NAME(pow)(V x, V p) {
    /* Small multiples of 1/2 take products and a root. */
    V twice = 2 * size_of(p), shifted = twice + SHIFT;
    Bits k = (Bits)shifted, simple = (shifted - SHIFT == twice) & (twice < 16);
    V fast = pick((k & 1) != 0, NAME(sqrt)(x), all(1)), factor = x;
    UNROLLED for (int bit = 2; bit < 16; bit *= 2, factor *= factor)
        fast = pick((k & bit) != 0, fast * factor, fast);
    fast = pick(p < 0, 1 / fast, fast);
    return PATCHED(fast, ~simple | (x == -INFINITE), pow, x[i], p[i]);
}
