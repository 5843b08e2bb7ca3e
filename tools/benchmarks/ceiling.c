/* Prints one core's float32 ceiling in GFLOP/s: the rate of independent fused multiply-adds that stay in registers. */
#include <stdio.h>
#include <time.h>

#if defined(__AVX512F__)
enum { WIDTH = 16 };
#elif defined(__AVX__)
enum { WIDTH = 8 };
#else
enum { WIDTH = 4 };
#endif
enum { IN_FLIGHT = 12, REPEATS = 40000000, TRIALS = 9 };
typedef float lanes __attribute__((vector_size(WIDTH * sizeof(float))));

static volatile float opaque = 0.25f;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double trial_seconds(void) {
    const lanes zero = {0}, factor = zero + opaque, term = zero + opaque;
    lanes chain[IN_FLIGHT];
    for (int c = 0; c < IN_FLIGHT; c++) chain[c] = zero + opaque * c;
    const double started = now();
    for (int repeat = 0; repeat < REPEATS; repeat++) {
#pragma GCC unroll 12
        for (int c = 0; c < IN_FLIGHT; c++) chain[c] = chain[c] * factor + term;
    }
    volatile lanes sink;
#pragma GCC unroll 12
    for (int c = 0; c < IN_FLIGHT; c++) sink = chain[c];
    (void)sink;
    return now() - started;
}

int main(void) {
    double fastest = trial_seconds();
    for (int trial = 1; trial < TRIALS; trial++) {
        const double seconds = trial_seconds();
        fastest = seconds < fastest ? seconds : fastest;
    }
    printf("%.1f\n", 2e-9 * WIDTH * IN_FLIGHT * REPEATS / fastest);
    return 0;
}
