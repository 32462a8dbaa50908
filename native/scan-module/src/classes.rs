//! The core's values as read-only Python objects.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use avxkit_core::{self as core, Binary, FEATURES, Links, Selector, cpu};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::binding::{class, run, run_here};

fn each<T: Clone, U>(values: &[T], class: fn(T) -> U) -> Vec<U> {
    values.iter().cloned().map(class).collect()
}

class!(CodeFile(file: Binary) {
    fields(file.facts) {
        appended_at, build_id, debuglink, has_symtab, interpreter, soname, needed, filters,
        auxiliaries, auditors, rpath, runpath, nodeflib, needed_level,
    }
    getters {
        kind = format!("{:?}", file.facts.kind).to_lowercase();
        format = format!("{:?}", file.facts.format).to_lowercase();
    }
    methods(run_here) {
        with_debug_file(path: PathBuf) = CodeFile(file.with_debug_file(&path)?);
        haswell_part() = file.haswell_part()?.map(CodeFile);
        member_levels() = file.member_levels()?;
    }
    methods(run) {
        function_at(address: u64) = file.function_at(address)?.map(Function);
        code_between(start: u64, end: u64) = file.code_between(start, end)?;
        call_ending_at(address: u64) = file.call_ending_at(address)?.map(CallInstruction);
        hints(addresses: Vec<u64>) = file.hints(&addresses)?;
        summaries(lineup: &Lineup, imports: bool) = Summaries(file.summaries(&lineup.0, imports)?);
        imports() = file.imports()?;
        defines(name: &str) = file.defines(name)?;
        #[pyo3(signature = (*, watch = Vec::new(), lint = false))]
        scan(watch: Vec<String>, lint: bool) = Scan(file.scan(&watch, lint)?);
        #[pyo3(signature = (*, name = None, address = None))]
        listings(name: Option<String>, address: Option<u64>) = {
            let by_name = Selector::Name(name.unwrap_or_default());
            let found = file.listings(&address.map_or(by_name, Selector::Address))?;
            Vec::from_iter(found.into_iter().map(Listing))
        };
    }
}
    #[new]
    fn new(py: Python, source: &Bound<PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = source.cast::<PyBytes>() {
            let bytes = bytes.as_bytes().to_vec();
            return run_here(py, || Binary::from_bytes(bytes)).map(CodeFile);
        }
        let path: PathBuf = source.extract()?;
        run_here(py, || Binary::open(&path)).map(CodeFile)
    }

    #[staticmethod]
    fn thin_members(py: Python, archive: &[u8]) -> PyResult<Vec<OsString>> {
        run_here(py, || core::thin_members(archive))
    }

    fn keep_analysis(&self, py: Python) -> PyResult<()> {
        run(py, || self.0.keep_analysis())
    }
);

class!(Function(function: core::Function) {
    fields(function) {
        member, section, name, symbol, aliases, ifunc, address, size, has_unwind_data,
    }
    fields(function.tally) { instructions, ymm, zmm, heavy, license, undecoded_bytes }
    getters {
        fingerprint = function.tally.fingerprint.to_hex();
        width = function.tally.width.name();
        features = Vec::from_iter(BTreeSet::from_iter(function.tally.features.names()));
        first_use = BTreeMap::from_iter(function.tally.first_use.iter().copied());
    }
});

class!(Finding(finding: core::Finding) {
    fields(finding) { rule, address }
    getters { function = Function(finding.function.clone()); }
});

class!(Scan(scan: core::Scan) {
    fields(scan) { function_count, instructions, undecoded_bytes }
    getters {
        functions = each(&scan.functions, Function);
        undecoded = each(&scan.undecoded, Function);
        findings = each(&scan.findings, Finding);
        features = Vec::from_iter(BTreeSet::from_iter(scan.features.names()));
        foreign_members =
            each(&scan.foreign_members, |(name, why, what)| (name, format!("{why:?}"), what));
        listed = scan.functions.len();
    }
}
    fn function(&self, index: usize) -> PyResult<Function> {
        let found = self.0.functions.get(index).cloned();
        found.map(Function).ok_or_else(|| PyIndexError::new_err(index))
    }
);

class!(Line(line: core::Line) {
    fields(line) { address, encoding, text, target, heavy, features, loop_depth }
    getters { width = line.width.name(); }
});

class!(Listing(listing: core::Listing) {
    fields(listing) { loops }
    getters {
        function = Function(listing.function.clone());
        lines = each(&listing.lines, Line);
    }
});

class!(CallInstruction(call: core::CallInstruction) {
    fields(call) { address, end, target, symbol }
    getters { is_direct = call.operand.is_some(); }
}
    fn enters(&self, symbol: Option<&str>, address: Option<u64>) -> bool {
        self.0.enters(symbol, address)
    }
);

class!(Route(route: core::Route) {
    fields(route) { proven }
    getters { tail_calls = each(&route.tail_calls, |(file, jump)| (file, CallInstruction(jump))); }
});

class!(SourceLine(source: core::SourceLine) {
    fields(source) { function, line, column }
    getters { path = source.path.as_os_str(); }
});

class!(SourceLines(lines: core::SourceLines) {
    methods(run_here) {
        unit_at(address: u64) = lines.unit_at(address);
        at(address: u64) = each(&lines.at(address)?, SourceLine);
    }
}
    #[new]
    fn new(py: Python, path: PathBuf, supplementary: Option<PathBuf>) -> PyResult<Self> {
        run_here(py, || core::SourceLines::open(&path, supplementary.as_deref())).map(SourceLines)
    }
);

class!(Cpu(cpu: cpu::Cpu) {
    fields(cpu) { name, signature }
    getters {
        vendor = cpu.vendor.id();
        flags = Vec::from_iter(&cpu.flags);
        lacks = (FEATURES.iter().map(|f| f.name).chain(["ymm", "zmm"]))
            .filter(|feature| !cpu.runs(feature))
            .collect::<Vec<_>>();
    }
}
    #[new]
    fn new(name: &str, vendor: &str, signature: u32, flags: Vec<String>) -> Self {
        Cpu(cpu::Cpu::new(name, cpu::Vendor::with_id(vendor), signature, flags))
    }

    #[staticmethod]
    fn models() -> Vec<(Vec<&'static str>, Cpu)> {
        each(cpu::Cpu::models(), |(names, cpu)| (names, Cpu(cpu)))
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
);

class!(Summaries(summaries: core::Summaries) {});

/// Libraries, whether one is unseen, whether the file is a target, and its lowest level.
type Place = (Vec<usize>, bool, bool, u8);

/// Member, section, function, feature; address, reach, path, why.
type Verdict = (
    (Option<String>, Option<String>, u64, &'static str),
    (u64, String, Vec<String>, String),
);

class!(Lineup(lineup: core::Lineup) {}
    #[new]
    fn new(asked: Vec<Py<Cpu>>) -> Self {
        let asked: Vec<_> = asked.iter().map(|cpu| cpu.get().0.clone()).collect();
        Lineup(core::Lineup::new(&asked))
    }

    /// `native.pyi` describes the tuples.
    fn judge(
        &self,
        py: Python,
        files: Vec<(Py<Summaries>, Place)>,
        asked: Vec<String>,
    ) -> PyResult<Vec<(u8, bool, Vec<Verdict>)>> {
        let links = |(libraries, has_unseen_library, is_target, lowest_level)| Links {
            libraries,
            has_unseen_library,
            is_target,
            lowest_level,
        };
        let files: Vec<_> = (files.iter())
            .map(|(summaries, place)| (&summaries.get().0, links(place.clone())))
            .collect();
        let judgments = run(py, || Ok(core::judge(&self.0, &files, &asked)))?;
        let verdict = |v: core::Verdict| {
            let reach = format!("{:?}", v.reach).to_lowercase();
            ((v.member, v.section, v.function, v.feature), (v.address, reach, v.path, v.why))
        };
        let rows = |verdicts: Vec<_>| verdicts.into_iter().map(verdict).collect();
        Ok(judgments.into_iter().map(|j| (j.needs, j.is_throughout, rows(j.verdicts))).collect())
    }
);
