/* A shared matrix times each lane's vector. It follows elementary.c, and uses its names.
   The weight of row k and column j is `w[k * down + j * across]`. */

/* A few lines at a time, since the processor would stall on many. */
INLINE void fetch(Ahead *ahead, int rows) {
    const char *next = ahead->next;
    for (; rows-- && next < ahead->end; next += 64) __builtin_prefetch(next);
    ahead->next = next;
}

/* An addition takes several cycles, so each loop keeps several sums going, in registers. */
INLINE V one_row(const S *w, long columns, long across, const V *x) {
    V sum[4] = {all(0), all(0), all(0), all(0)};
    long j = 0;
    for (; j + 4 <= columns; j += 4)
        UNROLLED for (int k = 0; k < 4; k++) sum[k] += w[(j + k) * across] * x[j + k];
    for (; j < columns; j++) sum[0] += w[j * across] * x[j];
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

/* Up to 8 rows. The last stands in for those that are missing. */
INLINE void some_rows(long count, const S *w, long columns, long down, long across, const V *x, V *y) {
    V sum[8];
    UNROLLED for (int k = 0; k < 8; k++) sum[k] = all(0);
    for (long j = 0; j < columns; j++, w += across) {
        V entry = x[j];
        UNROLLED for (int k = 0; k < 8; k++) sum[k] += w[(k < count ? k : count - 1) * down] * entry;
    }
    UNROLLED for (int k = 0; k < 8; k++) if (k < count) y[k] = sum[k];
}

#if FLOAT_BYTES == 4
/* Above, each product loads a weight, and those loads limit the speed. Here one load spreads two
   neighbouring weights over the even and the odd lanes, and serves two products. */
typedef unsigned long long Pair __attribute__((aligned(1)));
typedef unsigned long long Pairs __attribute__((vector_size(sizeof(V))));
#define MOST_COLUMNS 512

/* From (a0 a1 a2 a3) and (b0 b1 b2 b3) to (a0 b0 a2 b2) and (a1 b1 a3 b3), or back. */
INLINE void interleave(V a, V b, V *out) {
    out[0] = (V)((Pairs)a << 32 >> 32 | (Pairs)b << 32);
    out[1] = (V)((Pairs)a >> 32 | (Pairs)b >> 32 << 32);
}

/* A pair is two rows of one column if `upright`, and else two columns of one row. */
INLINE void some_pairs(int count, int upright, const S *w, long terms, long down, long across,
                       const V *x, V *y) {
    V even[6], odd[6], found[2];
    UNROLLED for (int k = 0; k < count; k++) even[k] = odd[k] = all(0);
    for (; terms--; w += across, x += 2)
        UNROLLED for (int k = 0; k < count; k++) {
            V pair = (V)(*(const Pair *)(w + k * down) + (Pairs){0});
            even[k] += pair * x[0];
            odd[k] += pair * x[1];
        }
    UNROLLED for (int k = 0; k < count; k++) {
        interleave(even[k], odd[k], upright ? y + 2 * k : found);
        if (!upright) y[k] = found[0] + found[1];
    }
}

/* Gives the number of rows that it has done. */
INLINE long by_pairs(int upright, const S *w, long count, long terms, long down, long across,
                     const V *x, V *y, Ahead *ahead) {
    V spread[2 * MOST_COLUMNS] __attribute__((aligned(64)));
    EACH(terms) interleave(x[upright ? i : 2 * i], x[upright ? i : 2 * i + 1], spread + 2 * i);
    long k = 0;
#define BY(n) some_pairs(n, upright, w + k * down, terms, down, across, spread, y + (k << upright))
    for (; k + 6 <= count; k += 6) fetch(ahead, 6 << upright), BY(6);
    for (; k + 4 <= count; k += 4) BY(4);
    return k << upright;
}
#endif

void NAME(dense)(const S *w, long rows, long columns, long down, long across, const V *x, V *y,
                 Ahead *ahead) {
    long k = 0;
#if FLOAT_BYTES == 4
    if (rows >= 8 && columns >= 8 && columns <= MOST_COLUMNS) {
        if (down == 1)
            k = by_pairs(1, w, rows / 2, columns, 2, across, x, y, ahead);
        else if (across == 1 && columns % 2 == 0)
            k = by_pairs(0, w, rows, columns / 2, down, 2, x, y, ahead);
    }
#endif
    for (; k + 8 <= rows; k += 8) {
        if (columns >= 8) fetch(ahead, 8);
        some_rows(8, w + k * down, columns, down, across, x, y + k);
    }
    if (rows - k > 3) return some_rows(rows - k, w + k * down, columns, down, across, x, y + k);
    for (; k < rows; k++) y[k] = one_row(w + k * down, columns, across, x);
}
