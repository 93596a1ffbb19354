//! Karpenter's policy: a Provisioner's machine goes once it has expired, has drifted, is empty, or can be consolidated.
//!
//! A removal is a command, which users know as a move. It is stored on its Machines, whose Nodes the machine loop then
//! taints. A command may launch replacements, drains once those are ready, and deletes its machines once they are empty.
//!
//! `survey` looks at all machines and begins commands. `commands` carries those on, and `review` decides each again before
//! it launches and before it drains. `plans` keeps track of where their pods are to go.

mod candidates;
mod commands;
mod memory;
mod plans;
mod review;
mod static_replacements;
mod survey;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use engine::disrupt::progress::Step;
use engine::time::after;
use futures::FutureExt;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::{Error, Key, Reconciler};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use self::candidates::drift_of;
use self::commands::{Commands, RunningCommand};
use self::memory::Memory;
use self::review::Review;
pub use self::survey::Survey;
use super::{Advanced, Confirmations, RemovalPolicy};
use crate::fleet::Fleet;
use crate::fleet::pool::{Provisioners, allowance};
use crate::fleet::snapshot::Scheduling;
use crate::loops::Loop;

/// While a command runs, its timeout is checked this often.
const COMMAND_POLL_INTERVAL: Duration = Duration::from_secs(30);

pub struct Disruption {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    memory: Mutex<Memory>,
    reconciler: Reconciler,
}

pub enum Decision {
    /// A catalogue is being fetched for the first time, and is worth waiting for until then.
    Wait(Timestamp),
    /// Commands are due to launch or to drain. No new one begins until they have.
    Review(Provisioners, Review),
    Survey(Provisioners, Survey),
}

impl Disruption {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>) -> Arc<Self> {
        let reconciler = Reconciler::new("disruption", Duration::from_millis(100));
        Arc::new(Self { fleet: fleet.clone(), scheduling: scheduling.clone(), memory: Mutex::default(), reconciler })
    }

    /// Returns each command's next step. A launch or a drain is decided only on Provisioners that were just read live.
    async fn next_steps(&self, commands: &[RunningCommand], now: Timestamp) -> (Vec<Step>, Option<Error>) {
        let steps = commands::next_steps(self, commands, now);
        if !steps.iter().any(|step| step.needs_review()) {
            return (steps, None);
        }
        let mut failure = None;
        let machines = commands.iter().flat_map(|command| &command.machines);
        for api in machines.map(|machine| &machine.api).unique_by(|api| api.api).collect_vec() {
            failure = failure.or(api.catch_up_on_provisioners().await.err());
        }
        let steps = commands::next_steps(self, commands, now).into_iter();
        (steps.map(|step| if failure.is_some() && step.needs_review() { Step::Wait } else { step }).collect(), failure)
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

        self.memory.lock().commands.retain(|id, _| running.iter().any(|command| command.record.id == *id));

        let mut due = Vec::new();
        let mut moments = Vec::from_iter((!running.is_empty()).then(|| after(now, COMMAND_POLL_INTERVAL)));
        let mut writes = Vec::new();
        for (command, step) in running.iter().zip(steps) {
            let next_review = self.memory.lock().command(&command.record.id).next_review.filter(|next| now < *next);
            moments.extend(command.forced_at().filter(|moment| now < *moment));
            match step {
                Step::Wait if command.record.draining => writes.push(command.complete_record().boxed()),
                Step::Wait => {}
                Step::Launch | Step::Commit | Step::Reconsider => match next_review {
                    Some(next) => moments.push(next),
                    None => due.extend(command.machines.iter().map(|own| own.machine.clone())),
                },
                Step::Finish => writes.push(command.finish().boxed()),
                Step::Undo(why) => writes.push(command.undo(self, why, now).boxed()),
            }
        }
        writes.extend(ended_replacements.iter().map(|machine| commands::release(machine).boxed()));
        let failure = failure.or(join_all(writes).await.into_iter().find_map(Result::err));
        Ok(Advanced { due, requeue_at: moments.into_iter().min(), failure })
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
