/* avxsched.h, from avxkit: marks for calls that run wide vector code.
 * SPDX-License-Identifier: MIT
 *
 *     with_avx();                        if (AVXSCHED_CALL(f(x)) < 0)
 *     n = f(x);                              ...
 *     without_avx();
 *
 * Marks nest and keep errno. They do nothing until a runtime is present, as under
 * `avxsched run`. A longjmp ends the marks that began after its setjmp.
 *
 * A compiler moves a call that has no side effects down to where its result is used. AVXSCHED_CALL
 * prevents that, by handing the result to an empty asm statement. Lines of marks cannot.
 */
#ifndef AVXSCHED_H
#define AVXSCHED_H

/* clang-format off */
#if defined(__x86_64__) && defined(__LP64__) && defined(__ELF__) && defined(__GNUC__) \
    && !defined(__ASSEMBLER__)

/* The project's choice of warnings is not meant for this file. */
#if __INCLUDE_LEVEL__
#pragma GCC system_header
#endif

/* A weak C symbol would be bound to null for good in a non-PIE program, so go through the GOT.
 * These are macros because gcc cannot inline into a function with another target attribute. */
#define AVXSCHED_HOOK_(symbol) (__extension__({ \
    void (*avxsched_hook_)(void); \
    __asm__(".weakref " #symbol "_%=, " #symbol "\n\t{movq " #symbol "_%=@GOTPCREL(%%rip), %0" \
            "|mov %0, [rip + " #symbol "_%=@GOTPCREL]}" : "=r"(avxsched_hook_)); \
    if (avxsched_hook_) avxsched_hook_(); }))

/* The compiler cannot tell that the trap is never reached, so it moves no call up across it. */
#define with_avx() (__extension__({ \
    int avxsched_never_ = 0; \
    AVXSCHED_HOOK_(avxsched_enter_v1); \
    __asm__ __volatile__("" : "+r"(avxsched_never_) : : "memory"); \
    if (avxsched_never_) __builtin_trap(); }))
#define without_avx() AVXSCHED_HOOK_(avxsched_leave_v1)

#ifndef __cplusplus

static __inline__ __attribute__((__unused__)) void avxsched_end_(const int *avxsched_guard_)
{
    (void)avxsched_guard_;
    without_avx();
}

/* clang would warn of `a ? f() : g();`. */
#ifdef __clang__
#define AVXSCHED_MAY_BE_UNUSED_(statement) _Pragma("clang diagnostic push") \
    _Pragma("clang diagnostic ignored \"-Wunused-value\"") statement _Pragma("clang diagnostic pop")
#else
#define AVXSCHED_MAY_BE_UNUSED_(statement) statement
#endif

/* Only one copy of the call is evaluated. The others are there because void has no variables.
 * The asm gets a copy of the result, so that the compiler still knows what it knew of the value. */
#define AVXSCHED_CALL(call) (__extension__({ \
    const int avxsched_guard_ __attribute__((__cleanup__(avxsched_end_), __unused__)) \
        = (with_avx(), 0); \
    enum { avxsched_void_ = __builtin_types_compatible_p(__typeof__(((void)0, call)), void) }; \
    __builtin_choose_expr(avxsched_void_, call, ({ \
        __auto_type avxsched_result_ \
            = __builtin_choose_expr(avxsched_void_, 0, ((void)0, call)); \
        __auto_type avxsched_copy_ = avxsched_result_; \
        __asm__ __volatile__("" : : "m"(avxsched_copy_)); \
        AVXSCHED_MAY_BE_UNUSED_(avxsched_result_;) })); }))

#else

#if __cplusplus >= 201103L
#define AVXSCHED_NOEXCEPT_ noexcept
#else
#define AVXSCHED_NOEXCEPT_
#endif

/* A statement expression would copy references and destroy temporaries early, so the guard is a
 * temporary. Where a result can pass through unchanged, the comma ends the mark right after the
 * call. Otherwise it ends with the full expression. A wide vector can pass only if the whole file
 * is compiled for its width: how it is returned depends on the function's target. */
extern "C++" {
struct avxsched_guard_ {
    mutable bool marked_;
    avxsched_guard_() AVXSCHED_NOEXCEPT_ : marked_(true) { with_avx(); }
    ~avxsched_guard_() { end_(); }
    void end_() const { if (marked_) without_avx(); marked_ = false; }
};

#if __cplusplus >= 201103L
template <class T_, bool> struct avxsched_if_ {};
template <class T_> struct avxsched_if_<T_, true> { typedef T_ type_; };
#if defined(__AVX512F__)
#define AVXSCHED_WIDEST_ 64
#elif defined(__AVX__)
#define AVXSCHED_WIDEST_ 32
#else
#define AVXSCHED_WIDEST_ 16
#endif
template <class T_> struct avxsched_result_ : avxsched_if_<T_,
    (sizeof(T_) <= 16 || (sizeof(T_) <= AVXSCHED_WIDEST_ && sizeof(T_) == __alignof__(T_)))
    && __is_trivially_copyable(T_) && __is_trivially_constructible(T_, T_)> {};
template <class T_> struct avxsched_result_<T_ &> { typedef T_ &type_; };
template <> struct avxsched_result_<void> {};

template <class T_> inline typename avxsched_result_<T_>::type_
operator,(const avxsched_guard_ &avxsched_g_, T_ &&avxsched_r_) noexcept
{
    T_ avxsched_copy_(static_cast<T_ &&>(avxsched_r_));
    __asm__ __volatile__("" : : "r"(__builtin_addressof(avxsched_copy_)) : "memory");
    avxsched_g_.end_();
    return static_cast<T_>(static_cast<T_ &&>(avxsched_r_));
}
#endif
}
#define AVXSCHED_CALL(...) (avxsched_guard_(), __VA_ARGS__)

#endif
#else

#define with_avx() ((void)0)
#define without_avx() ((void)0)
#if defined(__cplusplus) && __cplusplus >= 201103L
#define AVXSCHED_CALL(...) (__VA_ARGS__)
#else
#define AVXSCHED_CALL(call) (call)
#endif

#endif
#endif
