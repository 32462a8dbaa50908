//! The Python module `avxprof.native`. avxprof/native.pyi documents it.

#[cfg(target_arch = "x86_64")]
mod clock;
mod flame;

#[pyo3::pymodule]
mod native {
    #[pymodule_export]
    use crate::flame::draw_flame_graph;
    #[pymodule_export]
    use avxkit_perf::{BurstWatcher, SharedModule, read_perf_data};
    #[cfg(target_arch = "x86_64")]
    #[pymodule_export]
    use {crate::clock::ClockProbe, crate::clock::LiveClock, avxkit_trace::Tracer};
}
