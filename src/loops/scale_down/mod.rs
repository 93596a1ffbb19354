//! The scale-down loop: it removes the nodes that a pool can do without.
//!
//! Node groups and Provisioners each have their own policy for which nodes those are, as their upstreams do. Both
//! remove them by the same protocol, in [`reconcile`]:
//!
//! 1. **Taint** the node, so that kube-scheduler puts no more pods there. Taking the taint off undoes everything.
//! 2. **Read live** its Node, its pods and the volumes, since a cache may not show the last pod to have arrived.
//! 3. **Check its driver**, since no node is drained whose VM could not be deleted.
//! 4. **Decide again**, under the lock that every launch and removal takes, on a snapshot that has all other removals.
//! 5. **Drain or undo.** The machine loop evicts the pods as the pacing loop finds room for them. A node whose pods turn
//!    out to have none is opened again.
//! 6. **Delete** the machine once it is empty.

pub mod groups;
pub mod provisioners;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cloud::Classes;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Requeue};

use crate::fleet::machine::Machine;
use crate::fleet::snapshot::{Scheduling, spawn_blocking};
use crate::fleet::{Fleet, Target};

/// Which nodes of one kind of pool go, and how that kind stores a removal.
#[async_trait::async_trait]
trait RemovalPolicy: Send + Sync + 'static {
    type Decision: Send + Sync;

    /// A driver that takes longer than this to answer a check counts as down.
    const DRIVER_TIMEOUT: Duration;

    /// Carries on the removals that need no new decision, and finds those that are due for one.
    async fn advance(&self, now: Timestamp) -> Result<Advanced, Error>;

    /// Decides which nodes to taint, and which of the `confirmed` ones to commit or to undo. It sends no request.
    fn decide(&self, confirmed: &Confirmations, now: Timestamp) -> Self::Decision;

    /// Commits or undoes the confirmed removals. Every launch waits while this runs.
    async fn commit(&self, decision: &Self::Decision, now: Timestamp) -> Result<(), Error>;

    /// Begins new removals, and says why the other nodes stay. Returns when to decide again.
    async fn begin(&self, decision: Self::Decision, now: Timestamp) -> Result<Option<Timestamp>, Error>;
}

#[derive(Default)]
struct Advanced {
    /// The machines whose Nodes are tainted, and whose removal may now be committed.
    due: Vec<Arc<dyn Machine>>,
    requeue_at: Option<Timestamp>,
    /// The error of one removal, which holds up no other.
    failure: Option<Error>,
}

/// What steps 2 and 3 have found for one machine.
pub struct Confirmation {
    /// This is `None` if the Node is gone.
    node: Option<Arc<Node>>,
    driver: Result<(), Trouble>,
}

/// The confirmation of each machine that is due, by the machine's uid.
pub type Confirmations = HashMap<Arc<str>, Confirmation>;

async fn reconcile<P: RemovalPolicy>(policy: Arc<P>, fleet: &Fleet, scheduling: &Scheduling) -> Result<Requeue, Error> {
    let Advanced { due, requeue_at, mut failure } = policy.advance(Timestamp::now()).await?;
    // The first plan triggers the next reconcile.
    if scheduling.buffers.await_first_plan() {
        return failure.map_or(Ok(Requeue::earliest(requeue_at)), Err);
    }
    let mut confirmed = Confirmations::new();
    let reads =
        due.iter().map(|machine| confirm(fleet, &scheduling.target, &**machine, P::DRIVER_TIMEOUT)).collect_vec();
    for (machine, outcome) in due.iter().zip(join_all(reads).await) {
        match outcome {
            Ok(confirmation) => {
                confirmed.insert(machine.id.uid.clone(), confirmation);
            }
            Err(error) => failure = Some(error),
        }
    }

    // A decision that can only taint needs no lock, since each taint is decided again before its commit.
    let mut lock = None;
    if !confirmed.is_empty() {
        scheduling.target.catch_up_on_volumes().await?;
        lock = Some(scheduling.commit_lock.lock().await);
    }
    let now = Timestamp::now();
    let decider = policy.clone();
    let decision = spawn_blocking(move || decider.decide(&confirmed, now)).await?;
    policy.commit(&decision, now).await?;
    drop(lock);

    let decide_again_at = policy.begin(decision, now).await?;
    failure.map_or(Ok(Requeue::earliest(requeue_at.into_iter().chain(decide_again_at))), Err)
}

/// Checks the machine's driver, and then brings its Node and its pods in the caches up to the present.
async fn confirm(
    fleet: &Fleet,
    target: &Target,
    machine: &dyn Machine,
    timeout: Duration,
) -> Result<Confirmation, Error> {
    let driver = check_driver(&fleet.context.classes, machine, timeout).await;
    let observed = machine.observed();
    let Some(cached) = target.nodes.of_vm(observed.provider_id, observed.node_name) else {
        return Ok(Confirmation { node: None, driver });
    };
    let node = target.nodes.refresh(&cached.id.key).await?;
    target.live_pods_on(&cached).await?;
    Ok(Confirmation { node, driver })
}

async fn check_driver(classes: &Classes, machine: &dyn Machine, timeout: Duration) -> Result<(), Trouble> {
    let checked = tokio::time::timeout(timeout, machine.check_driver(classes)).await;
    checked.unwrap_or_else(|_| Err(Trouble::new(Reason::DriverUnavailable, "its driver did not answer in time")))
}
