// As waits.c, with the standard library's atomics, clocks and threads.
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

using std::chrono::steady_clock;
constexpr auto relaxed = std::memory_order_relaxed, acquire = std::memory_order_acquire;

extern "C" {
void spin_flag(std::atomic_flag &lock) { while (lock.test_and_set(acquire)) {} }
void spin_bool(std::atomic<bool> &ready) { while (!ready) {} }
void spin_test_first(std::atomic<bool> &lock) {
    for (;;) { if (!lock.exchange(true, acquire)) return; while (lock.load(relaxed)) {} }
}
void spin_cas(std::atomic<bool> &lock) {
    bool expected;
    do expected = false; while (!lock.compare_exchange_weak(expected, true));
}
void spin_mutex(std::mutex &mutex) { while (!mutex.try_lock()) {} }
bool spin_to_deadline(std::atomic<bool> &ready, steady_clock::time_point end) {
    while (!ready) if (steady_clock::now() > end) return false;
    return true;
}
void yield_flag(std::atomic_flag &lock) { while (lock.test_and_set()) std::this_thread::yield(); }
void yield_count(std::atomic<long> &left) { while (left > 0) std::this_thread::yield(); }

void fine_sleeps(std::atomic<bool> &ready) {
    while (!ready) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}
void fine_library_wait(std::atomic<int> &word) { word.wait(0); }
void fine_float_sum(std::atomic<float> &sum, float x) { sum.fetch_add(x); }
void fine_minimum(std::atomic<long> &least, long x) {
    for (long seen = least; x < seen && !least.compare_exchange_weak(seen, x);) {}
}
}
