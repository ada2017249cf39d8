/* Vectors with one lane for each row, in the extensions that gcc and clang share.
   REAL_BYTES is the size of the program's main float, a vector of which fills one register. */

#if defined(__AVX512F__)
#define REGISTER_BYTES 64
#elif defined(__AVX2__)
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 16
#endif
#define LANES (REGISTER_BYTES / REAL_BYTES)

#define VECTOR(name, type, stored) \
    typedef type name##_lane; \
    typedef stored name##_stored; \
    typedef type name __attribute__((vector_size(LANES * sizeof(type)), aligned(1)));
VECTOR(f32, float, float)
VECTOR(f64, double, double)
VECTOR(i8, signed char, signed char)
VECTOR(i32, int, int)
VECTOR(i64, long long, long long)
VECTOR(u64, unsigned long long, unsigned long long)
/* A mask is -1 where it is true. */
#if REAL_BYTES == 4
VECTOR(real, float, float)
VECTOR(mask, int, signed char)
#else
VECTOR(real, double, double)
VECTOR(mask, long long, signed char)
#endif
typedef i32 f32_bits, i32_bits;
typedef i64 f64_bits, i64_bits;
typedef mask mask_bits, real_bits;

#define EXPORT __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define EACH(count) for (long i = 0; i < (count); i++)
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

#define UNBOUNDED __builtin_inf()
#define NOT_A_NUMBER __builtin_nan("")
#define CAST __builtin_convertvector
#define MASK(test) CAST(test, mask)
#define SPLAT(type, x) ((type##_lane)(x) - (type){0})
#define WHERE(type, m, a, b) \
    ((type)((CAST(m, type##_bits) & (type##_bits)(a)) | (~CAST(m, type##_bits) & (type##_bits)(b))))
/* These pass on a NaN from either side. */
#define MAXIMUM(type, a, b) ({ type p = a, q = b; WHERE(type, (p > q) | (p != p), p, q); })
#define MINIMUM(type, a, b) ({ type r = a, s = b; WHERE(type, (r < s) | (r != r), r, s); })
#define ABS(type, x) WHERE(type, x <= 0, 0 - x, x)
/* Signed integers wrap, by the compiler's options. */
#define WRAPPING(x) (x)
/* An i64 as an i32, or the lowest i32 if it does not fit. */
#define NARROW(x) ({ \
    i32 low = CAST(x, i32), high = CAST((u64)(x) >> 32, i32); \
    WHERE(i32, high == low >> 31, low, SPLAT(i32, 1U << 31)); \
})

/* a b + c, c - a b and a root: in one instruction where gcc offers that for the main float. */
#define PLAIN_FMA(kind, a, b, c) ((a) * (b) + (c))
#define PLAIN_FNMA(kind, a, b, c) ((c) - (a) * (b))
#if defined(__clang__) || __GNUC__ < 9 || !defined(__FMA__) || REGISTER_BYTES == 16
#define OWN_FMA PLAIN_FMA
#define OWN_FNMA PLAIN_FNMA
#define OWN_ROOT(kind, type, x) sqrt_##type(x)
#elif REGISTER_BYTES == 32
#define OWN_FMA(kind, a, b, c) __builtin_ia32_vfmadd##kind##256(a, b, c)
#define OWN_FNMA(kind, a, b, c) __builtin_ia32_vfnmadd##kind##256(a, b, c)
#define OWN_ROOT(kind, type, x) __builtin_ia32_sqrt##kind##256(x)
#else
#define OWN_FMA(kind, a, b, c) __builtin_ia32_vfmadd##kind##512_mask(a, b, c, -1, 4)
#define OWN_FNMA(kind, a, b, c) OWN_FMA(kind, -(a), b, c)
#define OWN_ROOT(kind, type, x) sqrt_##type(x)
#endif
#if REAL_BYTES == 4
#define FMA_f32(a, b, c) OWN_FMA(ps, a, b, c)
#define FNMA_f32(a, b, c) OWN_FNMA(ps, a, b, c)
#define ROOT_f32(x) OWN_ROOT(ps, f32, x)
#define FMA_f64(a, b, c) PLAIN_FMA(pd, a, b, c)
#define FNMA_f64(a, b, c) PLAIN_FNMA(pd, a, b, c)
#define ROOT_f64 sqrt_f64
#else
#define FMA_f32(a, b, c) PLAIN_FMA(ps, a, b, c)
#define FNMA_f32(a, b, c) PLAIN_FNMA(ps, a, b, c)
#define ROOT_f32 sqrt_f32
#define FMA_f64(a, b, c) OWN_FMA(pd, a, b, c)
#define FNMA_f64(a, b, c) OWN_FNMA(pd, a, b, c)
#define ROOT_f64(x) OWN_ROOT(pd, f64, x)
#endif

/* An array [step, entry, row], with its strides in bytes. A null port is not written. */
typedef struct { char *data; long step, entry, tile; } Port;
typedef struct { int (*step)(const Port *, long t, long tile, char *work); const Port *port; } Stage;

#define AT(type, p, i) (*(type *)((p).data + t * (p).step + tile * (p).tile + (i) * (p).entry))
#define LOAD_MASK(p, i) (-CAST(AT(i8, p, i), mask))
#define STORE_MASK(p, i, x) AT(i8, p, i) = CAST(-x, i8)
#define SHARED(type, p) ((const type##_stored *)(p).data)
#define ARRAY(type, offset) ((type *)(work + (offset) * LANES))
#define ENTRY(type, offset, i) ARRAY(type, offset)[i]

/* Lane by lane, a vector would be put together in memory, and reading it back stalls. */
#define TWO(x, at, k) x[at[k]], x[at[k + 1]]
#define FOUR(x, at, k) TWO(x, at, k), TWO(x, at, k + 2)
#define EIGHT(x, at, k) FOUR(x, at, k), FOUR(x, at, k + 4)
#if LANES == 2
#define GATHERED(x, at) TWO(x, at, 0)
#elif LANES == 4
#define GATHERED(x, at) FOUR(x, at, 0)
#elif LANES == 8
#define GATHERED(x, at) EIGHT(x, at, 0)
#else
#define GATHERED(x, at) EIGHT(x, at, 0), EIGHT(x, at, 8)
#endif

/* Most loops of a step only move entries between arrays, and a call compiles far sooner than a loop.
   The `moves` are pairs of a source and a target. */
#define MOVES(...) ({ static const int table[] = {__VA_ARGS__}; table; })
#define APART static __attribute__((noinline, unused))
#define ROUTES(T) \
    APART void clear_##T(T *y, long count) { EACH(count) y[i] = (T){0}; } \
    APART void copy_##T(T *y, const T *x, long count, const int *moves) { \
        EACH(count) y[moves[2 * i + 1]] = x[moves[2 * i]]; \
    } \
    APART void add_##T(T *y, const T *x, long count, const int *moves) { \
        EACH(count) y[moves[2 * i + 1]] += x[moves[2 * i]]; \
    } \
    APART T lookup_##T(const T##_stored *table, i32 place) { return (T){GATHERED(table, place)}; }
ROUTES(f32) ROUTES(f64) ROUTES(i32) ROUTES(i64) ROUTES(mask)

/* Memory that a later step will need, which `dense` fetches into the cache while it computes. */
typedef struct { const char *next, *end; } Ahead;
#define AHEAD(p, steps) {&AT(char, p, 0) + (steps) * (p).step, &AT(char, p, 0) + (steps + 1) * (p).step}

/* Hands the step to the function in a port, if the mask is true in any lane. */
#define FALL_BACK_IF(m, p) \
    EACH(LANES) if ((m)[i]) return (*(void (**)(long, long))(p).data)(t, tile), 1

/* What elementary.c and dense.c define, once for each float. */
#define DECLARE(T) \
    T acos_##T(T), asin_##T(T), asinh_##T(T), atan_##T(T), atanh_##T(T), ceil_##T(T), cos_##T(T), \
        cosh_##T(T), erf_##T(T), exp_##T(T), expm1_##T(T), floor_##T(T), log_##T(T), log1p_##T(T), \
        round_##T(T), sigmoid_##T(T), sin_##T(T), sinh_##T(T), sqrt_##T(T), tan_##T(T), \
        tanh_##T(T), trunc_##T(T), atan2_##T(T, T), fmod_##T(T, T), hypot_##T(T, T), \
        pow_##T(T, T), softplus_##T(T, T); \
    void dense_##T(const T##_lane *, long, long, long, long, const T *, T *, Ahead *), \
        sincos_##T(T, T *);
DECLARE(f32)
DECLARE(f64)
/* What matrices.c defines, once for each kind of system. */
#define DECLARE_SYSTEM(T, name) void factor_##name(T *, T *), solve_##name(int, T *, T *, T *);
