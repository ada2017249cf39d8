/* The loop of contraction.py. Gradients are summed with a lane for each row, and then transposed. */

typedef struct {
    Port left, right;
    long rows, columns, start, down, across, scatters;
} Term;

/* A block of a term's sums stays in registers, and a span of steps of a panel of its columns stays
   in the cache. */
#define TALL 6
#define WIDE (REGISTER_BYTES == 64 ? 4 : 2)
#define SPAN 64
#define PANEL 64

/* gcc would read a factor from memory again for each of its products. */
#ifdef __x86_64__
#define IN_REGISTER(x) ({ real held = x; __asm__("" : "+v"(held)); held; })
#else
#define IN_REGISTER(x) (x)
#endif
#define FACTOR(port, t, k) ((const real *)((port).data + (t) * (port).step))[k]

INLINE void block(int tall, int wide, const Term *term, long i, long j, long steps, int adds,
                  real *total) {
    real sum[TALL][WIDE], right[WIDE];
    UNROLLED for (int a = 0; a < tall; a++)
        UNROLLED for (int b = 0; b < wide; b++) sum[a][b] = (real){0};
    for (long t = 0; t < steps; t++) {
        UNROLLED for (int b = 0; b < wide; b++) right[b] = IN_REGISTER(FACTOR(term->right, t, j + b));
        UNROLLED for (int a = 0; a < tall; a++) {
            real left = IN_REGISTER(FACTOR(term->left, t, i + a));
            UNROLLED for (int b = 0; b < wide; b++) sum[a][b] += left * right[b];
        }
    }
    long down = term->down, across = term->across;
    total += term->start + i * down + j * across;
    UNROLLED for (int a = 0; a < tall; a++)
        UNROLLED for (int b = 0; b < wide; b++) {
            real *place = total + a * down + b * across;
            *place = adds ? *place + sum[a][b] : sum[a][b];
        }
}

INLINE void band(int tall, const Term *term, long i, long j, long steps, int adds, real *total) {
    long end = j + PANEL < term->columns ? j + PANEL : term->columns;
    for (; j + WIDE <= end; j += WIDE) block(tall, WIDE, term, i, j, steps, adds, total);
    for (; j < end; j++) block(tall, 1, term, i, j, steps, adds, total);
}

static void add_products(const Term *term, long steps, int adds, real *total) {
    for (long j = 0; j < term->columns; j += PANEL) {
        long i = 0;
        for (; i + TALL <= term->rows; i += TALL) band(TALL, term, i, j, steps, adds, total);
        for (; i + 4 <= term->rows; i += 4) band(4, term, i, j, steps, adds, total);
        for (; i < term->rows; i++) band(1, term, i, j, steps, adds, total);
    }
}

static void scatter(const Term *term, long steps, real *total) {
    for (long t = 0; t < steps; t++) {
        const i32 *place = (const i32 *)(term->right.data + t * term->right.step);
        for (long k = 0; k < term->rows; k++)
            EACH(LANES) total[term->start + place[k][i]][i] += FACTOR(term->left, t, k)[i];
    }
}

static void add_span(Term term, long tile, long first, long steps, int adds, real *total) {
    term.left.data += tile * term.left.tile + first * term.left.step;
    term.right.data += tile * term.right.tile + first * term.right.step;
    if (term.scatters) return scatter(&term, steps, total);
    if (term.rows < TALL && term.rows < term.columns)
        term = (Term){term.right, term.left, term.columns, term.rows,
                      term.start, term.across, term.down};
    add_products(&term, steps, adds, total);
}

/* The lanes of the first or the second half of two vectors, taken in turn. */
#define TURNS_2(k) k, k + LANES
#define TURNS_4(k) TURNS_2(k), TURNS_2(k + 1)
#define TURNS_8(k) TURNS_4(k), TURNS_4(k + 2)
#define TURNS_16(k) TURNS_8(k), TURNS_8(k + 4)
#if LANES == 16
#define TURNS TURNS_16
#elif LANES == 8
#define TURNS TURNS_8
#elif LANES == 4
#define TURNS TURNS_4
#else
#define TURNS TURNS_2
#endif
#ifdef __clang__
#define ZIP(a, b, k) __builtin_shufflevector(a, b, TURNS(k))
#else
#define ZIP(a, b, k) __builtin_shuffle(a, b, (mask){TURNS(k)})
#endif

static void transpose(const real *total, long size, long rows, real_lane *out, long stride) {
    long k = 0;
    for (; k + LANES <= size; k += LANES) {
        real x[LANES], y[LANES];
        UNROLLED EACH(LANES) x[i] = total[k + i];
        UNROLLED for (int round = 1; round < LANES; round *= 2) {
            UNROLLED EACH(LANES / 2) {
                y[2 * i] = ZIP(x[i], x[i + LANES / 2], 0);
                y[2 * i + 1] = ZIP(x[i], x[i + LANES / 2], LANES / 2);
            }
            UNROLLED EACH(LANES) x[i] = y[i];
        }
        UNROLLED EACH(LANES) if (i < rows) *(real *)(out + i * stride + k) = x[i];
    }
    for (; k < size; k++) EACH(rows) out[i * stride + k] = total[k][i];
}

/* After the `shared` stages, each takes one channel's cotangent back.
   If the terms are `disjoint`, they write each weight's gradient exactly once. */
EXPORT void contract(const Stage *stage, long shared, long channels, const Term *term, long terms,
                     long disjoint, long steps, real_lane *out, long channel_stride, long row_stride,
                     long rows, long size, real *total, char *work) {
    for (long tile = 0, first = 0; first < rows; tile++, first += LANES) {
        EACH(shared) for (long t = steps; t--;) stage[i].step(stage[i].port, t, tile, work);
        for (long c = 0; c < channels; c++) {
            const Stage *own = stage + shared + c;
            if (!disjoint) __builtin_memset(total, 0, size * sizeof(real));
            for (long last = steps, t = steps; last; last = t) {
                while (t && last - t < SPAN) own->step(own->port, --t, tile, work);
                EACH(terms) add_span(term[i], tile, t, last - t, !disjoint || last < steps, total);
            }
            transpose(total, size, rows - first < LANES ? rows - first : LANES,
                      out + c * channel_stride + first * row_stride, row_stride);
        }
    }
}
