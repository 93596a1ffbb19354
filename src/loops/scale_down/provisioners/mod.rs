//! Karpenter's policy: a Provisioner's machine goes once it has expired, has drifted, is empty, or can be consolidated.
//!
//! A removal is a command, which users know as a move. It is stored on its Machines, whose Nodes the machine loop then
//! taints. A command may launch replacements, and is committed only once those are ready.
//!
//! `survey` looks at all machines and begins commands. `commands` carries those on, and `review` decides each again before
//! it launches and before it commits.

mod candidates;
mod commands;
mod review;
mod survey;
mod watches;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::progress::Step;
use engine::time::{after, between};
use futures::FutureExt;
use futures::future::join_all;
use jiff::Timestamp;
use machinist::cluster::kinds::{Pod, Verdict};
use machinist::cluster::{Error, Key, Lookup, Reconciler};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::candidates::drift_of;
use self::commands::{Commands, RunningCommand};
use self::review::Review;
pub use self::survey::{Survey, allowance, budgeted_machines};
use super::{Advanced, Confirmations, RemovalPolicy};
use crate::fleet::pool::{Provisioners, awaited_pods};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Fleet, FleetMachine};
use crate::loops::Loop;

/// After its command has ended, a replacement stays reserved for this long, so that the last evicted pods can return.
const RESERVATION_TAIL: Duration = Duration::from_secs(5);
/// While pods are still waiting for it or for kube-scheduler, it stays reserved for up to this long.
const MAX_RESERVATION_TAIL: Duration = Duration::from_secs(20);
/// While a command runs, its timeout is checked this often.
const COMMAND_POLL_INTERVAL: Duration = Duration::from_secs(30);

/// Losing this makes some waits begin anew, and lets a command that was undone be tried again at once.
#[derive(Default)]
struct Memory {
    /// When a pod last came to or left each Node, by the Node's name.
    last_pod_event: HashMap<Arc<str>, Timestamp>,
    /// When and why each machine's last command was undone, by the machine's name.
    undone: HashMap<String, (Timestamp, String)>,
    /// Since when the command of each replacement that is still reserved has been over, by the replacement's name.
    command_ended: HashMap<String, Timestamp>,
}

pub struct Disruption {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    memory: Mutex<Memory>,
    reconciler: Reconciler,
}

pub enum Decision {
    /// A catalogue is being fetched for the first time, and is worth waiting for until then.
    Wait(Timestamp),
    /// Commands are due to launch or to commit. No new one begins until they have.
    Review(Provisioners, Review),
    Survey(Provisioners, Survey),
}

impl Disruption {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>) -> Arc<Self> {
        let reconciler = Reconciler::new("disruption", Duration::from_millis(100));
        Arc::new(Self { fleet: fleet.clone(), scheduling: scheduling.clone(), memory: Mutex::default(), reconciler })
    }

    fn record_undone(&self, machine: &str, why: &str, now: Timestamp) {
        self.memory.lock().undone.insert(machine.into(), (now, why.into()));
    }

    /// Returns each command's next step. A launch or a commit is decided only on Provisioners that were just read live.
    async fn next_steps(&self, commands: &[RunningCommand], now: Timestamp) -> (Vec<Step>, Option<Error>) {
        let steps = commands::next_steps(&self.fleet, commands, now);
        if !steps.iter().any(commands::needs_review) {
            return (steps, None);
        }
        let mut failure = None;
        for provisioners in self.fleet.apis.iter().filter_map(|api| api.provisioners.as_ref()) {
            failure = failure.or(provisioners.catch_up().await.err());
        }
        let steps = commands::next_steps(&self.fleet, commands, now).into_iter();
        (
            steps
                .map(|step| if failure.is_some() && commands::needs_review(&step) { Step::Wait } else { step })
                .collect(),
            failure,
        )
    }

    /// Opens the `replacements` of commands that have ended to all pods, once the evicted pods have had their chance.
    async fn release_replacements(&self, replacements: &[FleetMachine], now: Timestamp) -> Result<(), Error> {
        let target = &self.scheduling.target;
        let ended = {
            let known = &mut self.memory.lock().command_ended;
            let since =
                |machine: &FleetMachine| (machine.name().into(), known.get(machine.name()).copied().unwrap_or(now));
            *known = replacements.iter().map(since).collect();
            known.clone()
        };
        for machine in replacements {
            let is_untried = |pod: &Arc<Pod>| pod.verdict() == Some(&Verdict::None);
            let pods_wait = !awaited_pods(&**machine, target).is_empty()
                || target.pods.find(&Lookup::Unbound).iter().any(is_untried);
            if between(ended[machine.name()], now) >= if pods_wait { MAX_RESERVATION_TAIL } else { RESERVATION_TAIL } {
                commands::release(machine).await?;
            }
        }
        Ok(())
    }
}

#[async_trait::async_trait]
impl RemovalPolicy for Disruption {
    type Decision = Decision;

    /// The driver's own timeout holds, since undoing a command throws its replacements away.
    const DRIVER_TIMEOUT: Duration = Duration::MAX;

    async fn advance(&self, now: Timestamp) -> Result<Advanced, Error> {
        for api in self.fleet.provisioner_apis() {
            api.machines.settle("").await?;
        }
        commands::drop_unreadable_records(&self.fleet).await?;
        let Commands { running, ended_replacements } = Commands::observe(&self.fleet);
        let (steps, failure) = self.next_steps(&running, now).await;

        let mut due = Vec::new();
        let mut writes = Vec::new();
        for (command, step) in running.iter().zip(steps) {
            match step {
                Step::Wait => {}
                Step::Launch | Step::Commit => due.extend(command.machines.iter().map(|own| own.machine.clone())),
                Step::Undo(why) => writes.push(command.undo(self, why, now).boxed()),
                Step::Drain => writes.push(command.drain(&self.fleet, now).boxed()),
            }
        }
        let failure = failure.or(join_all(writes).await.into_iter().find_map(Result::err));
        self.release_replacements(&ended_replacements, now).await?;

        let delays = [
            (!ended_replacements.is_empty()).then_some(Duration::from_secs(1)),
            (!running.is_empty()).then_some(COMMAND_POLL_INTERVAL),
        ];
        Ok(Advanced { due, requeue_at: delays.into_iter().flatten().min().map(|delay| after(now, delay)), failure })
    }

    fn decide(&self, confirmed: &Confirmations, now: Timestamp) -> Decision {
        let provisioners = Provisioners::observe(&self.fleet, now);
        if let Some(until) = provisioners.fetching_until(now) {
            Decision::Wait(until)
        } else if confirmed.is_empty() {
            let survey =
                Survey::decide(self, &provisioners, allowance(&self.fleet, &self.scheduling, &provisioners, now), now);
            Decision::Survey(provisioners, survey)
        } else {
            let review = Review::decide(self, &provisioners, confirmed, now);
            Decision::Review(provisioners, review)
        }
    }

    async fn commit(&self, decision: &Decision, now: Timestamp) -> Result<(), Error> {
        match decision {
            Decision::Review(provisioners, review) => review.apply(self, provisioners, now).await,
            Decision::Wait(_) | Decision::Survey(..) => Ok(()),
        }
    }

    async fn begin(&self, decision: Decision, now: Timestamp) -> Result<Option<Timestamp>, Error> {
        match decision {
            Decision::Wait(until) => Ok(Some(until)),
            Decision::Review(..) => Ok(Some(now)),
            Decision::Survey(provisioners, survey) => survey.apply(self, &provisioners, now).await,
        }
    }
}

#[async_trait::async_trait]
impl Loop for Disruption {
    fn watch(self: Arc<Self>) {
        watches::subscribe(&self);
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |_: &Key| self.fleet.provisioner_apis().map(|api| api.machines.count()).sum();
        let reconcile = |_| {
            let this = self.clone();
            async move { super::reconcile(this.clone(), &this.fleet, &this.scheduling).await }
        };
        self.reconciler.run_sized(&stop, count_machines, reconcile).await;
    }
}
