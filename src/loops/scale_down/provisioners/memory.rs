//! What the Provisioners' scale-down remembers between reconciles.
//!
//! Losing it makes some waits begin anew, has the running commands planned afresh, and lets a command that was undone
//! be tried again at once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::time::after;
use jiff::Timestamp;

use super::plans::RememberedPlan;

/// A node's pods count as lately moved for this long.
const MOVE_MEMORY: Duration = Duration::from_mins(10);
/// The wait after an undone command doubles at most this often.
const MAX_DOUBLINGS: u32 = 5;

/// Nodes and machines are given by their names.
#[derive(Default)]
pub struct Memory {
    /// When a pod last came to or left each Node.
    pub last_pod_event: HashMap<Arc<str>, Timestamp>,
    /// When a move last began to bring pods to each Node.
    pub last_move: HashMap<Arc<str>, Timestamp>,
    /// Since when each machine has been about to become due.
    pub waiting_since: HashMap<String, Timestamp>,
    pub undone: HashMap<String, Undone>,
    /// The running commands, by their ids.
    pub commands: HashMap<String, CommandMemory>,
    /// The Nodes that get pods in some wave of the consolidation that is under way.
    pub receiving: HashSet<Arc<str>>,
}

/// A machine's last command, which was undone.
#[derive(Clone)]
pub struct Undone {
    at: Timestamp,
    pub why: String,
    /// How many of the machine's commands were undone before it.
    earlier: u32,
}

#[derive(Default)]
pub struct CommandMemory {
    pub plan: RememberedPlan,
    /// Since when some pods of a command that is draining have had no place.
    pub stranded_since: Option<Timestamp>,
    /// The command has gone back to launch more, which it may do once.
    pub is_extended: bool,
    /// The command is not reviewed again before this time.
    pub next_review: Option<Timestamp>,
}

impl Undone {
    /// Each further try may cost a VM and evictions, so the wait grows.
    pub fn retry_at(&self, retry_after: Duration) -> Timestamp {
        after(self.at, retry_after.saturating_mul(1 << self.earlier.min(MAX_DOUBLINGS)))
    }
}

impl Memory {
    pub fn record_undone(&mut self, machine: &str, why: &str, now: Timestamp) {
        let earlier = self.undone.get(machine).map_or(0, |last| last.earlier.saturating_add(1));
        self.undone.insert(machine.into(), Undone { at: now, why: why.into(), earlier });
    }

    pub fn command(&mut self, id: &str) -> &mut CommandMemory {
        self.commands.entry(id.into()).or_default()
    }

    /// Returns until when the Node's pods count as lately moved, if they do.
    pub fn moved_until(&self, node: &str, now: Timestamp) -> Option<Timestamp> {
        self.last_move.get(node).map(|at| after(*at, MOVE_MEMORY)).filter(|until| now < *until)
    }

    pub fn forget_node(&mut self, name: &str) {
        self.last_pod_event.remove(name);
        self.last_move.remove(name);
    }

    pub fn forget_machine(&mut self, name: &str) {
        self.waiting_since.remove(name);
        self.undone.remove(name);
    }
}
