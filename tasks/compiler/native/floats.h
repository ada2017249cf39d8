/* Names for the float that `naming` in toolchain.py sets: a vector of it, one lane, and its bits. */

typedef BY_WIDTH(f32, f64) V, *Entries;
typedef BY_WIDTH(float, double) S;
typedef BY_WIDTH(i32, i64) Bits;

INLINE V all(S x) { return x - (V){0}; }
INLINE V pick(Bits m, V a, V b) { return (V)((m & (Bits)a) | (~m & (Bits)b)); }
INLINE V size_of(V x) { return (V)((Bits)x & ~(Bits)all(-0.0)); }
INLINE S first_lane(V x) { return x[0]; }
INLINE int any(Bits m) {
    union { Bits whole; long long words[sizeof m / 8]; } parts = {m};
    long long found = 0;
    EACH(sizeof m / 8) found |= parts.words[i];
    return found != 0;
}
