//! The Python module `avxprof.native`. avxprof/native.pyi documents it.

mod bursts;
#[cfg(target_arch = "x86_64")]
mod clock;
mod collector;
mod flame;
mod module;

#[pyo3::pymodule]
mod native {
    #[pymodule_export]
    use crate::collector::{TextCollector, read_perf_data};
    #[pymodule_export]
    use crate::{bursts::BurstWatcher, flame::draw_flame_graph, module::Call, module::Module};
    #[cfg(target_arch = "x86_64")]
    #[pymodule_export]
    use {crate::clock::ClockProbe, crate::clock::LiveClock, avxkit_trace::Tracer};
}
