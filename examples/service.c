/* Each request spends a moment in wide code, and the rest of its time in scalar code. */
#include <immintrin.h>
#include <stdio.h>

static float weights[256];
static volatile unsigned long request_length = 200000;

__attribute__((noinline, target("avx2,fma"))) float score(float input)
{
    __m256 sum = _mm256_setzero_ps();

    for (int i = 0; i < 256; i += 8)
        sum = _mm256_fmadd_ps(_mm256_loadu_ps(weights + i), _mm256_set1_ps(input), sum);
    return _mm256_cvtss_f32(sum);
}

__attribute__((noinline)) unsigned long parse(unsigned long hash)
{
    for (unsigned long i = request_length; i > 0; i--)
        hash = (hash ^ i) * 1099511628211;
    return hash;
}

int main(int count, char **arguments)
{
    unsigned long hash = arguments[0][0];

    weights[0] = count;
    for (int request = 0; request < 5000; request++) {
        float result = score(hash % 100);
        hash = parse(hash + (unsigned long)result);
    }
    printf("%lx\n", hash);
}
