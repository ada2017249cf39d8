/* Run kernels one after the other, at each of some steps, for each tile of rows. */

EXPORT long lanes(void) { return LANES; }

EXPORT void loop(const Stage *stage, long stages, long first, long count, long stride, long tiles,
                 char *work) {
    for (long tile = 0; tile < tiles; tile++)
        for (long k = 0; k < count; k++)
            EACH(stages) stage[i].step(stage[i].port, first + k * stride, tile, work);
}

/* A step whose ports are two stages. */
EXPORT int both(const Stage *stage, long t, long tile, char *work) {
    EACH(2) stage[i].step(stage[i].port, t, tile, work);
    return 0;
}
