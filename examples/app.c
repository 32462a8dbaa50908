/* Checks the CPU before it calls the fast path. kernels.c crashes an older CPU all the same. */
#include <stdio.h>

void scale_avx2(float *values, float factor);

int main(int count, char **arguments)
{
    float values[8] = {arguments[0][0]};

    if (__builtin_cpu_supports("avx2"))
        scale_avx2(values, count);
    else
        values[0] *= count;
    printf("%g\n", values[0]);
}
