/* Each lane's own small linear system. It follows elementary.c or threads.c, and uses their names.
   A matrix of n rows lies row by row. */

INLINE void exchange(Bits m, V *a, V *b) {
    V first = *a;
    *a = pick(m, *b, first), *b = pick(m, first, *b);
}

/* Gaussian elimination with partial pivoting. `f` gets the triangles L and U; each step's pivot row;
   whether any lane exchanged rows at that step; and 1 where the matrix is singular to rounding. */
void NAME(factor)(long n, Entries a, Entries f) {
    Entries pivots = f + n * n, moved = pivots + n;
    V singular = all(0);
    EACH(n * n) f[i] = a[i];
    for (long k = 0; k < n; k++) {
        Entries own = f + k * n;
        V best = size_of(own[k]), row = all(k), cancelled = all(0);
        for (long j = k + 1; j < n; j++) {
            V size = size_of(f[j * n + k]);
            row = pick(size > best, all(j), row), best = pick(size > best, size, best);
        }
        pivots[k] = row, moved[k] = all(any(row != (S)k));
        for (long j = k + 1; j < n && first_lane(moved[k]); j++)
            if (any(row == (S)j)) EACH(n) exchange(row == (S)j, &own[i], &f[j * n + i]);
        EACH(k) cancelled += size_of(own[i] * f[i * n + k]);
        singular = pick(best <= cancelled * (S)(n * BY_WIDTH(0x1p-23, 0x1p-52)), all(1), singular);
        for (long below = k + 1; below < n; below++) {
            Entries other = f + below * n;
            V ratio = other[k] /= own[k];
            for (long j = k + 1; j < n; j++) other[j] -= ratio * own[j];
        }
    }
    moved[n] = singular;
}

/* Entry (k, j) of the triangle is `t[k * down + j * across]`, and entry k of x is `x[k * way]`. */
INLINE void substitute(long n, Entries t, long down, long across, int unit, Entries x, long way) {
    for (long k = 0; k < n; k++, t = t + down) {
        V rest = x[k * way];
        EACH(k) rest -= t[i * across] * x[i * way];
        x[k * way] = unit ? rest : rest / t[k * across];
    }
}

INLINE void lower(long n, Entries f, int transposed, int unit, Entries x) {
    substitute(n, f, transposed ? 1 : n, transposed ? n : 1, unit, x, 1);
}

INLINE void upper(long n, Entries f, int transposed, int unit, Entries x) {
    substitute(n, f + (n * n - 1), transposed ? -1 : -n, transposed ? -n : -1, unit, x + (n - 1), -1);
}

INLINE void permute(long n, Entries pivots, long k, Entries x) {
    for (long j = k + 1; j < n && first_lane(pivots[n + k]); j++)
        exchange(pivots[k] == (S)j, &x[k], &x[j]);
}

void NAME(solve_lu)(long n, int transposed, Entries f, Entries b, Entries x) {
    EACH(n) x[i] = b[i];
    if (!transposed) EACH(n) permute(n, f + n * n, i, x);
    lower(n, f, transposed, !transposed, x);
    upper(n, f, transposed, transposed, x);
    if (transposed) EACH(n) permute(n, f + n * n, n - 1 - i, x);
}

void NAME(solve_cholesky)(long n, int transposed, Entries f, Entries b, Entries x) {
    EACH(n) x[i] = b[i];
    lower(n, f, 0, 0, x);
    upper(n, f, 1, 0, x);
}

void NAME(solve_lower)(long n, int transposed, Entries f, Entries b, Entries x) {
    EACH(n) x[i] = b[i];
    if (transposed) upper(n, f, 1, 0, x);
    else lower(n, f, 0, 0, x);
}
