/* Built with -mavx2, so all of it may use AVX2: the constructor too, which runs before main. */
#include <immintrin.h>

__m256 offsets;

#ifndef FIXED
__attribute__((constructor)) static void fill_offsets(void)
{
    offsets = _mm256_set1_ps(0.5f);
}
#endif

void scale_avx2(float *values, float factor)
{
    __m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(values), _mm256_set1_ps(factor));

    _mm256_storeu_ps(values, _mm256_add_ps(scaled, offsets));
}
