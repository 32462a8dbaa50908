//! The system calls that map code, start programs, or could tell a program about the real CPU.

use std::ffi::{CString, OsStr};
use std::fs;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use libc::PROT_EXEC;
use memchr::memmem;

use crate::filter::NOT_FOR_READING;
use crate::procfs::{self, Area, PAGE, Status};
use crate::stop::{Mapping, Memory, Pending, Process, Stop};
use crate::tracee::Registers;
use crate::{generated, signals, traps, undecided};

pub(crate) const ARCH_SET_CPUID: u64 = 0x1012;
const CODE_SEGMENT_64: u64 = 0x33;

/// At the entry of a call that the filter stops.
pub(crate) fn enter(stop: &mut Stop) -> io::Result<()> {
    let call = stop.tracee.registers()?;
    let pending = match call.orig_rax as i64 {
        libc::SYS_rt_sigprocmask => return signals::note_mask(stop, &call),
        libc::SYS_rt_sigaction => {
            let action = stop.process.memory.read(call.rsi, 32);
            action.try_into().ok().map(Pending::Action)
        }
        libc::SYS_mremap => {
            let mut withheld = stop.process.withheld.iter().rev();
            let found = withheld.find(|(range, _)| range.contains(&call.rdi));
            found.map(|&(_, protection)| Pending::Move(protection))
        }
        _ if stop.run.is_over => None,
        libc::SYS_seccomp | libc::SYS_prctl => {
            stop.process.is_sandboxed = true;
            None
        }
        libc::SYS_shmat => {
            generated::note_unchecked(stop);
            None
        }
        libc::SYS_mmap => map(stop, &call)?,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => protect(stop, &call)?,
        libc::SYS_open => open(stop, &call, libc::AT_FDCWD, call.rdi, call.rsi)?,
        libc::SYS_openat => open(stop, &call, call.rdi as i32, call.rsi, call.rdx)?,
        libc::SYS_openat2 => {
            let flags = stop.process.memory.word(call.rdx).unwrap_or(u64::MAX);
            open(stop, &call, call.rdi as i32, call.rsi, flags)?
        }
        // Programs take the kernel's word for these two features, and do not ask the CPU.
        libc::SYS_pkey_alloc if !stop.run.cpu.runs("pku") => return fail(stop, call, libc::ENOSPC),
        libc::SYS_arch_prctl if !stop.run.cpu.runs("amx_tile") => {
            return fail(stop, call, libc::EOPNOTSUPP);
        }
        libc::SYS_ptrace => {
            let cause = "a process can have only one tracer, so it could not trace its own. \
                         Run the debugger's program directly, or leave that test out";
            stop.unchecked("the use of ptrace by", cause);
            None
        }
        _ => None,
    };
    stop.thread.pending = pending.map(|pending| (pending, call));
    Ok(())
}

/// Skips a call, and has it return an error.
fn fail(stop: &Stop, call: Registers, error: i32) -> io::Result<()> {
    let (orig_rax, rax) = (u64::MAX, -i64::from(error) as u64);
    stop.tracee.set_registers(&Registers {
        orig_rax,
        rax,
        ..call
    })
}

/// At the exit of a call that left something pending.
pub(crate) fn exit(stop: &mut Stop) -> io::Result<()> {
    let Some((pending, call)) = stop.thread.pending.take() else {
        return Ok(());
    };
    let mut registers = stop.tracee.registers()?;
    let result = registers.rax;
    if matches!(pending, Pending::Wait) {
        return signals::end_wait(stop, call, registers);
    }
    if matches!(pending, Pending::Withhold | Pending::Serve(_)) {
        (registers.rdi, registers.rsi, registers.rdx) = (call.rdi, call.rsi, call.rdx);
        registers.orig_rax = call.orig_rax;
        stop.tracee.set_registers(&registers)?;
    }
    let is_mmap = call.orig_rax == libc::SYS_mmap as u64;
    match pending {
        _ if (result as i64) < 0 => {}
        Pending::Exec => stop.call(libc::SYS_arch_prctl, [ARCH_SET_CPUID, 0, 0, 0])?,
        Pending::Action(action) => *signals::action(stop, call.rdi as i32) = action,
        Pending::Serve(text) => fs::write(stop.proc(format!("fd/{result}")), text)?,
        Pending::Withhold => {
            let start = if is_mmap { result } else { call.rdi };
            let range = start..start + call.rsi.next_multiple_of(PAGE);
            generated::note_withheld(stop, range, call.rdx as i32);
        }
        Pending::Move(protection) => {
            let range = result..result + call.rdx.next_multiple_of(PAGE);
            generated::note_withheld(stop, range, protection);
        }
        Pending::Wait => {}
        Pending::Code(_) if stop.run.is_over => {}
        Pending::Code(mappings) => {
            for mut mapping in mappings {
                mapping.range = mapping.range.start + result..mapping.range.end + result;
                arm(stop, mapping);
            }
        }
    }
    Ok(())
}

fn arm(stop: &mut Stop, mapping: Mapping) {
    undecided::watch(stop, &mapping);
    traps::arm(stop, mapping);
}

fn map(stop: &mut Stop, call: &Registers) -> io::Result<Option<Pending>> {
    let flags = call.r10 as i32;
    if flags & libc::MAP_ANONYMOUS == 0 {
        let readable = stop.proc(format!("fd/{}", call.r8 as i32));
        let Ok(path) = fs::read_link(&readable) else {
            stop.unchecked(
                "a file mapped by",
                "the kernel does not let tracers see its files",
            );
            return Ok(None);
        };
        if is_noexec(&readable) {
            return Ok(None);
        }
        let is_private = flags & libc::MAP_TYPE == libc::MAP_PRIVATE;
        if let Some(file) = is_private
            .then(|| stop.code_file(&readable, path))
            .flatten()
        {
            let (range, offset) = (
                0..call.rsi.min(file.bytes().len() as u64),
                call.r9 & !(1 << 63),
            );
            let mapping = Mapping {
                range,
                offset,
                file,
            };
            if mapping.file.has_code_in(&mapping.offsets()) {
                return Ok(Some(Pending::Code(vec![mapping])));
            }
        }
    }
    withhold(stop, call)
}

/// The call must then fail as it would have, so that the program can try another place.
fn is_noexec(path: &Path) -> bool {
    let path = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
    // SAFETY: the kernel fills in the structure, which is plain numbers.
    unsafe {
        let mut about: libc::statvfs = std::mem::zeroed();
        libc::statvfs(path.as_ptr(), &mut about) == 0 && about.f_flag & libc::ST_NOEXEC != 0
    }
}

fn protect(stop: &mut Stop, call: &Registers) -> io::Result<Option<Pending>> {
    if call.rdx as i32 & libc::PROT_GROWSDOWN != 0 || !generated::is_followed(stop, call.rsi) {
        return Ok(None);
    }
    let range = call.rdi..call.rdi.saturating_add(call.rsi);
    let mut mappings = Vec::new();
    for mut area in procfs::areas(stop.tracee.0).unwrap_or_default() {
        let (start, end) = (
            area.range.start.max(range.start),
            area.range.end.min(range.end),
        );
        if start < end {
            (area.offset, area.range) = (area.offset + (start - area.range.start), start..end);
            mappings.extend(mapping_of(stop, &area));
        }
    }
    if mappings.is_empty() {
        return withhold(stop, call);
    }
    let known = &stop.process.mappings;
    let is_armed = |new: &Mapping| {
        let covers = |old: &Mapping| {
            old.range.start <= new.range.start
                && new.range.end <= old.range.end.next_multiple_of(PAGE)
        };
        known
            .iter()
            .any(|old| old.file.number == new.file.number && covers(old))
    };
    let count = mappings.len();
    mappings.retain(|new| !is_armed(new));
    if mappings.len() < count {
        stop.unchecked(
            "changed code in",
            "it changed the rights of code that had its traps",
        );
    }
    Ok(Some(Pending::Code(mappings)))
}

fn withhold(stop: &mut Stop, call: &Registers) -> io::Result<Option<Pending>> {
    if !generated::is_followed(stop, call.rsi) {
        return Ok(None);
    }
    let rdx = call.rdx & !(PROT_EXEC as u64);
    stop.tracee.set_registers(&Registers { rdx, ..*call })?;
    Ok(Some(Pending::Withhold))
}

/// None unless the area holds code of a file that the core reads.
fn mapping_of(stop: &mut Stop, area: &Area) -> Option<Mapping> {
    let (path, program) = (area.file.clone()?, stop.proc("exe"));
    let in_its_root = stop.proc("root").join(path.strip_prefix("/").ok()?);
    let readable = match fs::read_link(&program) {
        Ok(name) if name == path => program,
        _ if in_its_root.exists() => in_its_root,
        _ => path.clone(),
    };
    let (range, offset, file) = (
        area.range.clone(),
        area.offset,
        stop.code_file(&readable, path)?,
    );
    Some(Mapping {
        range,
        offset,
        file,
    })
    .filter(|m| m.file.has_code_in(&m.offsets()))
}

/// Turns the opening of a file that tells of the CPU into `memfd_create`, whose file we then fill.
fn open(
    stop: &mut Stop,
    call: &Registers,
    folder: i32,
    name: u64,
    flags: u64,
) -> io::Result<Option<Pending>> {
    // The longest name that `memfd_create` takes.
    let bytes = stop.process.memory.read(name, 250);
    let Some(length) = memchr::memchr(0, &bytes).filter(|_| flags as i32 & NOT_FOR_READING == 0)
    else {
        return Ok(None);
    };
    let path = Path::new(OsStr::from_bytes(&bytes[..length]));
    let Some(entry @ ("cpuinfo" | "auxv" | "environ")) = path.file_name().and_then(OsStr::to_str)
    else {
        return Ok(None);
    };
    let folder = match folder {
        libc::AT_FDCWD => stop.proc("cwd"),
        _ => stop.proc(format!("fd/{folder}")),
    };
    let path = fs::read_link(folder).unwrap_or_default().join(path);
    let is_own = |pid: &str| path == PathBuf::from_iter(["/proc", pid, entry]);
    let is_own = is_own("self") || is_own("thread-self") || is_own(&stop.thread.pid.to_string());
    let text = match entry {
        "cpuinfo"
            if path
                .canonicalize()
                .is_ok_and(|real| real == Path::new("/proc/cpuinfo")) =>
        {
            Some(stop.run.cpuinfo.clone())
        }
        "auxv" if is_own => fs::read(stop.proc("auxv"))
            .ok()
            .map(|real| auxiliary_vector(stop, &real)),
        "environ" if is_own => without_leak_check(stop),
        _ => None,
    };
    let Some(text) = text.filter(|_| fs::read_dir(stop.proc("fd")).is_ok()) else {
        return Ok(None);
    };
    let closes = flags as i32 & libc::O_CLOEXEC != 0;
    stop.tracee.set_registers(&Registers {
        orig_rax: libc::SYS_memfd_create as u64,
        rdi: name,
        rsi: if closes { libc::MFD_CLOEXEC.into() } else { 0 },
        ..*call
    })?;
    Ok(Some(Pending::Serve(text)))
}

/// LeakSanitizer needs ptrace itself, and aborts without. It reads its options from this file.
fn without_leak_check(stop: &mut Stop) -> Option<Vec<u8>> {
    const NAME: &[u8] = b"LSAN_OPTIONS=";
    // Spelled in parts, so that this library does not hold the text itself.
    let sign = ["LeakSanitizer has", "encountered"].join(" ");
    stop.process
        .mappings
        .iter()
        .find(|mapping| mapping.file.holds(&sign))?;
    let cause = "LeakSanitizer needs ptrace itself, so it was turned off. Run it apart";
    stop.unchecked("memory leaks in", cause);
    let all = fs::read(stop.proc("environ")).ok()?;
    let given = all
        .split(|&byte| byte == 0)
        .find_map(|entry| entry.strip_prefix(NAME));
    Some([NAME, given.unwrap_or_default(), b":detect_leaks=0\0", &all].concat())
}

fn entries(vector: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let words = vector.as_chunks().0.as_chunks().0.iter();
    words.map(|&[key, value]| (u64::from_le_bytes(key), u64::from_le_bytes(value)))
}

fn auxiliary_vector(stop: &Stop, real: &[u8]) -> Vec<u8> {
    let changed =
        entries(real).flat_map(|(key, value)| [key, stop.run.identity.auxiliary(key, value)]);
    changed.flat_map(u64::to_le_bytes).collect()
}

/// When the kernel has loaded a new program, and before its first instruction.
pub(crate) fn exec(stop: &mut Stop) -> io::Result<()> {
    let memory = Memory::of(stop.tracee.0);
    *stop.process = Process {
        memory: memory.clone(),
        is_sandboxed: stop.process.is_sandboxed,
        ..Process::default()
    };
    if stop.run.is_over {
        return Ok(());
    }
    let (status, registers) = (Status::of(stop.tracee.0)?, stop.tracee.registers()?);
    signals::note_inherited(stop, &status)?;
    stop.run.findings.processes += 1;
    if registers.cs != CODE_SEGMENT_64 {
        stop.unchecked("all of", "it is a 32-bit program");
        return Ok(());
    }
    if !memory.is_open() {
        let cause = "the kernel keeps tracers out of a program that is setuid or cannot be read. Run it as root";
        stop.unchecked("all of", cause);
        return Ok(());
    }
    let program = fs::metadata(stop.proc("exe"))?;
    let effective = |ids: &str| status.field(ids).split('\t').nth(1)?.parse::<u32>().ok();
    if (program.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(program.uid()))
        || (program.mode() & libc::S_ISGID != 0 && effective("Gid") != Some(program.gid()))
    {
        let cause =
            "a setuid or setgid program gets no privileges under a tracer. Run the command as root";
        stop.unchecked("the privileged work of", cause);
    }

    let real = fs::read(stop.proc("auxv"))?;
    let changed = auxiliary_vector(stop, &real);
    if changed != real {
        // It follows the arguments and the environment, each a list that ends in 0.
        let count = memory.word(registers.rsp).unwrap_or(0);
        let mut at = registers.rsp + 8 * (count + 2);
        while memory.word(at).is_some_and(|pointer| pointer != 0) {
            at += 8;
        }
        memory.write(at + 8, &changed)?;
    }
    if let Some((_, vdso)) = entries(&real).find(|&(key, _)| key == libc::AT_SYSINFO_EHDR) {
        let found = memmem::find(&memory.read(vdso, 2 * PAGE as usize), &[0x0f, 0x05]);
        stop.process.gadget = found.map(|at| vdso + at as u64);
    }
    for area in procfs::areas(stop.tracee.0)? {
        let is_writable = area.protection & libc::PROT_WRITE != 0;
        if is_writable && area.protection & PROT_EXEC != 0 {
            stop.unchecked(
                "code on the stack or among the data of",
                "it was linked so that those can run",
            );
        }
        let Some(path) = area
            .file
            .clone()
            .filter(|_| area.protection & PROT_EXEC != 0)
        else {
            continue;
        };
        match mapping_of(stop, &area) {
            Some(mapping) => arm(stop, mapping),
            None if is_writable => {}
            None => {
                let path = String::from_utf8_lossy(&path.into_os_string().into_vec()).into_owned();
                stop.unchecked(
                    &format!("{path} in"),
                    "it could not be scanned. `avxscan` on it says why",
                );
            }
        }
    }
    if stop.run.can_fault_cpuid && stop.process.gadget.is_some() {
        stop.thread.pending = Some((Pending::Exec, registers));
    }
    Ok(())
}
