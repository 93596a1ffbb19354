//! Writes the soft taints that steer successors. `engine::pacing::turns` says which node's turn it is.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::node::Taint;
use engine::pacing::turns;
use engine::schedule::selection::PREFER_NO_SCHEDULE;
use engine::time::after;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names;
use machinist::cluster::Error;
use machinist::cluster::kinds::Node;

use super::round::Drain;
use crate::fleet::{Fleet, Target};

/// How long kube-scheduler is given to see a change of taints.
const SCHEDULER_LAG: Duration = Duration::from_millis(200);

/// The taints outlast a move by at most this long after its last eviction.
const MAX_TAIL: Duration = Duration::from_secs(60);

/// A Node that pods are planned for. Those that cannot be closed come first, or they would take the others' pods.
type Destination = (Closable, Arc<str>);
type Closable = bool;

#[derive(Default)]
pub struct Turns {
    held: HashSet<Arc<str>>,
    open: BTreeSet<Destination>,
    last_write: Option<Timestamp>,
    /// The Nodes whose taints the API server refused to change. They are not tried again during this move.
    refused: HashSet<Arc<str>>,
}

impl Turns {
    /// Returns the Nodes that successors are kept off now.
    pub fn closed(&self) -> Vec<Arc<str>> {
        self.held.iter().filter(|name| !self.open.contains(&(true, (*name).clone()))).cloned().collect()
    }

    pub fn seen_by_scheduler_at(&self) -> Option<Timestamp> {
        self.last_write.map(|written| after(written, SCHEDULER_LAG))
    }

    /// Opens the Nodes whose turn it is, and closes the others. Returns when time alone ends the turn.
    pub async fn advance(
        &mut self,
        fleet: &Fleet,
        target: &Target,
        drains: &[Drain],
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Error> {
        let steering = target.pacer.steering();
        let landings = target.pacer.landings();
        // A move may end before its last successors have landed.
        if landings.iter().all(|landing| landing.target.is_none() || after(landing.since, MAX_TAIL) <= now) {
            self.held.clear();
        }
        self.held.extend(steering.held.iter().cloned());
        self.refused.retain(|name| self.held.contains(name));

        let destination = |name: &Arc<str>| (self.held.contains(name), name.clone());
        let asked = drains.iter().flat_map(|drain| &drain.request.pods);
        let wanted = asked.filter_map(|pod| steering.targets.get(&pod.id.uid)).map(destination).collect();
        let landing =
            landings.iter().filter_map(|landing| Some((destination(landing.target.as_ref()?), landing.since)));
        let turn = turns::next(&self.open, &wanted, &landing.collect_vec(), now);
        self.open = turn.open;
        self.write_taints(fleet, target).await.map(|()| turn.ends_at)
    }

    async fn write_taints(&mut self, fleet: &Fleet, target: &Target) -> Result<(), Error> {
        let closed: HashSet<Arc<str>> = self.closed().into_iter().collect();
        let is_ours = |node: &Node| {
            fleet.provisioner_apis().flat_map(|api| api.machines_on(node)).any(|machine| machine.suspension().is_none())
        };
        let mut nodes = target.nodes.all();
        nodes.retain(|node| {
            let is_outdated = node.has_taint(names::STEERING) != closed.contains(node.name());
            is_outdated && !self.refused.contains(node.name()) && is_ours(node)
        });
        let write = async |node: &Arc<Node>| {
            let mut settings = node.settings.clone();
            settings.taints.retain(|taint| taint.key != names::STEERING);
            settings
                .taints
                .extend(closed.contains(node.name()).then(|| Taint::new(names::STEERING, "", PREFER_NO_SCHEDULE)));
            target.nodes.set(node, &settings).await
        };
        let mut failure = None;
        let mut writes = Vec::new();
        for node in &nodes {
            writes.push(write(node));
        }
        for (node, outcome) in nodes.iter().zip(join_all(writes).await) {
            match outcome {
                Ok(()) => self.last_write = Some(Timestamp::now()),
                Err(error) if error.is_permanent() => {
                    tracing::warn!("{error}");
                    self.refused.insert(node.id.key.name.clone());
                }
                Err(error) => failure = Some(error),
            }
        }
        failure.map_or(Ok(()), Err)
    }
}
