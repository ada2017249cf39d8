/* For hand-written loops along arrays of doubles, with the index `i`. */

#define WIDTH (REGISTER_BYTES / 8)
typedef double wide __attribute__((vector_size(REGISTER_BYTES), aligned(1)));
typedef long long wide_bits __attribute__((vector_size(REGISTER_BYTES)));

#define W(x) (*(wide *)((x) + i))
#define KEPT(test, x) ((wide)((wide_bits)(test) & (wide_bits)(x)))
/* Runs `many` on whole vectors, and `one` on the entries that are left. */
#define ALONG(size, many, one) \
    { \
        long i = 0; \
        for (; i + WIDTH <= (size); i += WIDTH) { many; } \
        for (; i < (size); i++) { one; } \
    }

INLINE double sum_of(wide x) {
    double lanes[WIDTH];
    UNROLLED EACH(WIDTH) lanes[i] = x[i];
    UNROLLED for (int half = WIDTH / 2; half; half /= 2) UNROLLED EACH(half) lanes[i] += lanes[i + half];
    return lanes[0];
}

static inline double dot(const double *a, const double *b, long size) {
    wide sums[4] = {0};
    long i = 0;
    for (; i + 4 * WIDTH <= size; i += 4 * WIDTH)
        UNROLLED for (int k = 0; k < 4; k++) sums[k] += W(a + k * WIDTH) * W(b + k * WIDTH);
    for (; i + WIDTH <= size; i += WIDTH) sums[0] += W(a) * W(b);
    double sum = i ? sum_of((sums[0] + sums[1]) + (sums[2] + sums[3])) : 0;
    for (; i < size; i++) sum += a[i] * b[i];
    return sum;
}
