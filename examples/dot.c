/* A dot product with a SIMD path, which only lengths that are a multiple of 8 take.
 * Usage: dot [LENGTH]. With no length, every other call takes it. */
#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>

static float left[4096], right[4096];

__attribute__((noinline, target("avx2,fma"))) float dot_avx2(int length)
{
    __m256 sum = _mm256_setzero_ps();

    for (int i = 0; i < length; i += 8)
        sum = _mm256_fmadd_ps(_mm256_loadu_ps(left + i), _mm256_loadu_ps(right + i), sum);
    return sum[0] + sum[1] + sum[2] + sum[3] + sum[4] + sum[5] + sum[6] + sum[7];
}

__attribute__((noinline)) float dot_plain(int length)
{
    float sum = 0;

    for (int i = 0; i < length; i++)
        sum += left[i] * right[i];
    return sum;
}

int main(int count, char **arguments)
{
    int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    float total = 0;

    left[0] = count;
    right[0] = arguments[0][0];
    for (int round = 0; round < 500000; round++) {
        int length = count > 1 ? atoi(arguments[1]) % 4097 : 4000 + round % 2 * 4;
        total += has_avx2 && length % 8 == 0 ? dot_avx2(length) : dot_plain(length);
    }
    printf("%g\n", total);
}
