//! The Python module `avxprof.native`. avxprof/native.pyi documents it.

mod bursts;
#[cfg(target_arch = "x86_64")]
mod clock;
mod flame;
mod module;
mod perf_data;
mod text;
#[cfg(target_arch = "x86_64")]
mod trace;

#[pyo3::pymodule]
mod native {
    use std::collections::HashMap;

    use pyo3::prelude::*;

    use crate::flame;
    #[pymodule_export]
    use crate::text::TextCollector;
    #[pymodule_export]
    use crate::{bursts::BurstWatcher, module::Call, module::Module, perf_data::read_perf_data};
    #[cfg(target_arch = "x86_64")]
    #[pymodule_export]
    use crate::{clock::ClockProbe, clock::LiveClock, trace::Tracer};

    #[pyfunction]
    fn draw_flame_graph(
        folded: &str,
        colors: HashMap<String, flame::Rgb>,
        unit: String,
    ) -> PyResult<String> {
        Ok(flame::draw(folded, colors, unit)?)
    }
}
