//! The scale-down loop: it removes the nodes that a pool can do without.
//!
//! Node groups and Provisioners each have their own policy for which nodes those are, as their upstreams do. Both remove
//! them by the same protocol, in [`reconcile`]:
//!
//! 1. **Taint** the node, so that kube-scheduler puts no more pods there. Taking the taint off undoes everything.
//! 2. **Read live** its Node, its pods and the volumes, since a cache may not show the last pod to have arrived.
//! 3. **Check its driver**, since no node is drained whose VM could not be deleted.
//! 4. **Decide again**, under the lock that every launch and removal takes, on a snapshot that has all other removals.
//! 5. **Commit or undo.** After the commit the machine is deleted, and the machine loop drains it.

pub mod groups;
pub mod provisioners;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use futures::future::try_join_all;
use jiff::Timestamp;
use machinist::cloud::Classes;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Requeue};

use crate::fleet::machine::Machine;
use crate::fleet::snapshot::{Scheduling, spawn_blocking};
use crate::fleet::{Fleet, Target};

/// Other removals wait while a driver is checked, so one that takes longer than this counts as down.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(5);

/// Which nodes of one kind of pool go, and how that kind stores a removal.
#[async_trait::async_trait]
trait RemovalPolicy: Send + Sync + 'static {
    type Decision: Send;

    /// Carries on the removals that need no new decision, and finds those that are due for one.
    async fn advance(&self, now: Timestamp) -> Result<Advanced, Error>;

    /// Decides which nodes to taint, and which of the `confirmed` ones to commit or to undo. It sends no request.
    fn decide(&self, confirmed: &Confirmations, now: Timestamp) -> Self::Decision;

    /// Returns when to decide again.
    async fn apply(&self, decision: Self::Decision, now: Timestamp) -> Result<Option<Timestamp>, Error>;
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
    let Advanced { due, requeue_at, failure } = policy.advance(Timestamp::now()).await?;
    let confirmed = confirm(&fleet.context.classes, &scheduling.target, &due).await?;

    // A decision that can only taint needs no lock, since each taint is decided again before its commit.
    let _commit = if confirmed.is_empty() { None } else { Some(scheduling.commit_lock.lock().await) };
    let now = Timestamp::now();
    let deciding = policy.clone();
    let decision = spawn_blocking(move || deciding.decide(&confirmed, now)).await?;
    let decide_again_at = policy.apply(decision, now).await?;
    failure.map_or(Ok(Requeue::earliest(requeue_at.into_iter().chain(decide_again_at))), Err)
}

async fn confirm(classes: &Classes, target: &Target, machines: &[Arc<dyn Machine>]) -> Result<Confirmations, Error> {
    if machines.is_empty() {
        return Ok(Confirmations::new());
    }
    let mut reads = Vec::new();
    for machine in machines {
        reads.push(async move {
            let driver = check_driver(classes, &**machine).await;
            let observed = machine.observed();
            let mut node = target.nodes.of_vm(observed.provider_id, observed.node_name);
            if let Some(cached) = node {
                node = target.nodes.refresh(&cached.id.key).await?;
                target.live_pods_on(&cached).await?;
            }
            Ok::<_, Error>((machine.id.uid.clone(), Confirmation { node, driver }))
        });
    }
    let confirmations = try_join_all(reads).await?;
    target.catch_up_on_volumes().await?;
    Ok(confirmations.into_iter().collect())
}

async fn check_driver(classes: &Classes, machine: &dyn Machine) -> Result<(), Trouble> {
    let checked = tokio::time::timeout(DRIVER_TIMEOUT, machine.check_driver(classes)).await;
    checked.unwrap_or_else(|_| Err(Trouble::new(Reason::DriverUnavailable, "its driver did not answer in time")))
}
