//! The machine loop: it gives a machine its VM, keeps its Node as it should be, and takes both away again.
//!
//! One reconcile is a [`Pass`]. It observes the machine, asks `engine::lifecycle` for the next step and applies that,
//! over and over, until a step says to wait.

mod capacity;
mod deletion;
mod drain;
mod drain_memory;
mod eviction;
mod in_place;
mod local_volumes;
mod node;
mod observe;
mod pass;
mod preserve;
mod provisioned;
mod remediation;
mod reservation;
mod steps;
mod vm;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use engine::drain::DrainStatus;
use jiff::Timestamp;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use self::drain_memory::Drains;
use self::pass::Pass;
use self::remediation::Remediator;
use self::reservation::Reservations;
use super::Loop;
use crate::adapters::driver::Tokens;
use crate::fleet::machine::Machine;
use crate::fleet::{Cascades, ServedApi, Suspension, emptying, stand_back};

/// The loop for the machines of one API.
pub struct MachineLoop {
    pub api: Arc<ServedApi>,
    reconciler: Reconciler,
    drains: Drains,
    remediator: Remediator,
    reservations: Reservations,
    tokens: Tokens,
    cascades: Cascades,
}

impl MachineLoop {
    pub fn new(api: &Arc<ServedApi>) -> Arc<Self> {
        Arc::new(Self {
            api: api.clone(),
            reconciler: Reconciler::new(api.machine_kind.loop_name, Duration::ZERO),
            drains: Drains::default(),
            remediator: Remediator::default(),
            reservations: Reservations::default(),
            tokens: Tokens::default(),
            cascades: Cascades::default(),
        })
    }

    /// Returns the drains that are going on, by their machines.
    pub fn drains(&self) -> Vec<(Key, DrainStatus)> {
        self.drains.statuses()
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(machine) = self.api.machines.get(&key) else {
            self.drains.forget(&key);
            self.remediator.forget(&key);
            self.reservations.forget(&key);
            self.tokens.forget(&key);
            return Ok(Requeue::OnChange);
        };
        if machine.suspension() == Some(Suspension::Upstream) {
            return Box::pin(self.empty_node(machine)).await;
        }
        let is_ours = machine.suspension().is_none() && !machine.awaits_launch();
        let Some(connection) = is_ours.then(|| machine.connection()).filter(|connection| !connection.is_connecting())
        else {
            self.drains.suspend(&key);
            return stand_back(&self.api.machines, &machine).await;
        };
        // A pass is large and thousands may be queued, so it is put on the heap only now.
        let mut pass = Box::new(Pass::new(&self, machine, connection, Timestamp::now()));
        match Box::pin(steps::run(&mut pass)).await {
            Err(error) if error.is_permanent() => Box::pin(pass.retry(pass.stage(), error.into())).await,
            Err(error) if error.is_outage() && pass.stage().is_unhealthy() => {
                self.remediator.record_outage();
                Err(error)
            }
            outcome => outcome,
        }
    }

    /// Upstream's controller runs this machine, so we only evict its pods, and only if our autoscaler is removing it.
    async fn empty_node(&self, machine: Arc<dyn Machine>) -> Result<Requeue, Error> {
        let pass = Pass::new(self, machine, self.api.context.connection(), Timestamp::now());
        if pass.node().is_none_or(|node| emptying::since(&*pass.machine, &node).is_none()) {
            self.drains.forget(pass.machine.key());
        }
        drain::before_deletion(&pass).await.map(|()| Requeue::OnChange)
    }
}

#[async_trait::async_trait]
impl Loop for MachineLoop {
    fn watch(self: Arc<Self>) {
        self.remediator.restart_clocks(Timestamp::now());
        watches::subscribe(&self);
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |key| self.clone().reconcile(key)).await;
    }
}
