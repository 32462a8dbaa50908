/* Each function's prefix is the finding that it must get: spin_, yield_, or fine_ for none. */
#include <emmintrin.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct node {
    struct node *_Atomic next;
    int key;
};
struct ticket {
    atomic_uint next, serving;
};
extern volatile int ready;
int is_ready(void);
void work(void);
void publish(volatile int *);

void spin_on_flag(volatile int *flag) { while (!*flag); }
void spin_on_global(void) { while (!ready); }
void spin_on_bit(atomic_long *word) { while (*word & 4); }
void spin_on_two(volatile int *a, volatile int *b) { while (!*a && !*b); }
void spin_on_queue(atomic_int *head, atomic_int *tail) { while (*head == *tail); }
void spin_on_pointer(struct node *n) { while (!n->next); }
void spin_on_local(void) { volatile int go = 0; publish(&go); while (!go); }
void spin_exchange(atomic_int *lock) { while (atomic_exchange(lock, 1)); }
void spin_flag(atomic_flag *lock) { while (atomic_flag_test_and_set(lock)); }
void spin_test_first(atomic_int *lock) { while (atomic_exchange(lock, 1)) while (*lock); }
void spin_cas(int *lock) { while (!__sync_bool_compare_and_swap(lock, 0, 1)); }
void spin_cas_reset(atomic_int *lock) {
    for (int free = 0; !atomic_compare_exchange_weak(lock, &free, 1); free = 0);
}
void spin_bit_lock(atomic_uint *lock) { while (atomic_fetch_or(lock, 1) & 1); }
void spin_ticket(struct ticket *t) { for (unsigned mine = t->next++; t->serving != mine;); }
void spin_trylock(pthread_mutex_t *m) { while (pthread_mutex_trylock(m)); }
void spin_then_work(void) { for (;;) { while (!ready) {} work(); } }
long spin_counting(volatile int *flag) { long n = 0; while (!*flag) n++; return n; }
int spin_bounded(volatile int *flag, int n) { while (n--) if (*flag) return 1; return 0; }

void yield_on_flag(volatile int *flag) { while (!*flag) sched_yield(); }
void yield_on_lock(atomic_int *lock) { while (atomic_exchange(lock, 1)) sched_yield(); }
void yield_on_cas(int *lock) { while (!__sync_bool_compare_and_swap(lock, 0, 1)) sched_yield(); }
void yield_on_call(void) { while (!is_ready()) sched_yield(); }
void yield_trylock(pthread_mutex_t *m) { while (pthread_mutex_trylock(m)) sched_yield(); }
void yield_usleep(void) { while (!ready) usleep(0); }
void yield_sleep(void) { while (!ready) sleep(0); }
void yield_syscall(void) { while (!ready) syscall(SYS_sched_yield); }
void yield_nanosleep(void) { struct timespec t = {0, 0}; while (!ready) nanosleep(&t, 0); }
void yield_nanosleep_inside(void) { while (!ready) nanosleep(&(struct timespec){0, 0}, 0); }
void yield_nanosleep_static(void) { static const struct timespec t; while (!ready) nanosleep(&t, 0); }
void yield_sometimes(void) { for (int n = 0; !ready; n++) if (n > 100) sched_yield(); }

void fine_pause(void) { while (!ready) _mm_pause(); }
void fine_pause_lock(atomic_int *lock) { while (atomic_exchange(lock, 1)) while (*lock) _mm_pause(); }
void fine_pause_first(atomic_int *lock) { do do _mm_pause(); while (*lock); while (atomic_exchange(lock, 1)); }
void fine_pause_then_yield(void) {
    for (int n = 0; n < 1000 && !ready; n++) _mm_pause();
    while (!ready) sched_yield();
}
void fine_pause_or_yield(void) { for (int n = 0; !ready; n++) if (n < 100) _mm_pause(); else sched_yield(); }
void fine_backoff(atomic_int *lock) {
    for (int delay = 1; atomic_exchange(lock, 1); delay *= 2)
        for (int n = 0; n < delay; n++) _mm_pause();
}
void fine_real_sleep(void) { while (!ready) usleep(1000); }
void fine_real_nanosleep(void) { struct timespec t = {0, 50000}; while (!ready) nanosleep(&t, 0); }
void fine_futex(atomic_int *lock) { while (atomic_exchange(lock, 2)) syscall(SYS_futex, lock, 0, 2, 0); }
void fine_working(void) { while (!ready) work(); }
void fine_cooperative(void) { while (!ready) { work(); sched_yield(); } }
void fine_counted_yields(int n) { while (n--) sched_yield(); }
void fine_cas_add(atomic_int *x) { for (int old = *x; !atomic_compare_exchange_weak(x, &old, old * 3);); }
void fine_cas_reload(volatile int *x) { int old; do old = *x; while (!__sync_bool_compare_and_swap(x, old, old + 1)); }
void fine_cas_max(atomic_int *x, int v) { for (int old = *x; old < v && !atomic_compare_exchange_weak(x, &old, v);); }
void fine_cas_push(struct node *_Atomic *top, struct node *n) {
    struct node *old = *top;
    do n->next = old; while (!atomic_compare_exchange_weak(top, &old, n));
}
int fine_fetch_or(atomic_int *x) { return atomic_fetch_or(x, 6); }
int fine_snapshot(volatile int *v, volatile int *x) { int a, b; do { a = *v; b = *x; } while (a != *v); return b; }
const char *fine_search(const char *s, char c) { while (*s != c) s++; return s; }
struct node *fine_list(struct node *n, int key) { while (n && n->key != key) n = n->next; return n; }
int fine_slots(atomic_int *slots) { int i = 0; while (atomic_exchange(&slots[i], 1)) i++; return i; }
int fine_limit_in_memory(volatile int *n) { int i = 0; while (i < *n) i++; return i; }
int fine_try_once(volatile int *lock) {
    while (!*lock) if (__sync_bool_compare_and_swap(lock, 0, 1)) return 1;
    return 0;
}
unsigned fine_cancellable(unsigned x) { while (!ready) x = x * 1103515245 + 12345; return x; }
void fine_delay(void) { for (volatile int i = 0; i < 1000; i++); }

#define NOT_INLINED static __attribute__((noinline))
NOT_INLINED int peek(atomic_int *word) { return *word; }
NOT_INLINED int grab(atomic_int *lock) { return !atomic_exchange(lock, 1); }
NOT_INLINED void relax(void) { _mm_pause(); }
NOT_INLINED void step_aside(void) { sched_yield(); }
extern atomic_int generation;

void spin_through_accessor(atomic_int *flag) { while (!peek(flag)); }
void spin_through_helper(atomic_int *lock) { while (!grab(lock)); }
void spin_reader(atomic_int *rw) {
    for (;;) { int n = *rw; if (n >= 0 && atomic_compare_exchange_weak(rw, &n, n + 1)) return; }
}
void spin_look_then_cas(volatile int *l) { while (*l || !__sync_bool_compare_and_swap(l, 0, 1)); }
void spin_cas_value(int *lock, int me) { while (__sync_val_compare_and_swap(lock, 0, me) != 0); }
void spin_add_zero(int *flag) { while (!__sync_fetch_and_add(flag, 0)); }
void spin_barrier(void) { for (int seen = generation; generation == seen;); }
void spin_until_reached(atomic_long *done, long goal) { while (*done < goal); }
void spin_fenced(int *flag) { while (!*flag) __sync_synchronize(); }
void spin_with_nop(volatile char *flag) { while (*flag) __asm__ volatile("nop"); }
void spin_peterson(volatile int *want, volatile int *turn, int other) { while (want[other] && *turn == other); }
void spin_ring_full(atomic_uint *head, unsigned tail) { while (tail - *head >= 64); }
void spin_semaphore(atomic_int *n) {
    int seen;
    do seen = *n; while (seen == 0 || !atomic_compare_exchange_strong(n, &seen, seen - 1));
}
int spin_seqlock(volatile unsigned *seq, volatile int *x) {
    unsigned before; int value;
    do { while ((before = *seq) & 1) {} value = *x; } while (before != *seq);
    return value;
}
void spin_then_sleep(atomic_int *lock) {
    for (int n = 0; atomic_exchange(lock, 1);) if (++n > 5000) { usleep(1000); n = 0; }
}
int spin_a_while(atomic_int *l) { for (int n = 0; n < 1000; n++) if (!*l && !atomic_exchange(l, 1)) return 1; return 0; }
void spin_with_delay(atomic_int *l) { while (atomic_exchange(l, 1)) for (volatile int n = 0; n < 100; n++); }
void spin_as_owner(atomic_ulong *l) { for (unsigned long none = 0; !atomic_compare_exchange_strong(l, &none, pthread_self());) none = 0; }
void spin_ring_of_ten(volatile unsigned *head, volatile unsigned *tail) { while ((*head + 1) % 10 == *tail); }
void yield_each_hundredth(atomic_int *l) { for (unsigned n = 1; atomic_exchange(l, 1); n++) if (n % 100 == 0) sched_yield(); }
void yield_after_tries(atomic_int *l) {
    for (;; sched_yield()) for (int n = 0; n < 1000; n++) if (!*l && !atomic_exchange(l, 1)) return;
}
void yield_through_wrapper(void) { while (!ready) step_aside(); }
void yield_reader(atomic_int *rw) {
    for (int n; (n = *rw) < 0 || !atomic_compare_exchange_weak(rw, &n, n + 1);) sched_yield();
}
void yield_then_sleep(void) { for (int n = 0; !ready; n++) if (n < 50) sched_yield(); else usleep(1000); }
int yield_bounded(int n) { while (n--) { if (ready) return 1; sched_yield(); } return 0; }

void fine_relaxes(void) { while (!ready) relax(); }
void fine_relaxes_first(void) { for (int n = 0; n < 999 && !ready; n++) relax(); while (!ready) sched_yield(); }
int fine_ref_unless_zero(atomic_int *refs) {
    for (int n = *refs; n;) if (atomic_compare_exchange_weak(refs, &n, n + 1)) return 1;
    return 0;
}
int fine_flag_unless_closed(atomic_int *x) {
    for (int old = *x; !(old & 8);) if (atomic_compare_exchange_weak(x, &old, old | 1)) return 1;
    return 0;
}
void fine_cas_double(_Atomic double *sum, double x) { *sum += x; }
struct node *fine_cas_pop(struct node *_Atomic *top) {
    struct node *old = *top;
    while (old && !atomic_compare_exchange_weak(top, &old, old->next));
    return old;
}
void fine_enqueue(struct node *_Atomic *tail, struct node *n) {
    for (;;) {
        struct node *last = *tail, *next = last->next;
        if (last != *tail) continue;
        if (next) atomic_compare_exchange_strong(tail, &last, next);
        else if (atomic_compare_exchange_strong(&last->next, &next, n)) return;
    }
}
int fine_stable_peek(struct node *_Atomic *top) {
    struct node *n; int key;
    do { if (!(n = *top)) return -1; key = n->key; } while (n != *top);
    return key;
}
int fine_until_steady(volatile int *x) { int a, b = *x; do { a = b; b = *x; } while (a != b); return b; }
void fine_exchange_max(atomic_uint *x, unsigned v) { for (unsigned old; (old = atomic_exchange(x, v)) > v;) v = old; }
int fine_claim_a_bit(atomic_ulong *map) {
    for (unsigned long bits; (bits = *map);) {
        unsigned long bit = 1ul << __builtin_ctzl(bits);
        if (atomic_fetch_and(map, ~bit) & bit) return 1;
    }
    return 0;
}
void fine_append(struct node *at, struct node *n) {
    for (struct node *seen = 0; !atomic_compare_exchange_strong(&at->next, &seen, n); seen = 0) at = seen;
}
int fine_probe(volatile int *table, unsigned h, int key) { while (table[h & 255] != key) h++; return h; }
int fine_root(volatile int *parent, int x) { while (parent[x] != x) x = parent[x]; return x; }
void fine_state_machine(volatile int *state) {
    for (;;) switch (*state) {
        case 0: work(); break;
        case 1: publish(state); break;
        case 2: is_ready(); break;
        case 3: sleep(1); break;
        case 4: getpid(); break;
        case 5: return;
    }
}
