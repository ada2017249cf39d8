/* What elementary.c and dense.c define, for CUDA. matrices.c follows, and serves as it is. */

typedef BY_WIDTH(f32, f64) V, S;
typedef Strided<V> Entries;
typedef bool Bits;

INLINE V all(S x) { return x; }
INLINE V pick(Bits m, V a, V b) { return m ? a : b; }
INLINE V size_of(V x) { return fabs(x); }
INLINE int any(Bits m) { return m; }
INLINE S first_lane(V x) { return x; }

/* Many of these are long, and a copy at each use would take long to compile. */
#define OF_ONE(f) APART V NAME(f)(V x) { return f(x); }
#define OF_TWO(f) APART V NAME(f)(V a, V b) { return f(a, b); }
OF_ONE(acos) OF_ONE(asin) OF_ONE(asinh) OF_ONE(atan) OF_ONE(atanh) OF_ONE(cos) OF_ONE(cosh)
OF_ONE(erf) OF_ONE(exp) OF_ONE(expm1) OF_ONE(log) OF_ONE(log1p) OF_ONE(sin) OF_ONE(sinh)
OF_ONE(tan) OF_ONE(tanh) OF_TWO(atan2) OF_TWO(fmod) OF_TWO(hypot) OF_TWO(pow)
APART void NAME(sincos)(V x, Entries y) { BY_WIDTH(sincosf, sincos)(x, &y[0], &y[1]); }

INLINE V NAME(sqrt)(V x) { return sqrt(x); }
INLINE V NAME(round)(V x) { return rint(x); }
INLINE V NAME(floor)(V x) { return floor(x); }
INLINE V NAME(ceil)(V x) { return ceil(x); }
INLINE V NAME(trunc)(V x) { return trunc(x); }
INLINE V NAME(sigmoid)(V x) { return 1 / (1 + NAME(exp)(-x)); }
INLINE V NAME(softplus)(V x, V threshold) { return x > threshold ? x : NAME(log1p)(NAME(exp)(x)); }

/* A warp's threads all read the same weight. Eight sums go on at once, since a few thousand
   trajectories give a GPU too few warps to hide each load's delay. They are written out, as the
   compiler unrolls no loop. The last row stands in for those that are missing. */
#define EIGHT(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7)
#define START(i) V sum##i = 0; const S *row##i = w + smaller(k + i, rows - 1) * down;
#define ADD(i) sum##i = fma(row##i[j * across], entry, sum##i);
#define END(i) if (k + i < rows) y[k + i] = sum##i;
APART void NAME(dense)(const S *w, int rows, int columns, int down, int across, Entries x, Entries y,
                       Ahead *) {
    for (int k = 0; k < rows; k += 8) {
        EIGHT(START)
        for (int j = 0; j < columns; j++) { V entry = x[j]; EIGHT(ADD) }
        EIGHT(END)
    }
}
