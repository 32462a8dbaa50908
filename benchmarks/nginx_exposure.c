/* Preloaded into nginx: writes to the kernel's trace where each burst of wide code begins and ends.
 * libssl encrypts through these two calls, and its ChaCha20 and Poly1305 go wide for long inputs.
 * Requests are counted too: brotli makes one encoder for each.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

enum { WIDE_FROM_BYTES = 256 };

static int marker;
static void *(*create_encoder)(void *, void *, void *);
static int (*cipher)(void *, void *, const void *, unsigned);
static int (*update)(void *, void *, int *, const void *, int);

__attribute__((constructor)) static void start(void)
{
    marker = open("/sys/kernel/tracing/trace_marker", O_WRONLY);
    cipher = dlsym(RTLD_NEXT, "EVP_Cipher");
    update = dlsym(RTLD_NEXT, "EVP_CipherUpdate");
}

static void note(const char *text, bool is_wanted)
{
    /* This fails while tracing is off. */
    if (is_wanted && write(marker, text, strlen(text)) < 0)
        return;
}

void *BrotliEncoderCreateInstance(void *allocate, void *release, void *state)
{
    /* nginx loads its brotli module after this library. */
    if (!create_encoder)
        create_encoder = dlsym(dlopen("libbrotlienc.so.1", RTLD_NOW), __func__);
    note("request", true);
    return create_encoder(allocate, release, state);
}

int EVP_Cipher(void *context, void *out, const void *in, unsigned bytes)
{
    note("begin", bytes >= WIDE_FROM_BYTES);
    int result = cipher(context, out, in, bytes);
    note("end", bytes >= WIDE_FROM_BYTES);
    return result;
}

int EVP_CipherUpdate(void *context, void *out, int *written, const void *in, int bytes)
{
    note("begin", bytes >= WIDE_FROM_BYTES);
    int result = update(context, out, written, in, bytes);
    note("end", bytes >= WIDE_FROM_BYTES);
    return result;
}
