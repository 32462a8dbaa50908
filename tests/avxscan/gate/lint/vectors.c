/* Built with -mno-vzeroupper, the dirty_ functions need one. The fine_ ones never do. */
#include <immintrin.h>
#include <stdlib.h>

void outside(void);
__m256 transform(__m256);
void scale_by(float, __m256);

#define TWICE(p) _mm256_storeu_ps(p, _mm256_add_ps(_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8)))

void dirty_return(float *p) { TWICE(p); }
void dirty_loop(float *p, int n) { for (int i = 0; i < n; i += 8) TWICE(p + i); }
void dirty_tail_call(float *p) { TWICE(p); outside(); }
int dirty_call(float *p) { TWICE(p); outside(); return 1; }
int dirty_pointer_call(float *p, void (*f)(void)) { TWICE(p); f(); return 1; }
void dirty_zmm(float *p) { _mm512_storeu_ps(p, _mm512_sqrt_ps(_mm512_loadu_ps(p))); }
void dirty_after_vzeroall(float *p) { _mm256_zeroall(); TWICE(p); }
void dirty_on_one_path(float *p, int n) { TWICE(p); if (n) { _mm256_zeroupper(); outside(); } }
void dirty_ones(__m256i *p) { *p = _mm256_sub_epi32(*p, _mm256_set1_epi32(-1)); }
float dirty_sum(float *p) {
    __m256 v = _mm256_mul_ps(_mm256_loadu_ps(p), _mm256_loadu_ps(p + 8));
    return _mm_cvtss_f32(_mm_add_ps(_mm256_extractf128_ps(v, 1), _mm256_castps256_ps128(v)));
}

void fine_cleaned(float *p) { TWICE(p); _mm256_zeroupper(); }
void fine_xmm(float *p) { _mm_storeu_ps(p, _mm_sqrt_ps(_mm_loadu_ps(p))); }
__m256 fine_returns(float *p) { return _mm256_sqrt_ps(_mm256_loadu_ps(p)); }
__m256 fine_returns_sum(__m256 *p, int n) { __m256 sum = {0}; while (n--) sum += p[n]; return sum; }
void fine_takes(float *p, __m256 v) { _mm256_storeu_ps(p, v * v); }
__m256 fine_passes(float *p) { return transform(transform(_mm256_loadu_ps(p))); }
void fine_passes_second(float *p) { scale_by(2, _mm256_loadu_ps(p)); }
void fine_aborts(float *p) { TWICE(p); if (p[0] < 0) abort(); _mm256_zeroupper(); }
