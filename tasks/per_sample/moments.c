/* The passes over per-trajectory gradients that `native_accumulator.py` needs, in double.
   Gradients are [estimator, trajectory, parameter], and are read in slabs of SLAB parameters. */

#define SLAB 512 /* As long as a sketch. */
typedef real_lane narrow __attribute__((vector_size(WIDTH * REAL_BYTES), aligned(1)));
#define N(x) (*(const narrow *)((x) + i))

/* Lane by lane, which gcc makes one instruction. It would CAST each half on its own. */
INLINE wide widened(narrow x) {
    wide y;
    UNROLLED EACH(WIDTH) y[i] = x[i];
    return y;
}

INLINE long least(long a, long b) { return a < b ? a : b; }

/* Add the inner products of slabs a and a + 1 with b and b + 1, for which each load serves twice.
   The last slab stands in for one that is missing. */
INLINE void add_four(const double *slabs, long a, long b, long count, long size, double *matrix) {
    const double *x[2], *y[2];
    UNROLLED EACH(2) {
        x[i] = slabs + least(a + i, count - 1) * SLAB;
        y[i] = slabs + least(b + i, count - 1) * SLAB;
    }
    wide sums[2][4] = {0};
    long i = 0;
    for (; i + 2 * WIDTH <= size; i += 2 * WIDTH)
        UNROLLED for (int k = 0; k < 8; k++)
            sums[k / 4][k % 4] += W(x[k / 2 % 2] + k / 4 * WIDTH) * W(y[k % 2] + k / 4 * WIDTH);
    UNROLLED for (int k = 0; k < 4; k++) {
        long row = a + k / 2, column = b + k % 2;
        if (row >= count || column > row) continue;
        double sum = sum_of(sums[0][k] + sums[1][k]);
        for (long j = i; j < size; j++) sum += x[k / 2][j] * y[k % 2][j];
        matrix[column * count + row] = matrix[row * count + column] += sum;
    }
}

/* Add the inner products of `count` slabs to a symmetric matrix. */
static void add_products(const double *slabs, long count, long size, double *matrix) {
    for (long a = 0; a < count; a += 2) {
        for (long b = 0; b < a; b += 2) add_four(slabs, a, b, count, size, matrix);
        add_four(slabs, a, a, count, size, matrix); /* Apart, so that it loads each slab once. */
    }
}

/* Each trajectory's inner products, and its sketch [trajectory, estimator, sketch]. */
EXPORT void measure(const real_lane *gradients, long count, long estimator_stride, long rows,
                    long row_stride, long size, double *slabs, const real_lane *signs, double *out,
                    double *sketches) {
    long sketched = least(size, SLAB);
    for (long row = 0; row < rows; row++, out += count * count, sketches += count * sketched) {
        __builtin_memset(sketches, 0, count * sketched * sizeof(double));
        for (long first = 0; first < size; first += SLAB) {
            long length = least(SLAB, size - first);
            for (long k = 0; k < count; k++) {
                const real_lane *x = gradients + k * estimator_stride + row * row_stride + first;
                const real_lane *sign = signs + first;
                double *slab = slabs + k * SLAB, *sketch = sketches + k * sketched;
                /* The signs cancel in the inner products. */
                ALONG(length,
                      __builtin_prefetch(x + SLAB + i);
                      W(sketch) += W(slab) = widened(N(x) * N(sign)),
                      sketch[i] += slab[i] = x[i] * sign[i])
            }
            add_products(slabs, count, length, out);
        }
    }
}

/* For the gradients less `origin`: their `sum`, and their inner products within each segment. */
EXPORT void absorb(const real_lane *gradients, long count, long estimator_stride, long rows,
                   long row_stride, long size, double *slabs, const long *edges,
                   const double *origin, double *sum, double *squares) {
    for (long first = 0, segment = 0; first < size; first += SLAB) {
        long length = least(SLAB, size - first), last = first + length;
        while (edges[segment + 1] <= first) segment++;
        for (long row = 0; row < rows; row++) {
            for (long k = 0; k < count; k++) {
                const real_lane *x = gradients + k * estimator_stride + row * row_stride + first;
                const double *base = origin + k * size + first;
                double *slab = slabs + k * SLAB, *total = sum + k * size + first;
                /* The processor does not foresee the jump to the next trajectory. */
                ALONG(length,
                      __builtin_prefetch(x + row_stride + i);
                      wide d = W(slab) = widened(N(x)) - W(base);
                      W(total) += d,
                      total[i] += slab[i] = x[i] - base[i])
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
