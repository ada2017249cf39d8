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

/* Add the inner products of `count` slabs to a symmetric matrix. */
static void add_products(const double *slabs, long count, long size, double *matrix) {
    for (long a = 0; a < count; a++)
        for (long b = 0; b <= a; b++)
            matrix[b * count + a] = matrix[a * count + b] += dot(slabs + a * SLAB, slabs + b * SLAB, size);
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
