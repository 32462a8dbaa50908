//! Fits the cgroup callbacks to the kernel, and finds the CPU limits that it would not pass on.

use std::fs;
use std::path::Path;
use std::ptr::null_mut;

use anyhow::{Result, ensure};
use libbpf_rs::{Btf, btf::types::Struct};

use crate::skeleton::types::sched_ext_ops;

const NAMED_AT_MOST: usize = 20;

/// libbpf refuses a callback that the kernel does not have.
pub fn drop_unknown_callbacks(ops: &mut sched_ext_ops) -> Result<()> {
    let kernel = Btf::from_vmlinux()?;
    let known: Option<Struct> = kernel.type_by_name("sched_ext_ops");
    let members = || known.iter().flat_map(Struct::iter);
    for (name, callback) in [
        ("cgroup_init", &mut ops.cgroup_init),
        ("cgroup_exit", &mut ops.cgroup_exit),
        ("cgroup_set_weight", &mut ops.cgroup_set_weight),
        ("cgroup_set_idle", &mut ops.cgroup_set_idle),
        ("cgroup_set_bandwidth", &mut ops.cgroup_set_bandwidth),
    ] {
        if !members().any(|member| member.name == Some(name.as_ref())) {
            *callback = null_mut();
        }
    }
    Ok(())
}

/// For a kernel that hides cpu.max from schedulers. If any group has a limit, fails or warns.
pub fn check_limits(only_warns: bool) -> Result<()> {
    let mut groups = Vec::new();
    for mount in String::from_utf8_lossy(&fs::read("/proc/self/mounts")?).lines() {
        if let [_, folder, "cgroup" | "cgroup2", ..] = mount.split(' ').collect::<Vec<_>>()[..] {
            find_limited(Path::new(folder), &mut groups);
        }
    }
    if groups.is_empty() {
        return Ok(());
    }
    groups.sort();
    if let Some(more @ 1..) = groups.len().checked_sub(NAMED_AT_MOST) {
        groups.splice(NAMED_AT_MOST.., [format!("and {more} more")]);
    }
    let problem = format!(
        "this kernel does not tell a sched_ext scheduler about cpu.max, so the CPU limits of these \
         cgroups lapse while it runs:\n  {}",
        groups.join("\n  ")
    );
    let remedy = "Boot Linux 6.17 or later, or let them lapse with --ignore-cpu-max.";
    ensure!(only_warns, "{problem}\n{remedy}");
    eprintln!("warning: {problem}");
    Ok(())
}

fn find_limited(group: &Path, found: &mut Vec<String>) {
    // With no limit, cgroup v2 has "max" there, and v1 has -1.
    let is_limit = |file| {
        fs::read(group.join(file)).is_ok_and(|text| text.first().is_some_and(u8::is_ascii_digit))
    };
    if is_limit("cpu.max") || is_limit("cpu.cfs_quota_us") {
        // Quoted and escaped, because users can name their own groups.
        found.push(format!("{group:?}"));
    }
    for entry in fs::read_dir(group).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            find_limited(&entry.path(), found);
        }
    }
}
