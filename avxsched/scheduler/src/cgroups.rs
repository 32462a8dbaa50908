//! Fits the cgroup callbacks to the kernel, and finds the CPU limits that it would not pass on.

use std::fs;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use libbpf_rs::btf::types::Struct;
use libbpf_rs::{Btf, Error};

use crate::skeleton::types::sched_ext_ops;

const NAMED_AT_MOST: usize = 20;

/// libbpf refuses a callback that the kernel does not have.
pub fn drop_unknown_callbacks(ops: &mut sched_ext_ops) -> Result<(), Error> {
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

/// A message that names the groups with a CPU limit, if there are any.
pub fn lapsing_limits() -> Option<String> {
    let mut groups = Vec::new();
    for mount in fs::read_to_string("/proc/self/mounts").ok()?.lines() {
        if let [_, folder, "cgroup" | "cgroup2", ..] = mount.split(' ').collect::<Vec<_>>()[..] {
            find_limited(Path::new(folder), &mut groups);
        }
    }
    groups.sort();
    // Quoted and escaped, because users can name their own groups.
    let mut lines: Vec<_> = groups.iter().map(|group| format!("  {group:?}")).collect();
    if let Some(more @ 1..) = lines.len().checked_sub(NAMED_AT_MOST) {
        lines.splice(NAMED_AT_MOST.., [format!("  and {more} more")]);
    }
    (!lines.is_empty()).then(|| {
        format!(
            "this kernel does not tell a sched_ext scheduler about cpu.max, so the CPU limits of \
             these cgroups lapse while it runs:\n{}",
            lines.join("\n")
        )
    })
}

fn find_limited(group: &Path, found: &mut Vec<PathBuf>) {
    // With no limit, cgroup v2 has "max" there, and v1 has -1.
    let is_limit = |file| {
        fs::read(group.join(file)).is_ok_and(|text| text.first().is_some_and(u8::is_ascii_digit))
    };
    if is_limit("cpu.max") || is_limit("cpu.cfs_quota_us") {
        found.push(group.into());
    }
    for entry in fs::read_dir(group).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            find_limited(&entry.path(), found);
        }
    }
}
