/* What lanes.h defines, for CUDA. A lane is a thread and a tile is a warp, so arrays lie as they do
   for a CPU, and a warp reads one stretch of memory. Every function is a device function. */

#define LANES 32
#define SCALAR(name, type, stored) typedef type name; typedef stored name##_stored;
SCALAR(f32, float, float)
SCALAR(f64, double, double)
SCALAR(i8, signed char, signed char)
SCALAR(i32, int, int)
SCALAR(i64, long long, long long)
/* A mask is -1 where it is true. */
SCALAR(mask, int, signed char)

#define restrict __restrict__
#define INLINE static __forceinline__
#define APART static __attribute__((noinline))
#define EXPORT APART
#define EACH(count) for (int i = 0; i < (count); i++)
#define UNROLLED

#define UNBOUNDED __longlong_as_double(0x7ff0000000000000)
#define NOT_A_NUMBER __longlong_as_double(0x7ff8000000000000)
#define CAST(x, type) ((type)(x))
#define MASK(test) (-(mask)(test))
#define SPLAT(type, x) ((type)(x))
#define WHERE(type, m, a, b) ((m) ? (a) : (b))
/* These pass on a NaN from either side. */
template <class T> INLINE T larger(T a, T b) { return (a > b) | (a != a) ? a : b; }
template <class T> INLINE T smaller(T a, T b) { return (a < b) | (a != a) ? a : b; }
#define MAXIMUM(type, a, b) larger<type>(a, b)
#define MINIMUM(type, a, b) smaller<type>(a, b)
#define ABS(type, x) WHERE(type, x <= 0, 0 - x, x)
/* NVRTC has no option that makes signed integers wrap, as torch's do. */
#define WRAPPING(x) ((unsigned long long)(x))
#define FMA_f32 fmaf
#define FMA_f64 fma
#define FNMA_f32(a, b, c) fmaf(-(a), b, c)
#define FNMA_f64(a, b, c) fma(-(a), b, c)
#define ROOT_f32 sqrt_f32
#define ROOT_f64 sqrt_f64
#define NARROW(x) ((i32)(x) == (x) ? (i32)(x) : (i32)(1U << 31))

struct Port { char *data; long long step, entry, tile; };

#define AT(type, p, i) \
    ((type *)((p).data + t * (p).step + tile * (p).tile + (i) * (p).entry))[threadIdx.x]
#define LOAD_MASK(p, i) (-(mask)AT(i8, p, i))
#define STORE_MASK(p, i, x) AT(i8, p, i) = -x
#define SHARED(type, p) ((const type##_stored *)(p).data)

/* One thread's entries of an array [entry, lane]. A scalar's address is such an array of one. */
template <class T> struct Strided {
    T *first;
    Strided(T *first) : first(first) {}
    T &operator[](long i) const { return first[i * LANES]; }
    Strided operator+(long i) const { return first + i * LANES; }
};
#define ARRAY(type, offset) Strided<type>((type *)(work + (offset) * LANES) + threadIdx.x)
/* The same as ARRAY(type, offset)[i], of which a robot's step has too many to inline in good time. */
#define ENTRY(type, offset, i) ((type *)(work + (offset) * LANES))[(i) * LANES + (long)threadIdx.x]

#define MOVES(...) [] { static const int table[] = {__VA_ARGS__}; return table; }()
#define ROUTES(T) \
    APART void clear_##T(Strided<T> y, int count) { EACH(count) y[i] = 0; } \
    APART void copy_##T(Strided<T> y, Strided<T> x, int count, const int *moves) { \
        EACH(count) y[moves[2 * i + 1]] = x[moves[2 * i]]; \
    } \
    APART void add_##T(Strided<T> y, Strided<T> x, int count, const int *moves) { \
        EACH(count) y[moves[2 * i + 1]] += x[moves[2 * i]]; \
    } \
    INLINE T lookup_##T(const T##_stored *table, i32 place) { return table[place]; }
ROUTES(f32) ROUTES(f64) ROUTES(i32) ROUTES(i64) ROUTES(mask)

/* Nothing is fetched ahead. */
typedef int Ahead;

/* Whoever called the step then runs the graph as it was. */
#define FALL_BACK_IF(m, p) if (m) return 1
