/* The loop of contraction.py. Gradients are summed with a lane for each row, and then transposed. */

typedef struct {
    Port left, right;
    long rows, columns, start, down, across, scatters;
} Term;

/* A block of a term's sums stays in registers, and a span of steps of a panel of its columns stays
   in the cache. */
#define TALL 4
#define WIDE (REGISTER_BYTES == 64 ? 4 : 2)
#define SPAN 64
#define PANEL 64

INLINE void block(int tall, int wide, const Term *term, long i, long j, long first, long last,
                  int adds, real *total) {
    const char *left = term->left.data + first * term->left.step + i * sizeof(real);
    const char *right = term->right.data + first * term->right.step + j * sizeof(real);
    long down = term->down, across = term->across;
    real sum[TALL][WIDE] = {0};
    for (long t = first; t < last; t++, left += term->left.step, right += term->right.step)
        UNROLLED for (int a = 0; a < tall; a++)
            UNROLLED for (int b = 0; b < wide; b++) sum[a][b] += ((real *)left)[a] * ((real *)right)[b];
    total += term->start + i * down + j * across;
    UNROLLED for (int a = 0; a < tall; a++)
        UNROLLED for (int b = 0; b < wide; b++) {
            real *place = total + a * down + b * across;
            *place = adds ? *place + sum[a][b] : sum[a][b];
        }
}

INLINE void band(int tall, const Term *term, long i, long j, long first, long last, int adds,
                 real *total) {
    long end = j + PANEL < term->columns ? j + PANEL : term->columns;
    for (; j + WIDE <= end; j += WIDE) block(tall, WIDE, term, i, j, first, last, adds, total);
    for (; j < end; j++) block(tall, 1, term, i, j, first, last, adds, total);
}

static void add_products(const Term *term, long steps, int adds, real *total) {
    for (long j = 0; j < term->columns; j += PANEL)
        for (long first = 0; first < steps; first += SPAN) {
            long last = first + SPAN < steps ? first + SPAN : steps, i = 0;
            for (; i + TALL <= term->rows; i += TALL)
                band(TALL, term, i, j, first, last, adds || first, total);
            for (; i < term->rows; i++) band(1, term, i, j, first, last, adds || first, total);
        }
}

static void scatter(const Term *term, long steps, real *total) {
    for (long t = 0; t < steps; t++) {
        const i64 *place = (const i64 *)(term->right.data + t * term->right.step);
        const real *left = (const real *)(term->left.data + t * term->left.step);
        for (long k = 0; k < term->rows; k++)
            EACH(LANES) total[term->start + place[k][i]][i] += left[k][i];
    }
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

/* The first stage goes forward, and each of the others takes one channel's cotangent back.
   If the terms are `disjoint`, they write each weight's gradient exactly once. */
EXPORT void contract(const Stage *stage, long forward, long channels, const Term *term, long terms, long disjoint,
                     long steps, real_lane *out, long channel_stride, long row_stride, long rows,
                     long size, real *total, char *work) {
    for (long tile = 0, first = 0; first < rows; tile++, first += LANES) {
        for (long t = 0; forward && t < steps; t++) stage[0].step(stage[0].port, t, tile, work);
        for (long c = 0; c < channels; c++) {
            for (long t = steps; t--;) stage[c + 1].step(stage[c + 1].port, t, tile, work);
            if (!disjoint) __builtin_memset(total, 0, size * sizeof(real));
            EACH(terms) {
                Term own = term[i];
                own.right.data += tile * own.right.tile;
                if (own.scatters) scatter(&own, steps, total);
                else add_products(&own, steps, !disjoint, total);
            }
            transpose(total, size, rows - first < LANES ? rows - first : LANES,
                      out + c * channel_stride + first * row_stride, row_stride);
        }
    }
}
