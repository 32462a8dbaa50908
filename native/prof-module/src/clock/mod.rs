//! The measuring half of `avxprof clock`.

mod live;
mod load;
mod probe;

use std::time::Duration;

pub use live::LiveClock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use load::Load;
use probe::Probe;

#[pyclass(frozen)]
pub struct ClockProbe(Probe);

#[pymethods]
impl ClockProbe {
    #[new]
    fn new() -> Self {
        Self(Probe::calibrated())
    }

    #[staticmethod]
    fn loads() -> Vec<&'static str> {
        Load::supported().map(|load| load.name).collect()
    }

    fn follow(&self, phases: Vec<(String, u64)>) -> PyResult<(Vec<f64>, Vec<f64>)> {
        let phases = phases
            .into_iter()
            .map(|(name, microseconds)| {
                let load = Load::supported()
                    .find(|load| load.name == name)
                    .ok_or_else(|| PyValueError::new_err(format!("this CPU cannot run {name}")))?;
                Ok((load, Duration::from_micros(microseconds)))
            })
            .collect::<PyResult<Vec<_>>>()?;
        Ok(self.0.follow(&phases))
    }
}
