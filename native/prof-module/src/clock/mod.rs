//! Measures a core's frequency, for `avxprof clock` and `avxprof record --clock`.

mod live;
mod load;
mod probe;

pub use {live::LiveClock, probe::ClockProbe};
