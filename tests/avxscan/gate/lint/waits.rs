//! As waits.c. Rust calls even its own library through the GOT.
use std::sync::atomic::{Ordering::*, *};

#[no_mangle] pub fn spin_cas(l: &AtomicBool) { while l.compare_exchange_weak(false, true, Acquire, Relaxed).is_err() {} }
#[no_mangle] pub fn spin_swap(l: &AtomicBool) { while l.swap(true, Acquire) { while l.load(Relaxed) {} } }
#[no_mangle] pub fn spin_bit(l: &AtomicU8) { while l.fetch_or(1, Acquire) & 1 != 0 {} }
#[no_mangle] pub fn yield_on_flag(l: &AtomicBool) { while !l.load(Acquire) { std::thread::yield_now() } }
#[no_mangle] pub fn fine_hint(l: &AtomicBool) { while !l.load(Acquire) { std::hint::spin_loop() } }
#[no_mangle] pub fn fine_max(l: &AtomicU32) -> u32 { l.fetch_max(7, SeqCst) }
