/* The passes over per-trajectory gradients that `native_accumulator.py` needs, in double.
   Gradients are [estimator, trajectory, parameter], and are read in slabs of SLAB parameters. */

#define SLAB 512 /* As long as a sketch. */
#define WIDTH (REGISTER_BYTES / 8)
typedef double wide __attribute__((vector_size(REGISTER_BYTES), aligned(1)));
typedef real_lane narrow __attribute__((vector_size(WIDTH * REAL_BYTES), aligned(1)));

/* Runs `many` on whole vectors, and `one` on the entries that are left. */
#define ALONG(size, many, one) \
    { long i = 0; for (; i + WIDTH <= (size); i += WIDTH) { many; } for (; i < (size); i++) { one; } }
#define W(x) (*(wide *)((x) + i))
#define WIDENED(x) CAST(*(const narrow *)((x) + i), wide)

INLINE long least(long a, long b) { return a < b ? a : b; }

INLINE double dot(const double *a, const double *b, long size) {
    wide sums[4] = {0};
    long i = 0;
    for (; i + 4 * WIDTH <= size; i += 4 * WIDTH)
        UNROLLED for (int k = 0; k < 4; k++) sums[k] += W(a + k * WIDTH) * W(b + k * WIDTH);
    for (; i + WIDTH <= size; i += WIDTH) sums[0] += W(a) * W(b);
    wide all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double lanes[WIDTH];
    UNROLLED for (int k = 0; k < WIDTH; k++) lanes[k] = all[k];
    UNROLLED for (int half = WIDTH / 2; half; half /= 2)
        UNROLLED for (int k = 0; k < half; k++) lanes[k] += lanes[k + half];
    for (; i < size; i++) lanes[0] += a[i] * b[i];
    return lanes[0];
}

/* Add the inner products of `count` slabs to a symmetric matrix. */
static void add_products(const double *slabs, long count, long size, double *matrix) {
    for (long a = 0; a < count; a++)
        for (long b = 0; b <= a; b++)
            matrix[b * count + a] = matrix[a * count + b] += dot(slabs + a * SLAB, slabs + b * SLAB, size);
}

EXPORT void products(const real_lane *gradients, long count, long estimator_stride, long rows,
                     long row_stride, long size, double *slabs, double *out) {
    for (long row = 0; row < rows; row++, out += count * count)
        for (long first = 0; first < size; first += SLAB) {
            long length = least(SLAB, size - first);
            for (long k = 0; k < count; k++) {
                const real_lane *x = gradients + k * estimator_stride + row * row_stride + first;
                double *slab = slabs + k * SLAB;
                ALONG(length, W(slab) = WIDENED(x), slab[i] = x[i])
            }
            add_products(slabs, count, length, out);
        }
}

/* For the gradients less `origin`: their `sum`, and their inner products within each segment.
   Also each one's sketch [trajectory, estimator, sketch]. */
EXPORT void absorb(const real_lane *gradients, long count, long estimator_stride, long rows,
                   long row_stride, long size, double *slabs, const long *edges,
                   const real_lane *signs, const real_lane *origin, double *sum, double *squares,
                   double *sketches) {
    long sketched = least(size, SLAB), segment = 0;
    for (long first = 0; first < size; first += SLAB) {
        long length = least(SLAB, size - first), last = first + length;
        while (edges[segment + 1] <= first) segment++;
        for (long row = 0; row < rows; row++) {
            for (long k = 0; k < count; k++) {
                const real_lane *x = gradients + k * estimator_stride + row * row_stride + first;
                const real_lane *base = origin + k * size + first, *sign = signs + first;
                double *slab = slabs + k * SLAB, *total = sum + k * size + first;
                double *sketch = sketches + (row * count + k) * sketched;
                ALONG(length,
                      wide d = W(slab) = WIDENED(x) - WIDENED(base);
                      W(total) += d;
                      W(sketch) = WIDENED(x) * WIDENED(sign) + (first ? W(sketch) : (wide){0}),
                      double d = slab[i] = (double)x[i] - base[i];
                      total[i] += d;
                      sketch[i] = x[i] * sign[i] + (first ? sketch[i] : 0))
            }
            for (long s = segment, from = first; from < last; from = edges[++s])
                add_products(slabs + from - first, count, least(edges[s + 1], last) - from,
                             squares + s * count * count);
        }
    }
}

/* Each group's sum of sketches, and the inner products of each sketch less their `mean`. */
EXPORT void compare(const double *sketches, long rows, long count, long size, const long *groups,
                    const double *mean, double *slabs, double *group_sums, double *out) {
    for (long row = 0; row < rows; row++, out += count * count) {
        for (long k = 0; k < count; k++, sketches += size) {
            const double *centre = mean + k * size;
            double *slab = slabs + k * SLAB, *sum = group_sums + (groups[row] * count + k) * size;
            ALONG(size, W(sum) += W(sketches); W(slab) = W(sketches) - W(centre),
                  sum[i] += sketches[i]; slab[i] = sketches[i] - centre[i])
        }
        add_products(slabs, count, size, out);
    }
}
