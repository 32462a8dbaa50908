//! What is known about a call: from the name of a library function, or from a small callee.

use iced_x86::Instruction;

use crate::decode::{Reference, Use};
use crate::flow::Graph;
use crate::names::plain;

/// Enough for an accessor, a wrapper or a loop of `pause`.
const SMALL_BYTES: u64 = 96;

/// The number of `sched_yield`, for code that makes the system call itself.
pub(super) const SYS_SCHED_YIELD: u64 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Yield,
    /// A yield if its first argument is zero.
    SleepFor,
    /// A yield if the argument with this index points to a zero `timespec`.
    SleepSpec(usize),
    /// syscall(2), whose first argument says which.
    Syscall,
    TryLock,
    Clock,
    /// It gives one thread the same answer every time.
    Identity,
    /// It gives up the CPU until something happens.
    Block,
}

pub(super) fn small_callee<'p>(caller: &Graph<'p>, call: &Instruction) -> Option<Graph<'p>> {
    let address = caller.callee(call)?.address?;
    let callee = caller.program.function_at(address)?;
    (callee.start == address && callee.end - address <= SMALL_BYTES)
        .then(|| Graph::new(caller.program, callee))
}

pub(super) fn wait_of(symbol: &str) -> Option<Wait> {
    let has = |parts: &[&str]| parts.iter().any(|part| symbol.contains(part));
    Some(match plain(symbol) {
        "sched_yield" | "pthread_yield" | "thrd_yield" => Wait::Yield,
        "runtime.osyield" | "runtime.osyield.abi0" => Wait::Yield,
        "sleep" | "usleep" => Wait::SleepFor,
        "nanosleep" | "thrd_sleep" => Wait::SleepSpec(0),
        "clock_nanosleep" => Wait::SleepSpec(2),
        "syscall" => Wait::Syscall,
        "clock_gettime" | "gettimeofday" | "time" => Wait::Clock,
        "tls_get_addr" | "pthread_self" | "gettid" | "getpid" => Wait::Identity,
        "poll" | "ppoll" | "select" | "pselect" | "pause" => Wait::Block,
        _ if has(&["9yield_now", "11this_thread5yield"]) => Wait::Yield,
        _ if has(&["_clock3now"]) => Wait::Clock,
        _ if has(&["trylock", "try_lock", "tryrdlock", "trywrlock", "trywait"]) => Wait::TryLock,
        _ if has(&["wait", "futex", "sleep"]) => Wait::Block,
        _ => return None,
    })
}

/// Such a function takes vectors, whatever the code before the call looks like.
pub(super) fn takes_vectors(symbol: &str) -> bool {
    // The vector function ABI, Intel's SVML, and a vector type in a C++ signature.
    symbol.starts_with("_ZGV")
        || symbol.starts_with("__svml_")
        || symbol.starts_with("_Z") && symbol.contains("Dv")
}

/// Such a function takes none, even if a register seems to hold one for it.
pub(super) fn takes_no_vectors(symbol: &str) -> bool {
    const NAMES: &str = "malloc calloc realloc free memcpy memmove memset memcmp strlen strcmp \
        puts putchar printf fprintf snprintf read write getpid \
        sin cos tan exp log pow sqrt sinf cosf tanf expf logf powf sqrtf";
    NAMES.split(' ').any(|name| name == plain(symbol))
}

/// `core::core_arch`, as both of rustc's manglings spell it.
const CORE_ARCH: &str = "4core9core_arch";

/// rustc inlines an intrinsic only into a function that enables its target feature. Elsewhere each
/// one is a call, with its vectors passed through memory.
pub(super) fn is_intrinsic(symbol: &str) -> bool {
    symbol.contains(CORE_ARCH) && symbol.contains("_mm")
}

/// The first instruction that calls an intrinsic, or that loads its address for later calls.
pub(super) fn first_intrinsic(graph: &Graph) -> Option<u64> {
    let symbol = |Reference { target, how }| match how {
        Use::Load | Use::Through => graph.program.symbol_in_slot(target),
        Use::Label | Use::Store => None,
        _ => graph.program.symbol_at(target),
    };
    let names_one = |i: &&Instruction| {
        Reference::made_by(i)
            .and_then(symbol)
            .is_some_and(is_intrinsic)
    };
    // One intrinsic may call another, which is not the user's doing.
    let own_name = graph.program.symbol_at(graph.extent.start);
    let first = graph.instructions.iter().find(names_one)?;
    (!own_name.is_some_and(|name| name.contains(CORE_ARCH))).then(|| first.ip())
}
