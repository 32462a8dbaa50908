//! What systems and language runtimes do with the functions and tables that a file hands them.

use std::sync::LazyLock;

use rustc_hash::FxHashSet;

use super::layout::Layout;

/// Why a function runs without being called from the scanned code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entry {
    Initializer,
    Program,
    Module,
    Export,
}

impl Entry {
    pub fn description(self) -> &'static str {
        match self {
            Entry::Initializer => "an initializer or finalizer",
            Entry::Program => "the program's start",
            Entry::Module => "an entry point of the module",
            Entry::Export => "an exported function",
        }
    }
}

/// The exports that Python, Node, a JVM, Ruby, Lua, Perl, R, PHP and Linux look for by name.
pub(super) fn entry_of_export(name: &str) -> Entry {
    const PREFIXES: &str = "PyInit_ PyInitU_ PyModExport_ napi_register_module_v \
        node_register_module_v Java_ JNI_OnLoad Init_ luaopen_ boot_ R_init_";
    match name {
        "main" => Entry::Program,
        "get_module" | "init_module" => Entry::Module,
        _ if PREFIXES.split(' ').any(|p| name.starts_with(p)) => Entry::Module,
        _ => Entry::Export,
    }
}

/// Go's runtime reaches these through tables of its own.
pub(super) fn entry_of_go_function(name: &str) -> Option<Entry> {
    let unnumbered = name.trim_end_matches(|c: char| c.is_ascii_digit());
    match name {
        "main.main" => Some(Entry::Program),
        _ if name.contains(['(', '[']) => None,
        _ if name.ends_with(".init") && name.rsplit('/').next()?.matches('.').count() == 1 => {
            Some(Entry::Initializer)
        }
        _ => unnumbered.ends_with(".init.").then_some(Entry::Initializer),
    }
}

/// Whether an imported function calls the functions that it is given.
pub(super) fn calls_back(name: &str) -> bool {
    const NAMES: &str = "__libc_start_main pthread_create pthread_once thrd_create call_once \
        atexit __cxa_atexit qsort qsort_r bsearch signal __kmpc_fork_call CreateThread \
        _beginthreadex dispatch_once_f napi_create_function napi_create_async_work";
    static KNOWN: LazyLock<FxHashSet<&str>> = LazyLock::new(|| NAMES.split(' ').collect());
    KNOWN.contains(name) || name.starts_with("GOMP_parallel") || takes_method_table(name)
}

/// Its caller mostly builds the table on the stack.
pub(super) fn takes_method_table(name: &str) -> bool {
    matches!(name, "napi_define_properties" | "napi_define_class")
}

/// Whether an imported function or variable holds the answer of a CPU check, by its name.
pub(super) fn tells_cpu(name: &str) -> bool {
    const NAMES: &str = "getauxval __getauxval _rtld_global_ro __cpu_model __isa_available \
        IsProcessorFeaturePresent GetEnabledXStateFeatures sysctlbyname";
    const PARTS: &str = "cpuid cpufeature cpuflag cpucap cpusupport cpuhas cpuinfo ia32cap hwcap";
    let letters = name.replace('_', "").to_ascii_lowercase();
    NAMES.split(' ').any(|known| known == name) || PARTS.split(' ').any(|p| letters.contains(p))
}

/// glibc's way to ask, behind `CPU_FEATURE_ACTIVE`, gives the address of the answer.
pub(super) fn points_to_answer(name: &str) -> bool {
    name == "__x86_get_cpuid_feature_leaf"
}

/// `AT_HWCAP` and `AT_HWCAP2`. The other entries of the auxiliary vector are no features.
pub(super) fn asks_for_features(name: &str, argument: Option<u64>) -> bool {
    !name.ends_with("getauxval") || matches!(argument, None | Some(16 | 26))
}

/// Whether a name says which CPUs its function is for, so that the caller has to choose.
pub(super) fn names_a_variant(name: &str) -> bool {
    const PARTS: &str = "avx sse2 sse3 sse4 bmi2 fma3 fma4 _fma haswell skylake x86_64_v \
        aesni vaes pclmul _clmul _shani shaext";
    let lower = name.to_ascii_lowercase();
    name.starts_with("_ZGV") || PARTS.split(' ').any(|part| lower.contains(part))
}

/// Tells the function pointers in a module's method tables from its other pointers.
pub(super) struct MethodTables<'l> {
    layout: &'l Layout<'l>,
    python: bool,
    node: bool,
}

impl<'l> MethodTables<'l> {
    pub fn new(layout: &'l Layout<'l>) -> Self {
        let exports = layout.linkage.exports.iter().map(|e| e.name.bytes());
        let mut names = exports.chain(layout.imports.iter().map(|name| name.as_bytes()));
        MethodTables {
            layout,
            python: (names.clone()).any(|n| n.starts_with(b"PyInit") || n.starts_with(b"PyModule")),
            node: names.any(|name| name.starts_with(b"napi_")),
        }
    }

    /// Whether the function pointer at a place is a method, by the fields around it.
    pub fn holds_method(&self, place: u64) -> bool {
        let field = |index: i64| place.wrapping_add_signed(8 * index);
        let number = |index| self.layout.initial(field(index), 8).exact().unwrap_or(!0);
        let text = |index| {
            let memory = &self.layout.program.image.memory;
            let bytes = memory.bytes_from(self.layout.pointer_at(field(index))?)?;
            let length = bytes.iter().take(256).position(|b| !b.is_ascii_graphic())?;
            (length > 0 && bytes[length] == 0).then(|| &bytes[..length])
        };
        let is_named = |index| text(index).is_some();
        // `PyMethodDef`, and a `Py_mod_exec` slot, which some other slot or the end follows.
        let is_python = || {
            is_named(-1) && (1..0x400).contains(&number(1))
                || number(-1) == 2 && matches!(number(1), 0 | 3 | 4) && number(2) <= 2
        };
        // `napi_property_descriptor`, and `napi_module`.
        let is_node = || is_named(-2) && number(-1) == 0 || number(-2) == 1 && is_named(-1);
        // `JNINativeMethod`.
        let is_java = text(-1).is_some_and(|signature| signature[0] == b'(') && is_named(-2);
        self.python && is_python() || self.node && is_node() || is_java
    }
}
