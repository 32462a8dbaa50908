/* The stubs, and what happens before and after a call through one. */
#include <linux/futex.h>
#include <unwind.h>

#include "runtime.h"

struct stub {
    uintptr_t function;
    unsigned roles;
};

struct call {
    uintptr_t callers_r14, callers_r15;
    const struct stub *volatile stub; /* null while the record is free */
    const void *return_slot;          /* on the stack */
    bool saw_longjmp;
};

_Static_assert(sizeof(struct stub) == STUB_DATA_SIZE, "trampoline.S indexes the stubs");

#pragma GCC visibility push(hidden)
extern const char avxsched_stub_code[], avxsched_after_call[], avxsched_landing_pad[];
#pragma GCC visibility pop

struct stub avxsched_stubs[STUB_COUNT];

/* A pool and not a stack: coroutines return in any order, and after a longjmp never. */
static PER_THREAD struct call calls[32];
static PER_THREAD struct _Unwind_Exception *exception_in_flight;

uintptr_t avxsched_stub_for(uintptr_t function, unsigned roles, bool may_create)
{
    for (unsigned i = 0; i < STUB_COUNT; i++) {
        struct stub *stub = &avxsched_stubs[i];

        if (!stub->function && !may_create)
            break;
        if (!stub->function)
            *stub = (struct stub){function, roles};
        if (stub->function == function && stub->roles == roles)
            return (uintptr_t)avxsched_stub_code + i * STUB_CODE_SIZE;
    }
    return 0;
}

/* A longjmp may only switch coroutines, so a call is over only once its return address is gone
 * from the stack. That stack may have been unmapped, so a futex operation that wakes nobody does
 * the comparison. */
static bool will_never_return(const struct call *call)
{
    long result = avxsched_syscall(SYS_futex, call->return_slot, (long)FUTEX_CMP_REQUEUE_PRIVATE,
                                   0L, 0L, call->return_slot, avxsched_after_call);

    return result == -EAGAIN || result == -EFAULT;
}

static struct call *claim_record(const struct stub *stub, const void *return_slot)
{
    struct call *call = calls, *end = calls + COUNT(calls);

    while (call < end && call->stub)
        call++;
    if (call == end)
        for (call = calls; call < end && !(call->saw_longjmp && will_never_return(call));)
            call++;
    if (call == end)
        return NULL;
    call->saw_longjmp = false;
    call->stub = stub;
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
    call->return_slot = return_slot;
    return call;
}

/* Returns null if the function is to return straight to its caller. That is no loss when the
 * records have run out in nested calls, since those keep the thread marked. */
struct call *avxsched_begin_call(const struct stub *stub, void *first_argument, void *return_slot)
{
    if (stub->roles & SETJMP) {
        avxsched_at_setjmp(first_argument);
    } else if (stub->roles & LONGJMP) {
        for (struct call *call = calls; call < calls + COUNT(calls); call++)
            call->saw_longjmp = true;
        avxsched_at_longjmp(first_argument);
    } else if (stub->roles & EXECUTES) {
        avxsched_affinity_before_exec();
    }
    if (stub->roles & (SETJMP | LONGJMP | EXECUTES))
        return NULL;
    if (!(stub->roles & MARKED) && !avxsched_thread.is_narrowed)
        return NULL;
    struct call *call = claim_record(stub, return_slot);
    if (call && stub->roles & MARKED)
        avxsched_enter_v1();
    else if (!call && !avxsched_thread.depth)
        REPORT_ONCE("--wrap", "some calls are not marked, since # others have yet to return",
                    (uint64_t[]){COUNT(calls)});
    if (stub->roles & USES_MASK)
        avxsched_suspend_affinity();
    return call;
}

void avxsched_end_call(struct call *call)
{
    unsigned roles = call->stub->roles;

    call->stub = NULL;
    if (roles & MARKED)
        avxsched_leave_v1();
    if (roles & USES_MASK)
        avxsched_resume_affinity();
}

/* The exception does not travel in a register: _Unwind_SetGR aborts when the unwinder at work is a
 * program's own static copy. */
_Unwind_Reason_Code avxsched_personality(int version, _Unwind_Action actions,
                                         _Unwind_Exception_Class exception_class,
                                         struct _Unwind_Exception *exception,
                                         struct _Unwind_Context *context)
{
    if (!(actions & _UA_CLEANUP_PHASE))
        return _URC_CONTINUE_UNWIND;
    exception_in_flight = exception;
    _Unwind_SetIP(context, (uintptr_t)avxsched_landing_pad);
    return _URC_INSTALL_CONTEXT;
}

void avxsched_end_call_and_rethrow(struct call *call)
{
    struct _Unwind_Exception *exception = exception_in_flight;

    avxsched_end_call(call);
    _Unwind_Resume(exception);
}
