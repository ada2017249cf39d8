/* A backward pass with a rule's `mix`, as `StepMixer` defines it. Each step's weight depends on the
   whole batch, so time is the outer loop here. */

typedef struct { real_lane *pathwise; const real_lane *other; const char *reached; long size; } Part;

/* Non-finite numbers, and rows that do not count, give 0. */
INLINE f64 counted(const real_lane *x, mask counts) {
    real y = *(const real *)x;
    return CAST(WHERE(real, counts & (y - y == 0), y, (real){0}), f64);
}

INLINE double across_lanes(f64 x) {
    double sum = 0;
    EACH(LANES) sum += x[i];
    return sum;
}

static double variance(const real_lane *x, long size, long width, long count) {
    mask lane;
    EACH(LANES) lane[i] = i;
    f64 squares = {0};
    for (; size--; x += width) {
        f64 sum = {0};
        for (long k = 0; k < count; k += LANES) sum += counted(x + k, lane < (mask_lane)(count - k));
        double mean = across_lanes(sum) / count;
        for (long k = 0; k < count; k += LANES) {
            mask counts = lane < (mask_lane)(count - k);
            f64 deviation = (counted(x + k, counts) - mean) * CAST(CAST(counts, real), f64);
            squares += deviation * deviation;
        }
    }
    return across_lanes(squares);
}

static double mix(const Part *part, long t, long width, long count) {
    real_lane *pathwise = part->pathwise + t * part->size * width;
    const real_lane *other = part->other + t * part->size * width;
    double own = variance(other, part->size, width, count);
    double alpha = own / (own + variance(pathwise, part->size, width, count));
    alpha = alpha == alpha ? alpha : 0;
    EACH(part->size * width / LANES) {
        real x = ((real *)pathwise)[i], y = ((const real *)other)[i];
        f64 first = CAST(WHERE(real, x - x == 0, x, y), f64), second = CAST(y, f64);
        ((real *)pathwise)[i] = CAST(alpha * first + (1 - alpha) * second, real);
    }
    return alpha;
}

/* The stages are the simulator, the last step's simulator, and then those that follow the mix. */
EXPORT void mixed_pass(const Stage *stage, long stages, const Part *part, long parts, long steps,
                       long width, long count, double *alphas, char *work) {
    for (long t = steps; t--;) {
        const Stage *simulator = stage + (t == steps - 1);
        EACH(width / LANES) simulator->step(simulator->port, t, i, work);
        EACH(parts) if (part[i].reached[t * width]) {
            double alpha = mix(part + i, t, width, count);
            if (i == 0) alphas[t] = alpha;
        }
        EACH(width / LANES)
            for (long k = 2; k < stages; k++) stage[k].step(stage[k].port, t, i, work);
    }
}
