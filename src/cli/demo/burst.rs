//! The machines that the demo's NodePool has launched, at one moment.

use std::sync::Arc;

use console::{Color, style};
use engine::schedule::resources::price;
use machinist::api::capacity_buffer::{CapacityBufferStatus, PROVISIONING};
use machinist::api::condition::READY;
use machinist::api::karpenter::v1::NodeClaim;
use machinist::api::names;
use machinist::api::state::Launch;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Pod;

use super::scene::is_up;
use super::screen::View;

struct Row {
    name: String,
    launch: Launch,
    ready: bool,
    leaving: bool,
    pods: usize,
}

pub struct Burst {
    rows: Vec<Row>,
    waiting: usize,
    /// How many pods the buffer has room for, once it has room for all.
    headroom: Option<u32>,
}

impl Burst {
    pub fn of(
        mut machines: Vec<Arc<Stored<NodeClaim>>>,
        mut pods: Vec<Arc<Pod>>,
        buffer: Option<&CapacityBufferStatus>,
    ) -> Self {
        machines.sort_by_key(|machine| machine.key().clone());
        // Every new pod is pending for a moment, so only those that kube-scheduler has refused count.
        let waiting = pods.iter().filter(|pod| pod.is_unschedulable()).count();
        pods.retain(|pod| is_up(pod));
        let row = |machine: &Arc<Stored<NodeClaim>>| Row {
            name: machine.name().into(),
            launch: machine.state.launch.as_deref().cloned().unwrap_or_default(),
            leaving: machine.annotation(names::COMMAND).is_some(),
            ready: machine.status.conditions.is(READY, "True"),
            pods: pods.iter().filter(|pod| pod.node.as_deref() == machine.status.node_name.as_deref()).count(),
        };
        let headroom =
            buffer.filter(|status| status.conditions.is(PROVISIONING, "True")).and_then(|status| status.replicas);
        Self { rows: machines.iter().map(row).collect(), waiting, headroom }
    }

    fn running(&self) -> usize {
        self.rows.iter().map(|row| row.pods).sum()
    }

    pub fn is_over(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn runs(&self, pods: usize) -> bool {
        self.running() == pods
    }

    pub fn is_served(&self, pods: usize) -> bool {
        self.runs(pods) && self.rows.iter().all(|row| row.ready)
    }

    pub fn has_headroom(&self) -> bool {
        self.headroom.is_some()
    }

    pub fn has_pending_pods(&self) -> bool {
        self.waiting > 0
    }
}

impl View for Burst {
    fn headline(&self) -> String {
        let total = price(self.rows.iter().map(|row| row.launch.price_micros).sum());
        let headroom = self.headroom.map(|pods| format!("   room for {pods} more")).unwrap_or_default();
        format!(
            "machines {:>2}   pods pending {:>2}, ready {:>2}   {total} an hour{headroom}",
            self.rows.len(),
            self.waiting,
            self.running()
        )
    }

    fn rows(&self) -> Vec<String> {
        let line = |Row { name, launch, ready, leaving, pods }: &Row| {
            let state = if *leaving {
                style("Leaving").fg(Color::Magenta)
            } else if *ready {
                style("Running").fg(Color::Green)
            } else {
                style("Booting").fg(Color::Yellow)
            };
            format!(
                "{name:<12} {:<5} {:<7} {:<6} {state:<8} {}",
                launch.instance_type,
                launch.zone,
                price(launch.price_micros),
                "o".repeat(*pods)
            )
        };
        let heading = format!("{:<12} {:<5} {:<7} {:<6} {:<8} PODS", "NODECLAIM", "TYPE", "ZONE", "PRICE", "STATE");
        std::iter::once(style(heading).dim().to_string()).chain(self.rows.iter().map(line)).collect()
    }
}
