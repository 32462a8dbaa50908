//! The system calls that map code, start programs, or could tell a program about the real CPU.

use std::ffi::{CStr, CString, OsStr};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use libc::PROT_EXEC;
use memchr::memmem;

use crate::filter::NOT_FOR_READING;
use crate::procfs::{self, Area, PAGE};
use crate::stop::{Mapping, Memory, Pending, Process, Stop};
use crate::tracee::Registers;
use crate::{generated, signals, traps, undecided};

pub const ARCH_SET_CPUID: u64 = 0x1012;
const SYSCALL: &[u8] = &[0x0f, 0x05];
const CODE_SEGMENT_64: u64 = 0x33;

/// At the entry of a call that the filter has stopped. It may leave work pending for the exit.
pub fn enter(stop: &mut Stop) -> io::Result<()> {
    let call = stop.tracee.registers()?;
    let pending = match call.orig_rax as i64 {
        libc::SYS_rt_sigprocmask => return signals::note_mask(stop, &call),
        libc::SYS_rt_sigaction if call.rdi as i32 == libc::SIGILL => {
            stop.process.may_probe |= call.rsi != 0;
            None
        }
        libc::SYS_rt_sigaction => {
            let word = |index: u64| stop.process.memory.word(call.rsi.wrapping_add(8 * index));
            let action: Option<Vec<_>> = (0..4).map(word).collect();
            action.and_then(|words| words.try_into().ok().map(Pending::Action))
        }
        libc::SYS_mremap => generated::withheld_at(stop, call.rdi).map(|old| Pending::Move(old.1)),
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
            let cause = "a process can have only one tracer, so it could not trace another. \
                         Run the program that it debugs directly, or leave that test out";
            stop.unchecked("the use of ptrace by", cause);
            None
        }
        _ => None,
    };
    stop.thread.pending = pending.map(|pending| (pending, call));
    Ok(())
}

/// Skips a call, and has it return an error.
fn fail(stop: &Stop, mut call: Registers, error: i32) -> io::Result<()> {
    (call.orig_rax, call.rax) = (u64::MAX, -i64::from(error) as u64);
    stop.tracee.set_registers(&call)
}

/// At the exit of a call that left something pending.
pub fn exit(stop: &mut Stop) -> io::Result<()> {
    let Some((pending, call)) = stop.thread.pending.take() else {
        return Ok(());
    };
    let mut registers = stop.tracee.registers()?;
    let result = registers.rax;
    if matches!(pending, Pending::Wait) {
        return signals::end_wait(stop, call, registers);
    }
    if matches!(pending, Pending::Withhold | Pending::Serve(_)) {
        // We changed the call's arguments, and the program counts on their registers being kept.
        (registers.rdi, registers.rsi, registers.rdx) = (call.rdi, call.rsi, call.rdx);
        registers.orig_rax = call.orig_rax;
        stop.tracee.set_registers(&registers)?;
    }
    let is_mmap = call.orig_rax == libc::SYS_mmap as u64;
    match pending {
        _ if (result as i64) < 0 => {}
        Pending::Exec => drop(stop.call(libc::SYS_arch_prctl, [ARCH_SET_CPUID, 0, 0, 0])?),
        Pending::Action(action) => *signals::action(stop, call.rdi as i32) = action,
        Pending::Serve(text) => fs::write(stop.proc(format!("fd/{result}")), text)?,
        Pending::Withhold => {
            let start = if is_mmap { result } else { call.rdi };
            generated::note_withheld(stop, start, call.rsi, call.rdx as i32);
        }
        Pending::Move(protection) => generated::note_withheld(stop, result, call.rdx, protection),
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

/// At the entry of `mmap` with PROT_EXEC.
fn map(stop: &mut Stop, call: &Registers) -> io::Result<Option<Pending>> {
    let flags = call.r10 as i32;
    if flags & libc::MAP_ANONYMOUS == 0 {
        let readable = stop.proc(format!("fd/{}", call.r8 as i32));
        let Ok(path) = fs::read_link(&readable) else {
            let cause = "the kernel does not let tracers see that process's files";
            stop.unchecked("a file mapped by", cause);
            return Ok(None);
        };
        // Let the call fail as it would have, so that the program can try another folder.
        if is_noexec(&readable) {
            return Ok(None);
        }
        // The kernel refuses an offset with its top bit set, and our sums would overflow.
        let offset = call.r9 & !(1 << 63);
        if flags & libc::MAP_TYPE == libc::MAP_PRIVATE
            && let Some(mapping) = stop.mapping(&readable, &path, offset, 0..call.rsi)
        {
            return Ok(Some(Pending::Code(vec![mapping])));
        }
    }
    withhold(stop, call)
}

/// Whether the file lies on a file system that is mounted `noexec`.
fn is_noexec(path: &Path) -> bool {
    let path = CString::new(path.as_os_str().as_bytes()).unwrap_or_default();
    // SAFETY: the kernel fills in the structure, which is plain numbers.
    unsafe {
        let mut about: libc::statvfs = std::mem::zeroed();
        libc::statvfs(path.as_ptr(), &mut about) == 0 && about.f_flag & libc::ST_NOEXEC != 0
    }
}

/// At the entry of `mprotect` with PROT_EXEC.
fn protect(stop: &mut Stop, call: &Registers) -> io::Result<Option<Pending>> {
    if call.rdx as i32 & libc::PROT_GROWSDOWN != 0 || !generated::is_followed(stop, call.rsi) {
        return Ok(None);
    }
    let mut mappings = Vec::new();
    for mut area in procfs::areas(stop.tracee.0) {
        let start = area.range.start.max(call.rdi);
        let end = area.range.end.min(call.rdi.saturating_add(call.rsi));
        if start < end {
            (area.offset, area.range) = (area.offset + (start - area.range.start), start..end);
            mappings.extend(mapping_of(stop, &area));
        }
    }
    if mappings.is_empty() {
        return withhold(stop, call);
    }
    let covers = |old: &Mapping, new: &Mapping| {
        let (start, end) = (old.range.start, old.range.end.next_multiple_of(PAGE));
        old.file.number == new.file.number && start <= new.range.start && new.range.end <= end
    };
    let count = mappings.len();
    mappings.retain(|new| !stop.process.mappings.iter().any(|old| covers(old, new)));
    if mappings.len() < count {
        let cause = "it called mprotect on a file's code, and may have rewritten that";
        stop.unchecked("changed code in", cause);
    }
    Ok(Some(Pending::Code(mappings)))
}

/// Takes PROT_EXEC out of a call to `mmap` or `mprotect`, so that the code faults when it runs.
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
    let (path, program) = (area.file.as_ref()?, stop.proc("exe"));
    let in_its_root = stop.proc("root").join(path.strip_prefix("/").ok()?);
    let readable = match fs::read_link(&program) {
        Ok(name) if name == *path => &program,
        _ if in_its_root.exists() => &in_its_root,
        _ => path,
    };
    stop.mapping(readable, path, area.offset, area.range.clone())
}

/// If the program opens a file in /proc that we must rewrite, turns the call into `memfd_create`.
/// `exit` then writes our text into that file.
fn open(
    stop: &mut Stop,
    call: &Registers,
    folder: i32,
    name: u64,
    flags: u64,
) -> io::Result<Option<Pending>> {
    // The path becomes the name for `memfd_create`, which takes no longer one.
    let bytes = stop.process.memory.read(name, 250);
    let path = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let entry = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    if flags as i32 & NOT_FOR_READING != 0 || !matches!(entry, "cpuinfo" | "auxv" | "environ") {
        return Ok(None);
    }
    let folder = match folder {
        libc::AT_FDCWD => stop.proc("cwd"),
        _ => stop.proc(format!("fd/{folder}")),
    };
    let path = fs::read_link(folder).unwrap_or_default().join(path);
    let is_own = |pid: &str| path == PathBuf::from_iter(["/proc", pid, entry]);
    let is_own = is_own("self") || is_own("thread-self") || is_own(&stop.thread.pid.to_string());
    let is_cpuinfo = (path.canonicalize()).is_ok_and(|real| real == Path::new("/proc/cpuinfo"));
    let text = match entry {
        "cpuinfo" if is_cpuinfo => Some(stop.run.cpuinfo.clone()),
        "auxv" if is_own => auxiliary_vector(stop).ok(),
        "environ" if is_own => without_leak_check(stop),
        _ => None,
    };
    // Without access to its descriptors, we could not fill the new file.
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

/// The text for /proc/self/environ, if the process has LeakSanitizer. That aborts when it cannot use
/// ptrace, and reads its options from this file, so turn it off there.
fn without_leak_check(stop: &mut Stop) -> Option<Vec<u8>> {
    const NAME: &[u8] = b"LSAN_OPTIONS=";
    // One of its messages. It is in parts so that our own library lacks it.
    let sign = ["LeakSanitizer has", "encountered"].join(" ");
    let mut mappings = stop.process.mappings.iter();
    mappings.find_map(|mapping| memmem::find(mapping.file.bytes(), sign.as_bytes()))?;
    let cause = "LeakSanitizer needs ptrace itself, so it was turned off. Check leaks without run";
    stop.unchecked("memory leaks in", cause);
    let all = fs::read(stop.proc("environ")).ok()?;
    let mut variables = all.split(|&byte| byte == 0);
    let given = variables.find_map(|entry| entry.strip_prefix(NAME));
    Some([NAME, given.unwrap_or_default(), b":detect_leaks=0\0", &all].concat())
}

/// The keys and values of an auxiliary vector.
fn entries(vector: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let words = vector.as_chunks().0.as_chunks().0.iter();
    words.map(|&[key, value]| (u64::from_le_bytes(key), u64::from_le_bytes(value)))
}

/// The process's auxiliary vector, as it would be on the CPU that is shown.
fn auxiliary_vector(stop: &Stop) -> io::Result<Vec<u8>> {
    let (real, identity) = (fs::read(stop.proc("auxv"))?, &stop.run.identity);
    let changed = entries(&real).flat_map(|(key, value)| [key, identity.auxiliary(key, value)]);
    Ok(changed.flat_map(u64::to_le_bytes).collect())
}

/// When the kernel has loaded a new program, and before its first instruction.
pub fn exec(stop: &mut Stop) -> io::Result<()> {
    let memory = Memory::of(stop.tracee.0);
    *stop.process = Process {
        run: stop.process.run,
        memory: memory.clone(),
        is_sandboxed: stop.process.is_sandboxed,
        ..Process::default()
    };
    if stop.run.is_over {
        return Ok(());
    }
    let (status, registers) = (stop.status()?, stop.tracee.registers()?);
    signals::note_inherited(stop, &status)?;
    stop.run.findings.processes += 1;
    if registers.cs != CODE_SEGMENT_64 {
        stop.unchecked("all of", "it is a 32-bit program");
        return Ok(());
    }
    if !memory.is_open() {
        let cause = "it is setuid or unreadable, so the kernel keeps tracers out. Run it as root";
        stop.unchecked("all of", cause);
        return Ok(());
    }
    let program = fs::metadata(stop.proc("exe"))?;
    let effective = |ids: &str| status.field(ids).split('\t').nth(1)?.parse::<u32>().ok();
    if (program.mode() & libc::S_ISUID != 0 && effective("Uid") != Some(program.uid()))
        || (program.mode() & libc::S_ISGID != 0 && effective("Gid") != Some(program.gid()))
    {
        let cause = "setuid and setgid give no privileges under a tracer. Run the command as root";
        stop.unchecked("the privileged work of", cause);
    }

    // On the new stack, the auxiliary vector follows argc, argv and envp. Both lists end in 0.
    let mut at = registers.rsp + 8 * (memory.word(registers.rsp).unwrap_or(0) + 2);
    while memory.word(at).is_some_and(|pointer| pointer != 0) {
        at += 8;
    }
    let vector = auxiliary_vector(stop)?;
    memory.write(at + 8, &vector)?;
    if let Some((_, vdso)) = entries(&vector).find(|&(key, _)| key == libc::AT_SYSINFO_EHDR) {
        let found = memmem::find(&memory.read(vdso, 2 * PAGE as usize), SYSCALL);
        stop.process.gadget = found.map(|at| vdso + at as u64);
    }
    let areas = procfs::areas(stop.tracee.0);
    for area in areas.iter().filter(|area| area.protection & PROT_EXEC != 0) {
        let is_writable = area.protection & libc::PROT_WRITE != 0;
        if is_writable {
            let cause = "it was linked with an executable stack or with writable code";
            stop.unchecked("code on the stack or among the data of", cause);
        }
        if let Some(mapping) = mapping_of(stop, area) {
            arm(stop, mapping);
        } else if let Some(path) = area.file.as_ref().filter(|_| !is_writable) {
            let cause = "it could not be scanned. `avxscan` on it says why";
            stop.unchecked(&format!("{} in", path.display()), cause);
        }
    }
    if stop.run.can_fault_cpuid && stop.process.gadget.is_some() {
        stop.thread.pending = Some((Pending::Exec, registers));
    }
    Ok(())
}
