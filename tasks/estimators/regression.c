/* `regression.py` in C, one step at a time. Arrays are [step, feature, trajectory].
   A Cholesky factor for each penalty takes the place of the eigenvectors. */

#define CHUNK (4 * WIDTH)

EXPORT void standardize(const double *x, const double *fitted, long steps, long features, long rows,
                        const double *limit, double *y) {
    for (long t = 0; t < steps; t++, fitted += rows) {
        double count = dot(fitted, fitted, rows), most = *limit;
        count = count < 1 ? 1 : count;
        for (long f = 0; f < features; f++, x += rows, y += rows) {
            ALONG(rows, W(y) = KEPT(W(x) - W(x) == 0, W(x)), y[i] = x[i] - x[i] == 0 ? x[i] : 0)
            double mean = dot(y, fitted, rows) / count, rest = 0;
            wide squares = {0};
            ALONG(rows, W(y) -= mean; squares += W(y) * W(y) * W(fitted),
                  y[i] -= mean; rest += y[i] * y[i] * fitted[i])
            double std = __builtin_sqrt((sum_of(squares) + rest) / count);
            double scale = std > 1e-6 * __builtin_fabs(mean) ? 1 / std : 0;
            ALONG(rows,
                  wide z = W(y) * scale;
                  W(y) = KEPT(z > most, most - (wide){0}) + KEPT(z < -most, -most - (wide){0}) +
                         KEPT(~((z > most) | (z < -most)), z),
                  double z = y[i] * scale;
                  y[i] = z > most ? most : z < -most ? -most : z)
        }
    }
}

/* The factor of gram + penalty, with the reciprocals of its diagonal there. */
static void factorize(const double *gram, long size, double penalty, double *factor) {
    for (long j = 0; j < size; j++) {
        const double *own = factor + j * size;
        double pivot = gram[j * size + j] + penalty - dot(own, own, j);
        double scale = factor[j * size + j] = 1 / __builtin_sqrt(pivot > penalty ? pivot : penalty);
        for (long k = j + 1; k < size; k++)
            factor[k * size + j] = (gram[k * size + j] - dot(factor + k * size, own, j)) * scale;
    }
}

/* z = factor⁻¹ x, and each column's `leverage`: its squared norm plus `base`. */
static void whiten(const double *factor, long size, const double *x, long width, double base,
                   double *z, double *leverage) {
    for (long i = 0; i < width; i += CHUNK) {
        wide squares[4] = {0};
        for (long f = 0; f < size; f++) {
            wide rest[4];
            UNROLLED for (int k = 0; k < 4; k++) rest[k] = W(x + f * width + k * WIDTH);
            for (long j = 0; j < f; j++)
                UNROLLED for (int k = 0; k < 4; k++)
                    rest[k] -= factor[f * size + j] * W(z + j * width + k * WIDTH);
            UNROLLED for (int k = 0; k < 4; k++) {
                wide entry = W(z + f * width + k * WIDTH) = rest[k] * factor[f * size + f];
                squares[k] += entry * entry;
            }
        }
        UNROLLED for (int k = 0; k < 4; k++) W(leverage + k * WIDTH) = squares[k] + base;
    }
}

/* The sum of weights[f] x[f]. */
static void combine(const double *weights, long size, const double *x, long width, double *y) {
    for (long i = 0; i < width; i += CHUNK) {
        wide sums[4] = {0};
        for (long f = 0; f < size; f++)
            UNROLLED for (int k = 0; k < 4; k++) sums[k] += weights[f] * W(x + f * width + k * WIDTH);
        UNROLLED for (int k = 0; k < 4; k++) W(y + k * WIDTH) = sums[k];
    }
}

/* The chosen entries less their mean, and zeros up to `width`. Gives that mean. */
static double gather(const double *x, const long *chosen, long count, long width, double *y) {
    double sum = 0;
    EACH(count) sum += y[i] = x[chosen[i]];
    double mean = count ? sum / count : 0;
    ALONG(count, W(y) -= mean, y[i] -= mean)
    for (long i = count; i < width; i++) y[i] = 0;
    return mean;
}

/* The squared leave-one-out residuals. */
static double left_out(const double *fits, const double *y, const double *inflation, long width) {
    wide sum = {0};
    for (long i = 0; i < width; i += WIDTH) {
        wide error = (W(fits) - W(y)) * W(inflation);
        sum += error * error;
    }
    return sum_of(sum);
}

INLINE long whole_chunks(long count) { return (count + CHUNK - 1) / CHUNK * CHUNK; }

/* Each `group` of consecutive targets shares a penalty. `weights` is [step, target, feature + 1],
   with the intercept last. `residuals` may be null. The `work` holds (2 size + targets + 4) rows
   of whole chunks, and (penalties + 1) size (size + targets + 1) more numbers. */
EXPORT void ridge(const double *features, const double *fitted, const double *values, long steps,
                  long size, long rows, long targets, long group, const double *penalty,
                  const double *handicap, long penalties, double *weights, double *residuals,
                  double *work) {
    long full = whole_chunks(rows), *chosen = (long *)work;
    double *x = work + full, *z = x + size * full, *y = z + size * full, *fits = y + targets * full;
    double *leverage = fits + full, *inflation = leverage + full, *centre = inflation + full;
    double *gram = centre + size, *factors = gram + size * size;
    double *whitened = factors + penalties * size * size, errors[penalties][targets], means[targets];
    for (long t = 0; t < steps; t++, features += size * rows, fitted += rows, values += targets * rows) {
        long count = 0;
        EACH(rows) if (fitted[i] > 0) chosen[count++] = i;
        long width = whole_chunks(count);
        double share = count ? 1.0 / count : 1;
        EACH(size) centre[i] = gather(features + i * rows, chosen, count, width, x + i * width);
        EACH(targets) means[i] = gather(values + i * rows, chosen, count, width, y + i * width);
        for (long f = 0; f < size; f++)
            EACH(f + 1) gram[f * size + i] = dot(x + f * width, x + i * width, width);

        for (long p = 0; p < penalties; p++) {
            double *factor = factors + p * size * size;
            factorize(gram, size, penalty[p] / share, factor);
            whiten(factor, size, x, width, share, z, leverage);
            wide blind = {0};
            for (long i = 0; i < width; i += WIDTH) {
                blind += KEPT(W(leverage) >= 1 - 1e-4, 1 - (wide){0});
                W(inflation) = 1 / (1 - W(leverage));
            }
            for (long k = 0; k < targets; k++) {
                double *own = whitened + (p * targets + k) * size;
                EACH(size) own[i] = dot(z + i * width, y + k * width, width);
                combine(own, size, z, width, fits);
                double error = left_out(fits, y + k * width, inflation, width);
                errors[p][k] = sum_of(blind) > 0 || error != error ? __builtin_inf() : error;
            }
        }

        if (residuals)
            for (long f = 0; f < size; f++) {
                double *own = x + f * full;
                ALONG(rows, W(own) = W(features + f * rows) - centre[f],
                      own[i] = features[f * rows + i] - centre[f])
                for (long i = rows; i < full; i++) own[i] = 0;
            }
        for (long first = 0; first < targets; first += group) {
            long best = penalties - 1;
            double least = __builtin_inf(), plain = 0;
            for (long p = penalties; p--;) {
                double error = 0;
                EACH(group) error += errors[p][first + i];
                plain = p == penalties - 1 ? error : plain;
                if (error * handicap[p] < least) least = error * handicap[p], best = p;
            }
            double unexplained = least / plain == least / plain ? least / plain : 1;
            const double *factor = factors + best * size * size;
            if (residuals) whiten(factor, size, x, full, share, z, leverage);
            for (long k = first; k < first + group; k++, weights += size + 1) {
                const double *own = whitened + (best * targets + k) * size;
                for (long f = size; f--;) {
                    double rest = own[f];
                    for (long j = f + 1; j < size; j++) rest -= factor[j * size + f] * weights[j];
                    weights[f] = rest * factor[f * size + f];
                }
                weights[size] = means[k] - dot(weights, centre, size);
                if (!residuals) continue;
                combine(own, size, z, full, fits);
                EACH(rows) {
                    double damping = leverage[i] > 1 ? 1 + unexplained * (leverage[i] - 1) : 1;
                    *residuals++ = values[k * rows + i] - (means[k] + fits[i] / damping);
                }
            }
        }
    }
}
