//! The system calls that map code, start programs, or could tell a program about the real CPU.

use std::ffi::{CStr, OsStr};
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use libc::{ENOSPC, EOPNOTSUPP, PROT_EXEC};
use memchr::memmem;
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::filter::NOT_FOR_READING;
use crate::procfs::{self, Area, Memory, PAGE};
use crate::stop::{Action, Mapping, Process, Stop};
use crate::tracee::Registers;
use crate::{generated, signals, traps};

const SYSCALL: &[u8] = &[0x0f, 0x05];
const CODE_SEGMENT_64: u64 = 0x33;

/// At the entry of a call that the filter has stopped.
pub fn enter(stop: &mut Stop) -> io::Result<()> {
    let (call, cpu) = (stop.tracee.registers()?, &stop.run.cpu.asked);
    match call.orig_rax as i64 {
        libc::SYS_rt_sigprocmask => signals::note_mask(stop, &call)?,
        libc::SYS_rt_sigaction => match call.rdi as i32 {
            libc::SIGILL => stop.process.may_probe |= call.rsi != 0,
            _ => signals::note_action(stop, call),
        },
        libc::SYS_mremap => generated::follow_move(stop, call),
        libc::SYS_seccomp | libc::SYS_prctl => stop.process.is_sandboxed = true,
        _ if stop.run.is_over => {}
        libc::SYS_shmat => generated::note_unchecked(stop),
        libc::SYS_mmap => map(stop, call)?,
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => protect(stop, call)?,
        libc::SYS_open => open(stop, call, libc::AT_FDCWD, call.rdi, call.rsi)?,
        libc::SYS_openat => open(stop, call, call.rdi as i32, call.rsi, call.rdx)?,
        libc::SYS_openat2 => {
            let [flags] = stop.process.memory.words(call.rdx).unwrap_or([u64::MAX]);
            open(stop, call, call.rdi as i32, call.rsi, flags)?
        }
        // Programs take the kernel's word for these two features, and do not ask the CPU.
        libc::SYS_pkey_alloc if !cpu.runs("pku") => fail(stop, call, ENOSPC)?,
        libc::SYS_arch_prctl if !cpu.runs("amx_tile") => fail(stop, call, EOPNOTSUPP)?,
        libc::SYS_ptrace => {
            let cause = "a process can have only one tracer, so it could not trace another. \
                         Run the program that it debugs directly, or leave that test out";
            stop.unchecked("the use of ptrace by", cause);
        }
        _ => {}
    }
    Ok(())
}

/// Skips a call, and has it return an error.
fn fail(stop: &Stop, mut call: Registers, error: i32) -> io::Result<()> {
    (call.orig_rax, call.rax) = (u64::MAX, -i64::from(error) as u64);
    stop.tracee.set_registers(&call)
}

/// At the exit of a call for which `Stop::at_exit` has left something to do.
pub fn exit(stop: &mut Stop) -> io::Result<()> {
    let (mut now, thread) = (stop.tracee.registers()?, &mut *stop.thread);
    // An `epoll_wait` that we restarted stops at its entry too, which shows by ENOSYS.
    let is_entry = thread.deadline.is_some() && now.rax as i64 == -i64::from(libc::ENOSYS);
    let Some((call, finish)) = thread.pending.take_if(|_| !is_entry) else {
        return Ok(());
    };
    thread.deadline.take_if(|_| now.rax != signals::INTERRUPTED);
    // We may have changed the call's arguments, and the program counts on their registers.
    (now.rdi, now.rsi, now.rdx, now.r10) = (call.rdi, call.rsi, call.rdx, call.r10);
    now.orig_rax = call.orig_rax;
    stop.tracee.set_registers(&now)?;
    match now.rax as i64 {
        ..0 => Ok(()),
        _ => finish(stop, now.rax),
    }
}

/// Sets the traps of these mappings, if the call succeeds. Their ranges are relative to its result,
/// which is the address for `mmap`, and 0 for `mprotect`.
fn arm_at_exit(stop: &mut Stop, call: Registers, mappings: Vec<Mapping>) -> io::Result<()> {
    stop.at_exit(call, |stop, base| {
        for mut mapping in mappings {
            mapping.range = mapping.range.start + base..mapping.range.end + base;
            traps::arm(stop, mapping);
        }
        Ok(())
    });
    Ok(())
}

/// At the entry of `mmap` with PROT_EXEC.
fn map(stop: &mut Stop, call: Registers) -> io::Result<()> {
    let flags = call.r10 as i32;
    if flags & libc::MAP_ANONYMOUS == 0 {
        let readable = stop.proc(format!("fd/{}", call.r8 as i32));
        let Ok(path) = fs::read_link(&readable) else {
            let cause = "the kernel does not let tracers see that process's files";
            stop.unchecked("a file mapped by", cause);
            return Ok(());
        };
        // Let the call fail as it would have, so that the program can try another folder.
        if statvfs(&readable).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC)) {
            return Ok(());
        }
        // The kernel refuses an offset with its top bit set, and our sums would overflow.
        let offset = call.r9 & !(1 << 63);
        if flags & libc::MAP_TYPE == libc::MAP_PRIVATE
            && let Some(mapping) = stop.mapping(&readable, &path, offset, 0..call.rsi)
        {
            return arm_at_exit(stop, call, vec![mapping]);
        }
    }
    generated::withhold(stop, call)
}

/// At the entry of `mprotect` with PROT_EXEC.
fn protect(stop: &mut Stop, call: Registers) -> io::Result<()> {
    if call.rdx as i32 & libc::PROT_GROWSDOWN != 0 || !generated::is_followed(stop, call.rsi) {
        return Ok(());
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
        return generated::withhold(stop, call);
    }
    let covers = |old: &Mapping, new: &Mapping| {
        let (start, end) = (old.range.start, old.range.end.next_multiple_of(PAGE));
        old.file.number == new.file.number && start <= new.range.start && new.range.end <= end
    };
    let is_known = |new: &mut Mapping| stop.process.mappings.iter().any(|old| covers(old, new));
    if mappings.extract_if(.., is_known).count() > 0 {
        let cause = "it called mprotect on a file's code, and may have rewritten that";
        stop.unchecked("changed code in", cause);
    }
    arm_at_exit(stop, call, mappings)
}

/// None unless the area holds code of a file that can be scanned.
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

/// If the program opens a file in /proc that we must rewrite, turns the call into `memfd_create`,
/// and writes our text into the file that it returns.
fn open(stop: &mut Stop, call: Registers, folder: i32, name: u64, flags: u64) -> io::Result<()> {
    // The path becomes the name for `memfd_create`, which takes no longer one.
    let bytes = stop.process.memory.read(name, 250);
    let path = CStr::from_bytes_until_nul(&bytes).unwrap_or_default();
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let entry = path.file_name().and_then(OsStr::to_str).unwrap_or_default();
    if flags as i32 & NOT_FOR_READING != 0 || !matches!(entry, "cpuinfo" | "auxv" | "environ") {
        return Ok(());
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
        "cpuinfo" if is_cpuinfo => Some(stop.run.cpu.cpuinfo.clone()),
        "auxv" if is_own => auxiliary_vector(stop).ok().map(Vec::into_flattened),
        "environ" if is_own => without_leak_check(stop),
        _ => None,
    };
    // Without access to its descriptors, we could not fill the new file.
    let Some(text) = text.filter(|_| fs::read_dir(stop.proc("fd")).is_ok()) else {
        return Ok(());
    };
    stop.at_exit(call, |s, fd| fs::write(s.proc(format!("fd/{fd}")), text));
    let closes = flags as i32 & libc::O_CLOEXEC != 0;
    stop.tracee.set_registers(&Registers {
        orig_rax: libc::SYS_memfd_create as u64,
        rdi: name,
        rsi: if closes { libc::MFD_CLOEXEC.into() } else { 0 },
        ..call
    })
}

/// The text for /proc/self/environ, if the process has LeakSanitizer. That aborts when it cannot use
/// ptrace, and reads its options from this file, so turn it off there.
fn without_leak_check(stop: &mut Stop) -> Option<Vec<u8>> {
    const NAME: &[u8] = b"LSAN_OPTIONS=";
    // One of its messages. It is joined at run time, or avxprof's own library would match.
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

/// The process's auxiliary vector as it would be on the CPU that is shown: keys and values in turn.
/// AT_HWCAP stays as it is, since it has only baseline features.
fn auxiliary_vector(stop: &Stop) -> io::Result<Vec<[u8; 8]>> {
    const HWCAP2_FSGSBASE: u8 = 2;
    let mut words = fs::read(stop.proc("auxv"))?.as_chunks().0.to_vec();
    for [key, value] in words.as_chunks_mut().0 {
        if *key == libc::AT_HWCAP2.to_le_bytes() && !stop.run.cpu.shown.shows("fsgsbase") {
            value[0] &= !HWCAP2_FSGSBASE;
        }
    }
    Ok(words)
}

/// When the kernel has loaded a new program, and before its first instruction.
pub fn exec(stop: &mut Stop) -> io::Result<()> {
    *stop.process = Process {
        run: stop.process.run,
        memory: Memory::of(stop.tracee.0),
        is_sandboxed: stop.process.is_sandboxed,
        ..Process::default()
    };
    signals::note_inherited(stop)?;
    if stop.run.is_over {
        return Ok(());
    }
    let (status, registers) = (stop.status(), stop.tracee.registers()?);
    stop.run.findings.processes += 1;
    if registers.cs != CODE_SEGMENT_64 {
        stop.unchecked("all of", "it is a 32-bit program");
        return Ok(());
    }
    if !stop.process.memory.is_open() {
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
    rewrite_stack(stop, registers)?;
    let areas = procfs::areas(stop.tracee.0);
    for area in areas.iter().filter(|area| area.protection & PROT_EXEC != 0) {
        let is_writable = area.protection & libc::PROT_WRITE != 0;
        if is_writable {
            let cause = "it was linked with an executable stack or with writable code";
            stop.unchecked("code on the stack or among the data of", cause);
        }
        if area.is_vdso {
            let (vdso, memory) = (area.range.start, &stop.process.memory);
            let found = memmem::find(&memory.read(vdso, 2 * PAGE as usize), SYSCALL);
            stop.process.syscall_at = found.map(|at| vdso + at as u64);
        } else if let Some(mapping) = mapping_of(stop, area) {
            traps::arm(stop, mapping);
        } else if let Some(path) = area.file.as_ref().filter(|_| !is_writable) {
            let cause = "it could not be scanned. `avxscan` on it says why";
            stop.unchecked(&format!("{} in", path.display()), cause);
        }
    }
    if stop.run.cpu.can_fault_cpuid && stop.process.syscall_at.is_some() {
        stop.at_exit(registers, |stop, _| stop.allow_cpuid(false));
    }
    Ok(())
}

/// A new stack holds argc, then argv and envp, which both end in 0, then the auxiliary vector. This
/// replaces the vector, and moves it all down. The bytes that this frees are the `scratch` memory.
fn rewrite_stack(stop: &mut Stop, mut registers: Registers) -> io::Result<()> {
    let (memory, top) = (&stop.process.memory, registers.rsp);
    let mut length = 8 * (memory.words::<1>(top)?[0] + 3);
    while memory.words(top + length - 8)? != [0] {
        length += 8;
    }
    let mut content = memory.read(top, length as usize);
    content.extend(auxiliary_vector(stop)?.as_flattened());
    registers.rsp -= size_of::<Action>() as u64;
    memory.write(registers.rsp, &content)?;
    stop.process.scratch = registers.rsp + content.len() as u64;
    stop.tracee.set_registers(&registers)
}
