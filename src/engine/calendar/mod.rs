//! Schedules by the wall clock of a time zone.
//!
//! A period begins and ends when the clock on the wall says so, also on a day that has 23 or 25 hours. An hour that
//! the clock skips is in no period, and one that it repeats is in the same periods twice.

mod cron;
mod timetable;

pub use cron::Schedule;
pub use timetable::{Period, Timetable};
