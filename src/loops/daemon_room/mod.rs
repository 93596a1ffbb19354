//! Makes room for a DaemonSet's pod that stays Pending on a pool's Node.
//!
//! It cordons the Node, which a DaemonSet's pod tolerates, and records there which pods are to leave. The scale-up loop
//! gets those room, and the machine loop evicts them as in any voluntary drain. Where moving pods would not do, it
//! marks a Provisioner's machine as drifted, and so has it replaced by a larger one.

mod findings;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Stage;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::{MAKING_ROOM, TOO_SMALL_FOR};
use machinist::api::state::MakingRoom;
use machinist::cluster::kinds::{Node, Pod, Verdict};
use machinist::cluster::{Cached, Error, Key, Lookup, Reconciler, Requeue};
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;

pub use self::findings::{Crowded, Finding, Pools, Remedy, SETTLE_TIME, decide, refused_daemons};
use super::Loop;
use crate::fleet::machine::Machine;
use crate::fleet::pool::GroupTemplates;
use crate::fleet::snapshot::{Scheduling, spawn_blocking};
use crate::fleet::{Fleet, Suspension, emptying};

/// While a DaemonSet's pod waits, the loop looks this often for room, budgets and windows that have opened.
const POLL_INTERVAL: Duration = Duration::from_secs(30);
/// kube-scheduler takes this long at most to try a pod again once its room is free.
const PLACING_TIME: Duration = Duration::from_secs(30);
/// A Node on which no room could be made is left alone for this long.
const RETRY_AFTER: Duration = Duration::from_mins(10);

pub struct DaemonRoomLoop {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    templates: GroupTemplates,
    started: Timestamp,
    /// Until when each Node is left alone, by its name.
    paused_until: Mutex<HashMap<String, Timestamp>>,
    /// Since when each cordoned Node has had the room that was to be made, by its name.
    roomy_since: Mutex<HashMap<String, Timestamp>>,
    reconciler: Reconciler,
}

impl DaemonRoomLoop {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>) -> Arc<Self> {
        Arc::new(Self {
            fleet: fleet.clone(),
            scheduling: scheduling.clone(),
            templates: GroupTemplates::default(),
            started: Timestamp::now(),
            paused_until: Mutex::default(),
            roomy_since: Mutex::default(),
            reconciler: Reconciler::new("daemon-room", Duration::from_millis(500)),
        })
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let target = &self.scheduling.target;
        let now = Timestamp::now();
        let refused = refused_daemons(target);
        // One Node that may not be written must not hold up the others.
        let mut outcome = Ok(());
        for node in target.nodes.find(&Lookup::MakingRoom) {
            outcome = self.follow(&node, refused.get(node.name()), now).await.and(outcome);
        }
        outcome = self.withdraw_replacements(|node| refused.contains_key(node)).await.and(outcome);

        let is_busy = !refused.is_empty() || target.nodes.any(&Lookup::MakingRoom);
        let mut moments = Vec::from_iter(is_busy.then(|| after(now, POLL_INTERVAL)));
        self.paused_until.lock().retain(|_, until| now < *until);
        let mut crowded = Vec::new();
        for (node, pods) in refused {
            match pods.iter().map(|pod| after(pod.created, SETTLE_TIME)).min().filter(|settled| now < *settled) {
                Some(settled) => moments.push(settled),
                None if self.paused_until.lock().contains_key(&node) => {}
                None => crowded.extend(Crowded::of(target, &node, pods)),
            }
        }
        if !crowded.is_empty() {
            let _lock = self.scheduling.commit_lock.lock().await;
            let pools = Pools::observe(&self.fleet, &self.scheduling, &self.templates, now).await;
            let this = self.clone();
            let find = move || decide(&this.fleet, &this.scheduling, &pools, crowded, this.started, now);
            for finding in spawn_blocking(find).await? {
                outcome = self.apply(finding, now).await.and(outcome);
            }
        }
        outcome.map(|()| Requeue::earliest(moments))
    }

    async fn apply(&self, Finding { crowded, machine, remedy }: Finding, now: Timestamp) -> Result<(), Error> {
        let Crowded { node, pods: daemons, .. } = &crowded;
        let waiting = daemons.iter().map(|pod| &pod.id.key).join(", ");
        match remedy {
            Remedy::Move(pods) => {
                let record = MakingRoom { since: now, pods: pods.iter().map(|pod| pod.id.uid.to_string()).collect() };
                let annotations = json!({MAKING_ROOM: json!(record).to_string()});
                let patch = json!({"metadata": {"annotations": annotations}, "spec": {"unschedulable": true}});
                self.scheduling.target.nodes.patch(node, patch).await?;
                let message =
                    format!("Moving {}, so that {waiting} fits", pods.iter().map(|pod| &pod.id.key).join(", "));
                machine.api.context.events.normal(&machine, "MakingRoom", &message);
            }
            Remedy::Replace => {
                machine.api.machines.annotate(&machine.machine, TOO_SMALL_FOR, Some(&waiting)).await?;
            }
            Remedy::None(why) if !matches!(why.reason, Reason::Budget | Reason::Waiting) => {
                self.warn(node, daemons, &why.message);
            }
            Remedy::None(_) | Remedy::UnderWay => {}
        }
        Ok(())
    }

    fn warn(&self, node: &Node, daemons: &[Arc<Pod>], why: &str) {
        let message = format!("No room is made for this pod on node {}: {why}", node.name());
        for pod in daemons {
            self.scheduling.events.record(pod.reference(), "Warning", Reason::DaemonSetDoesNotFit.as_str(), &message);
        }
    }

    /// Opens the Node again once its `daemons` no longer wait, or once the pods that were chosen cannot help them.
    async fn follow(&self, node: &Node, daemons: Option<&Vec<Arc<Pod>>>, now: Timestamp) -> Result<(), Error> {
        let target = &self.scheduling.target;
        let machines = self.fleet.apis.iter().flat_map(|api| api.machines_on(node)).collect_vec();
        let is_ours = |machine: &&Arc<dyn Machine>| {
            !machine.backs_claim() && !machine.suspension().is_some_and(Suspension::is_disowned)
        };
        let Some(machine) = machines.iter().find(is_ours) else { return Ok(()) };
        if let Some((record, daemons)) = emptying::making_room(node).zip(daemons).filter(|_| !machine.deleted) {
            let left = emptying::pods_left(target, node);
            // A new node for the pods has the creation timeout once for its VM, and again for its Node.
            let timeout = self.fleet.context.settings.defaults.creation_timeout.saturating_mul(2);
            let is_stuck = left.iter().any(|pod| pod.release().is_none() && !findings::can_move(&self.scheduling, pod));
            let is_crowded = Crowded::of(target, node.name(), daemons.clone()).is_some();
            let is_emptied = left.is_empty() && target.pods_on(node).iter().all(|pod| pod.ends_at.is_none());
            let roomy_since = is_emptied.then(|| *self.roomy_since.lock().entry(node.name().into()).or_insert(now));
            if is_stuck || after(record.since, timeout) <= now {
                self.paused_until.lock().insert(node.name().into(), after(now, RETRY_AFTER));
                self.warn(node, daemons, "The pods that were to make way for it could not be moved");
            } else if !is_crowded && roomy_since.is_some_and(|since| after(since, PLACING_TIME) <= now) {
                self.warn(node, daemons, "It has room now, and kube-scheduler refuses it for another reason");
            } else if !left.is_empty() || !is_crowded {
                return Ok(());
            }
        }
        self.roomy_since.lock().remove(node.name());
        let mut patch = json!({"metadata": {"annotations": {MAKING_ROOM: null}}});
        // The cordon of a drain that has taken over is not ours to lift.
        if !machine.deleted && machine.observed().progress.stage != Stage::Vacating {
            patch["spec"] = json!({"unschedulable": null});
        }
        target.nodes.patch(node, patch).await.map(drop)
    }

    /// Takes the mark off the machines whose Node `is_crowded` no longer, unless their move has begun.
    async fn withdraw_replacements(&self, is_crowded: impl Fn(&str) -> bool) -> Result<(), Error> {
        for api in self.fleet.provisioner_apis().collect_vec() {
            let mut marked = api.machines.all();
            marked.retain(|machine| {
                machine.annotation(TOO_SMALL_FOR).is_some() && !machine.deleted && !machine.is_in_command()
            });
            for machine in marked {
                if !machine.node().is_some_and(|node| is_crowded(node.name())) {
                    api.machines.annotate(&machine, TOO_SMALL_FOR, None).await?;
                }
            }
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl Loop for DaemonRoomLoop {
    fn watch(self: Arc<Self>) {
        let target = &self.scheduling.target;
        // An earlier manager may have left a cordon.
        self.reconciler.trigger(&Key::all());
        let this = self.clone();
        target.pods.subscribe(move |change| {
            let is_refused_daemon = |pod: &Pod| pod.belongs_to_node() && pod.verdict() == Some(&Verdict::Unschedulable);
            let is_making_room = || this.scheduling.target.nodes.any(&Lookup::MakingRoom);
            if (change.versions().any(is_refused_daemon) && change.affects(is_refused_daemon))
                || (is_making_room() && change.affects(|pod| (pod.is_workload(), &pod.successor)))
            {
                this.reconciler.trigger(&Key::all());
            }
        });
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.versions().any(|node| node.annotation(MAKING_ROOM).is_some())
                && change.affects(|node| &node.settings)
            {
                this.reconciler.trigger(&Key::all());
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_nodes = |_: &Key| self.scheduling.target.nodes.count();
        self.reconciler.run_sized(&stop, count_nodes, |_| self.clone().reconcile()).await;
    }
}
