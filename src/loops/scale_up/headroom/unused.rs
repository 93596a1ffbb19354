//! Stops launching for headroom from a pool whose new nodes turn out to hold none.
//!
//! A real pod that a new node fails would teach the pool a lesson. No scheduler ever refuses a placeholder, so without
//! this such a pool would launch for ever. Losing this memory costs one more launch.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::group::MAX_CLOCK_SKEW;
use engine::time::after;
use jiff::Timestamp;

use crate::fleet::snapshot::Host;

const FIRST_PAUSE: Duration = Duration::from_mins(10);
/// The pause doubles at most this often.
const MAX_DOUBLINGS: u32 = 7;

/// The pools that have launched for headroom and are yet to hold it, by their uids.
#[derive(Clone, Default)]
pub struct UnusedNodes(HashMap<Arc<str>, Record>);

#[derive(Clone)]
struct Record {
    first_launch: Timestamp,
    failures: u32,
    /// When the pause ends, and the name of the Node that caused it.
    pause: Option<(Timestamp, String)>,
}

pub enum Verdict<'h> {
    Launch,
    /// The host is so new that its agents may be yet to take off a taint, or to announce its devices.
    Await(&'h Host),
    Pause {
        node: String,
    },
}

impl UnusedNodes {
    /// Decides whether the `pool` may launch for placeholders, although it has these `unused` hosts that are up.
    pub fn judge<'h>(&mut self, pool: &Arc<str>, unused: &[&'h Host], now: Timestamp) -> Verdict<'h> {
        let record = self.0.entry(pool.clone()).or_insert(Record { first_launch: now, failures: 0, pause: None });
        match record.pause.take() {
            Some((until, node)) if now < until => {
                record.pause = Some((until, node.clone()));
                return Verdict::Pause { node };
            }
            Some(_) => record.first_launch = now,
            None => {}
        }
        let machines = unused.iter().filter_map(|host| Some((*host, &host.machine.as_ref()?.1)));
        let launched = machines.filter(|(_, machine)| record.first_launch <= after(machine.created, MAX_CLOCK_SKEW));
        match launched.min_by_key(|(_, machine)| machine.observed().progress.is_recent(now)) {
            None => Verdict::Launch,
            Some((host, machine)) if machine.observed().progress.is_recent(now) => Verdict::Await(host),
            Some((host, _)) => {
                let pause = FIRST_PAUSE * (1 << record.failures.min(MAX_DOUBLINGS));
                record.failures += 1;
                record.pause = Some((after(now, pause), host.name().into()));
                Verdict::Pause { node: host.name().into() }
            }
        }
    }

    /// Forgets the pools that no placeholder is waiting for.
    pub fn retain(&mut self, is_awaited: impl Fn(&Arc<str>) -> bool) {
        self.0.retain(|pool, _| is_awaited(pool));
    }
}
