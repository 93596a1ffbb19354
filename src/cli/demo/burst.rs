//! The machines that the demo's NodePool has launched, at one moment.

use std::sync::Arc;

use console::{Color, style};
use engine::schedule::resources::price;
use machinist::api::condition::READY;
use machinist::api::karpenter::v1::NodeClaim;
use machinist::api::names;
use machinist::api::state::Launch;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Pod;

use super::scene::is_up;
use super::screen::View;

/// The number of pods in `examples/nodepool/burst.yaml`.
const PODS: usize = 30;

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
}

impl Burst {
    pub fn of(mut machines: Vec<Arc<Stored<NodeClaim>>>, mut pods: Vec<Arc<Pod>>) -> Self {
        machines.sort_by_key(|machine| machine.key().clone());
        let waiting = pods.iter().filter(|pod| pod.pending.is_some()).count();
        pods.retain(|pod| is_up(pod));
        let row = |machine: &Arc<Stored<NodeClaim>>| Row {
            name: machine.name().into(),
            launch: machine.state.launch.as_deref().cloned().unwrap_or_default(),
            leaving: machine.annotation(names::COMMAND).is_some(),
            ready: machine.status.conditions.is(READY, "True"),
            pods: pods.iter().filter(|pod| pod.node.as_deref() == machine.status.node_name.as_deref()).count(),
        };
        Self { rows: machines.iter().map(row).collect(), waiting }
    }

    fn running(&self) -> usize {
        self.rows.iter().map(|row| row.pods).sum()
    }

    pub fn is_over(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn is_served(&self) -> bool {
        self.running() == PODS && self.rows.iter().all(|row| row.ready)
    }
}

impl View for Burst {
    fn headline(&self) -> String {
        let total = price(self.rows.iter().map(|row| row.launch.price_micros).sum());
        format!(
            "machines {:>2}   pods pending {:>2}, ready {:>2}   {total} an hour",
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
