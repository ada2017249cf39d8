/* A shared matrix times each lane's vector. It follows elementary.c, and uses its names.
   The weight of row k and column j is `w[k * down + j * across]`. */

/* `count` rows, whose sums stay in registers. */
INLINE void some_rows(int count, const S *w, long columns, long down, long across, const V *x, V *y) {
    V sum[8];
    UNROLLED for (int k = 0; k < count; k++) sum[k] = all(0);
    for (long j = 0; j < columns; j++, w += across) {
        V entry = x[j];
        UNROLLED for (int k = 0; k < count; k++) sum[k] += w[k * down] * entry;
    }
    UNROLLED for (int k = 0; k < count; k++) y[k] = sum[k];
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

INLINE void by_pairs(int upright, const S *w, long count, long terms, long down, long across,
                     const V *x, V *y) {
    V spread[2 * MOST_COLUMNS] __attribute__((aligned(64)));
    EACH(terms) interleave(x[upright ? i : 2 * i], x[upright ? i : 2 * i + 1], spread + 2 * i);
    long k = 0;
#define BY(n) some_pairs(n, upright, w + k * down, terms, down, across, spread, y + (k << upright))
    for (; k + 6 <= count; k += 6) BY(6);
    for (; k + 4 <= count; k += 4) BY(4);
    for (; k < count; k++) BY(1);
}
#endif

void NAME(dense)(const S *w, long rows, long columns, long down, long across, const V *x, V *y) {
#if FLOAT_BYTES == 4
    if (8 <= columns && columns <= MOST_COLUMNS) {
        if (across == 1 && columns % 2 == 0) return by_pairs(0, w, rows, columns / 2, down, 2, x, y);
        if (down == 1 && rows % 2 == 0) return by_pairs(1, w, rows / 2, columns, 2, across, x, y);
    }
#endif
    long k = 0;
    for (; k + 8 <= rows; k += 8) some_rows(8, w + k * down, columns, down, across, x, y + k);
    for (; k + 2 <= rows; k += 2) some_rows(2, w + k * down, columns, down, across, x, y + k);
    if (k < rows) some_rows(1, w + k * down, columns, down, across, x, y + k);
}
