//! The class `Cpu`.

use avxkit_core::FEATURES;
use avxkit_core::cpu::{self, Vendor};
use pyo3::prelude::*;

#[pyclass(frozen, module = "avxkit.binary.native")]
pub struct Cpu(pub cpu::Cpu);

#[pymethods]
impl Cpu {
    #[new]
    fn new(name: &str, vendor: &str, signature: u32, flags: Vec<String>) -> Self {
        let vendor = Vendor::with_id(vendor);
        Cpu(cpu::Cpu::new(name, vendor, signature, flags))
    }

    #[staticmethod]
    fn models() -> Vec<(Vec<&'static str>, Cpu)> {
        let models = cpu::Cpu::models().iter().cloned();
        models.map(|(names, cpu)| (names, Cpu(cpu))).collect()
    }

    #[staticmethod]
    fn host() -> Option<Cpu> {
        #[cfg(target_arch = "x86_64")]
        return Some(Cpu(cpu::Cpu::host()));
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    fn changed(&self, name: String, added: Vec<String>, removed: Vec<String>) -> Cpu {
        let mut cpu = self.0.clone();
        cpu.name = name;
        added.iter().for_each(|feature| cpu.add(feature));
        removed.iter().for_each(|feature| cpu.remove(feature));
        Cpu(cpu)
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn vendor(&self) -> &str {
        self.0.vendor.id()
    }

    #[getter]
    fn signature(&self) -> u32 {
        self.0.signature
    }

    #[getter]
    fn flags(&self) -> Vec<&String> {
        self.0.flags.iter().collect()
    }

    #[getter]
    fn lacks(&self) -> Vec<&'static str> {
        let all = FEATURES.iter().map(|f| f.name).chain(["ymm", "zmm"]);
        all.filter(|feature| !self.0.runs(feature)).collect()
    }
}
