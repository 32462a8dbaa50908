//! The thread that runs the trials: what it is told, and what it hands back.

use std::collections::BTreeMap;
use std::io;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use super::schedule::{Schedule, Watched};
use super::sites::SampledBlock;
use super::trial::time_of_a_hit;

/// What the watcher learns of the workload, from /proc and from perf's records.
pub enum News {
    /// Addresses in the process that are worth a sweep.
    Places {
        pid: i32,
        addresses: Vec<u64>,
    },
    Thread {
        pid: i32,
        thread: i32,
        parent: i32,
    },
    Exec {
        pid: i32,
        time: u64,
    },
    Exit {
        thread: i32,
    },
    /// A timer sample, with its block if that can lower a license.
    Sample {
        pid: i32,
        thread: i32,
        time: u64,
        weight: u64,
        block: Option<SampledBlock>,
    },
    Stop,
}

/// Each hit's sample, by its time and its number: four times its trial's index, plus its slot.
type Hits = BTreeMap<(u64, u64), Vec<u8>>;

/// Joins the watcher to the reader of perf's stream, which sends news and unwinds the hits.
#[derive(Clone)]
pub struct Link {
    news: Sender<News>,
    hits: Arc<Mutex<Hits>>,
}

impl Link {
    pub fn tell(&self, news: News) {
        drop(self.news.send(news));
    }

    pub(super) fn add_hit(&self, time: u64, number: u64, sample: &[u8]) {
        lock(&self.hits).insert((time, number), sample.to_vec());
    }

    /// The number and sample of the earliest hit, unless that came after `time`. The reader takes
    /// hits in step with perf's records, so that it knows what was mapped at the time of each.
    pub(crate) fn next_hit_until(&self, time: u64) -> Option<(u64, Vec<u8>)> {
        let mut hits = lock(&self.hits);
        let first = hits.first_entry().filter(|hit| hit.key().0 <= time)?;
        Some((first.key().1, first.remove()))
    }
}

pub struct Watcher {
    pub link: Link,
    thread: Mutex<Option<JoinHandle<io::Result<Watched>>>>,
}

impl Watcher {
    /// Fails if this machine gives no breakpoints.
    pub fn start(stack_bytes: u32) -> io::Result<Self> {
        let ((news, inbox), hits) = (channel(), Arc::default());
        let link = Link { news, hits };
        let schedule = Schedule::new(link.clone(), stack_bytes, time_of_a_hit()?);
        let thread = thread::Builder::new().spawn(move || schedule.run(&inbox))?;
        let thread = Mutex::new(Some(thread));
        Ok(Watcher { link, thread })
    }

    /// Only the first call has anything to return.
    pub fn stop(&self) -> io::Result<Watched> {
        self.link.tell(News::Stop);
        match lock(&self.thread).take().map(JoinHandle::join) {
            Some(result) => result.unwrap_or_else(|_| Err(io::Error::other("the watcher failed"))),
            None => Ok(Watched::default()),
        }
    }
}

fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
