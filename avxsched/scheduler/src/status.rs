//! Hands the scheduler's counters to whoever connects, so that `avxsched status` needs no root.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use libbpf_rs::{MapCore, MapFlags, MapHandle};

const FOLDER: &str = "/run/avxsched";
const SOCKET: &str = "/run/avxsched/status";

pub fn serve(counters: MapHandle, settings: String) -> Result<()> {
    let listener = listen().context(format!("cannot listen on {SOCKET}; make /run writable"))?;
    let started = Instant::now();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let reply = format!(
                r#"{{"settings": {settings}, "uptime_ns": {}, "counters": {:?}}}"#,
                started.elapsed().as_nanos(),
                read_counters(&counters),
            );
            // A client that does not read is not waited for.
            if client.set_nonblocking(true).is_ok() {
                let _ = client.write_all(reply.as_bytes());
            }
        }
    });
    Ok(())
}

fn listen() -> io::Result<UnixListener> {
    fs::create_dir_all(FOLDER)?;
    fs::set_permissions(FOLDER, Permissions::from_mode(0o755))?;
    // The kernel takes one scheduler at a time, so a socket here is a dead loader's.
    let _ = fs::remove_file(SOCKET);
    let listener = UnixListener::bind(SOCKET)?;
    fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// A row for each counter, a column for each CPU.
fn read_counters(counters: &MapHandle) -> Vec<Vec<u64>> {
    let number = |bytes: Vec<u8>| bytes.try_into().map_or(0, u64::from_ne_bytes);
    counters
        .keys()
        .filter_map(|key| counters.lookup_percpu(&key, MapFlags::ANY).ok().flatten())
        .map(|row| row.into_iter().map(number).collect())
        .collect()
}
