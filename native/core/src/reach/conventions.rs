//! What systems and language runtimes do with the functions and tables that a file hands them.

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
pub(super) fn entry_of_export(name: &str) -> Option<Entry> {
    const PREFIXES: &str = "PyInit_ PyInitU_ PyModExport_ napi_register_module_v \
        node_register_module_v Java_ JNI_OnLoad Init_ luaopen_ boot_ R_init_";
    match name {
        "main" => Some(Entry::Program),
        "get_module" | "init_module" => Some(Entry::Module),
        _ => (PREFIXES.split(' ').any(|p| name.starts_with(p))).then_some(Entry::Module),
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

/// Whether a host program loads the file, and then calls only what the file hands it.
pub(super) fn marks_module(export: &str) -> bool {
    const PREFIXES: &str = "PyInit napi_register_module_v node_register_module_v Java_ JNI_OnLoad";
    PREFIXES.split(' ').any(|prefix| export.starts_with(prefix))
}

/// The C library's functions that print a warning, and are sure to return.
#[rustfmt::skip]
pub(super) const PRINTERS: [&str; 9] = [
    "putchar", "fputc", "puts", "fputs", "fwrite", "printf", "fprintf", "__printf_chk",
    "__fprintf_chk",
];

/// Stands among the features for code that a program makes or loads as data.
pub(super) const CODE_FROM_DATA: &str = "code-from-data";

/// The functions that can make memory executable. Go's are in each program, and make system calls.
#[rustfmt::skip]
pub(super) const MAPPERS: [&str; 13] = [
    "mmap", "mmap64", "mprotect", "VirtualAlloc", "VirtualProtect", "syscall.Mmap",
    "syscall.Mprotect", "syscall.RawSyscall", "syscall.RawSyscall6", "syscall.Syscall",
    "syscall.Syscall6", "golang.org/x/sys/unix.Mmap", "golang.org/x/sys/unix.Mprotect",
];

/// Whether a call of one of the `MAPPERS` lets data run as code. `argument` counts from 0.
pub(super) fn maps_code(name: &str, argument: impl Fn(usize) -> Option<u64>) -> bool {
    const SYS_MMAP: u64 = 9;
    const SYS_MPROTECT: u64 = 10;
    const PAGE_EXECUTE_READ: u64 = 0x20;
    let has_exec = |number| argument(number).is_some_and(|protection| protection & !3 == 4);
    match name.rsplit('.').next().unwrap_or(name) {
        "mmap" | "mmap64" | "mprotect" => has_exec(2),
        "Mmap" | "Mprotect" => has_exec(3),
        "VirtualAlloc" => argument(3).is_some_and(|protection| protection & 0xf0 != 0),
        // MinGW's start-up code makes its own code writable for a moment, which adds no code.
        "VirtualProtect" => argument(2) == Some(PAGE_EXECUTE_READ),
        _ => matches!(argument(0), Some(SYS_MMAP | SYS_MPROTECT)) && has_exec(3),
    }
}

/// Whether a table is Go's `moduledata`. Through it the runtime lists every interface table, which
/// does not make their methods run.
pub(super) fn is_go_module_data(layout: &Layout, table: u64) -> bool {
    let header = layout.pointer_at(table).filter(|_| layout.is_go);
    let magic = header.and_then(|header| layout.initial(header, 4).exact());
    magic.is_some_and(|magic| magic >> 4 == 0xfff_ffff)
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
        let text = |index| self.layout.word_at(self.layout.pointer_at(field(index))?);
        let is_named = |index| text(index).is_some();
        // `PyMethodDef`, and a `Py_mod_exec` slot, which some other slot or the end follows.
        let is_python = || {
            is_named(-1) && (1..0x400).contains(&number(1))
                || number(-1) == 2 && matches!(number(1), 0 | 3 | 4) && number(2) <= 2
        };
        // `napi_property_descriptor`, and `napi_module`.
        let is_node = || is_named(-2) && number(-1) == 0 || number(-2) == 1 && is_named(-1);
        // `JNINativeMethod`.
        let is_java = text(-1).is_some_and(|signature| signature.starts_with('(')) && is_named(-2);
        self.python && is_python() || self.node && is_node() || is_java
    }
}
