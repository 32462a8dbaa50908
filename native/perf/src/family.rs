//! Picks the records of some processes and their descendants out of a system-wide recording.

use linux_perf_event_reader::{EventRecord, RawEventRecord, RecordType};
use rustc_hash::FxHashSet;

pub struct Family(FxHashSet<i32>);

impl Family {
    pub fn of(pids: Vec<i32>) -> Self {
        // perf gives the kernel's mappings to process -1.
        Family(pids.into_iter().chain([-1]).collect())
    }

    /// It must see every record, in time order. A record that is about no process is everyone's.
    pub fn owns(&mut self, record: &RawEventRecord) -> bool {
        if record.record_type == RecordType::SAMPLE {
            let pid = record.common_data().ok().and_then(|whose| whose.pid);
            return pid.is_some_and(|pid| self.0.contains(&pid));
        }
        let pid = match record.parse() {
            // perf makes up a fork, dated 0, for each process that already exists.
            Ok(EventRecord::Fork(fork)) if record.timestamp() != Some(0) => {
                match self.0.contains(&fork.ppid) {
                    true => self.0.insert(fork.pid),
                    // A stranger may get the id of a member that has exited.
                    false => self.0.remove(&fork.pid),
                };
                fork.pid
            }
            Ok(EventRecord::Fork(task) | EventRecord::Exit(task)) => task.pid,
            Ok(EventRecord::Comm(comm)) => comm.pid,
            Ok(EventRecord::Mmap(map)) => map.pid,
            Ok(EventRecord::Mmap2(map)) => map.pid,
            _ => return true,
        };
        self.0.contains(&pid)
    }
}
