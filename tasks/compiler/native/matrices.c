/* Each lane's own small linear system. A matrix lies row by row.

   It follows floats.h or threads.c, and is compiled for each size and kind of factors, which
   `for_system` in toolchain.py sets. Loops are then written out, and a column stays in registers. */

enum { n = SIZE };
#undef FOR
#if SIZE <= 16
#define FOR(k, first, stop) UNROLLED for (int k = first; k < (stop); k++)
#else
#define FOR(k, first, stop) for (int k = first; k < (stop); k++)
#endif

/* Entry (k, j) of the triangle is `t[k * down + j * across]`, and entry k of x is `x[k * way]`.
   A reciprocal need not wait for the unknowns before it, as a division would. */
INLINE void substitute(Entries t, int down, int across, int unit, V *x, int way) {
    FOR(k, 0, n) {
        if (!unit) x[k * way] *= 1 / t[k * (down + across)];
        FOR(j, k + 1, n) x[j * way] = NAME(FNMA)(x[k * way], t[j * down + k * across], x[j * way]);
    }
}

INLINE void lower(Entries f, int transposed, int unit, V *x) {
    substitute(f, transposed ? 1 : n, transposed ? n : 1, unit, x, 1);
}

INLINE void upper(Entries f, int transposed, int unit, V *x) {
    substitute(f + (n * n - 1), transposed ? -1 : -n, transposed ? -n : -1, unit, x + (n - 1), -1);
}

#if LU
/* After the triangles L and U come each step's pivot row; whether any lane exchanged rows; and 1
   where the matrix is singular to rounding. */
enum { PIVOTS = n * n, MOVED = PIVOTS + n, SINGULAR };

INLINE void exchange(Bits m, V *a, V *b) {
    V first = *a;
    *a = pick(m, *b, first), *b = pick(m, first, *b);
}

/* Row k changes places with the later row that is largest in column k. */
APART void pivot(Entries f, int k) {
    V best = size_of(f[k * n + k]), row = all(k);
    for (int j = k + 1; j < n; j++) {
        V size = size_of(f[j * n + k]);
        row = pick(size > best, all(j), row), best = pick(size > best, size, best);
    }
    f[PIVOTS + k] = row, f[MOVED] = all(1);
    for (int j = k + 1; j < n; j++)
        if (any(row == (S)j)) EACH(n) exchange(row == (S)j, &f[k * n + i], &f[j * n + i]);
}

/* Gaussian elimination with partial pivoting, column by column. */
void SIZED(factor)(Entries a, Entries f) {
    FOR(k, 0, n) FOR(j, 0, n) f[k * n + j] = a[k * n + j];
    Bits singular = {0};
    f[MOVED] = all(0);
    FOR(k, 0, n) {
        V x[n], cancelled = all(0);
        Bits larger = {0};
        FOR(j, 0, n) x[j] = f[j * n + k];
        FOR(i, 0, k) FOR(j, i + 1, n) x[j] = NAME(FNMA)(x[i], f[j * n + i], x[j]);
        FOR(j, 0, n) f[j * n + k] = x[j];
        FOR(j, k + 1, n) larger |= size_of(x[j]) > size_of(x[k]);
        f[PIVOTS + k] = all(k);
        if (any(larger)) pivot(f, k);
        V corner = f[k * n + k];
        FOR(i, 0, k) cancelled += size_of(f[k * n + i] * f[i * n + k]);
        singular |= size_of(corner) <= cancelled * (S)(n * BY_WIDTH(0x1p-23, 0x1p-52));
        FOR(j, k + 1, n) f[j * n + k] /= corner;
    }
    f[SINGULAR] = pick(singular, all(1), all(0));
}

/* The exchanges of rows, or their undoing. */
APART void permute(Entries f, int backwards, Entries x) {
    EACH(n) {
        int k = backwards ? n - 1 - i : i;
        if (any(f[PIVOTS + k] != (S)k))
            for (int j = k + 1; j < n; j++) exchange(f[PIVOTS + k] == (S)j, &x[k], &x[j]);
    }
}
#endif

void SIZED(solve)(int transposed, Entries f, Entries b, Entries y) {
    V x[n];
    FOR(k, 0, n) y[k] = b[k];
#if LU
    if (first_lane(f[MOVED]) && !transposed) permute(f, 0, y);
#endif
    FOR(k, 0, n) x[k] = y[k];
#if LU
    if (transposed) lower(f, 1, 0, x), upper(f, 1, 1, x);
    else lower(f, 0, 1, x), upper(f, 0, 0, x);
#elif CHOLESKY
    lower(f, 0, 0, x), upper(f, 1, 0, x);
#else
    if (transposed) upper(f, 1, 0, x);
    else lower(f, 0, 0, x);
#endif
    FOR(k, 0, n) y[k] = x[k];
#if LU
    if (first_lane(f[MOVED]) && transposed) permute(f, 1, y);
#endif
}
