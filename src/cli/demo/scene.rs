//! What the demo's cluster looks like at one moment.

use std::sync::Arc;

use anyhow::Result;
use console::{Color, style};
use machinist::api::capacity_buffer::CapacityBuffer;
use machinist::api::gardener::{Machine, MachineDeployment, Phase};
use machinist::api::karpenter::v1::NodeClaim;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cache, Cluster, Key, Stored};

use super::burst::Burst;
use super::screen::View;

pub fn is_up(pod: &Pod) -> bool {
    pod.ready && pod.ends_at.is_none()
}

pub struct Observer {
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    machines: Arc<Cache<Stored<Machine>>>,
    provisioned: Arc<Cache<Stored<NodeClaim>>>,
    pods: Arc<Cache<Pod>>,
    buffers: Arc<Cache<Stored<CapacityBuffer>>>,
}

struct Row {
    name: String,
    class: String,
    phase: Phase,
    pods: usize,
}

pub struct Scene {
    replicas: usize,
    /// The deployment itself says that all of its machines are available.
    confirmed: bool,
    rows: Vec<Row>,
    pods: usize,
    ready_pods: usize,
    /// The lone replica of `examples/workload.yaml`, or its successor, is Ready.
    is_login_up: bool,
}

impl Observer {
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let (deployments, machines, provisioned, pods, buffers) = tokio::try_join!(
            Cache::start(cluster, &[]),
            Cache::start(cluster, &[]),
            Cache::start(cluster, &[]),
            Cache::start(cluster, &[]),
            Cache::start(cluster, &[])
        )?;
        Ok(Self { deployments, machines, provisioned, pods, buffers })
    }

    pub fn burst(&self) -> Burst {
        let buffer = self.buffers.all().pop();
        Burst::of(self.provisioned.all(), self.pods.all(), buffer.as_ref().map(|buffer| &buffer.status))
    }

    pub fn scene(&self) -> Scene {
        let deployment = self.deployments.get(&Key::new("default", "workers"));
        let replicas = deployment.as_ref().and_then(|deployment| deployment.spec.as_ref().ok()?.replicas).unwrap_or(0);
        let mut machines = self.machines.all();
        let pods = self.pods.all();
        machines.sort_by_key(|machine| (machine.created, machine.key().clone()));
        let row = |machine: &Arc<Stored<Machine>>| Row {
            name: machine.name().to_owned(),
            class: machine.spec.as_ref().map(|spec| spec.class_name().to_owned()).unwrap_or_default(),
            phase: if machine.deleted { Phase::Terminating } else { machine.status.phase().clone() },
            pods: pods.iter().filter(|pod| is_up(pod) && pod.node.as_deref() == machine.status.node_name()).count(),
        };
        Scene {
            replicas: replicas as usize,
            confirmed: deployment.is_some_and(|it| [it.status.available_replicas, it.status.replicas] == [replicas; 2]),
            rows: machines.iter().map(row).collect(),
            pods: pods.len(),
            ready_pods: pods.iter().filter(|pod| is_up(pod)).count(),
            is_login_up: pods.iter().any(|pod| is_up(pod) && pod.id.key.name.starts_with("login-")),
        }
    }
}

impl Scene {
    pub fn is_settled_on(&self, class: &str) -> bool {
        self.confirmed && self.running() == self.replicas && self.rows.iter().all(|row| row.class == class)
    }

    pub fn all_pods_are_ready(&self) -> bool {
        self.ready_pods == self.pods && self.pods > 2 * self.replicas
    }

    fn running(&self) -> usize {
        self.rows.iter().filter(|row| row.phase == Phase::Running).count()
    }
}

impl View for Scene {
    fn headline(&self) -> String {
        let running = |class| self.rows.iter().filter(|row| row.phase == Phase::Running && row.class == class).count();
        let machines = self.rows.len();
        let small = running("small");
        let large = running("large");
        format!(
            "machines {machines:>2}   running: small {small:>2}, large {large:>2}   pods ready {:>2}",
            self.ready_pods
        )
    }

    fn rows(&self) -> Vec<String> {
        let line = |Row { name, class, phase, pods }: &Row| {
            let (word, colour) = match phase {
                Phase::Running => ("Running", Color::Green),
                Phase::Terminating => ("Draining", Color::Magenta),
                Phase::Empty | Phase::Pending => ("Booting", Color::Yellow),
                _ => ("Failing", Color::Red),
            };
            let class = style(class).fg(if class == "large" { Color::Cyan } else { Color::Blue });
            format!("{name:<21} {class:<6} {:<9} {}", style(word).fg(colour), "o".repeat(*pods))
        };
        let heading = style(format!("{:<21} {:<6} {:<9} PODS", "MACHINE", "CLASS", "STATE")).dim().to_string();
        std::iter::once(heading).chain(self.rows.iter().map(line)).collect()
    }
}

/// Describes the most machines, and the fewest running machines and ready pods, that the `scenes` had.
pub fn summary(scenes: &[Scene]) -> String {
    let lone = if scenes.iter().all(|scene| scene.is_login_up) {
        "The lone replica was Ready throughout, since its successor started first."
    } else {
        "The lone replica was down for a time."
    };
    format!(
        "There were at most {} machines.\n\
         At least {} were always running, and at least {} pods were always ready.\n{lone}",
        scenes.iter().map(|scene| scene.rows.len()).max().unwrap_or(0),
        scenes.iter().map(Scene::running).min().unwrap_or(0),
        scenes.iter().map(|scene| scene.ready_pods).min().unwrap_or(0),
    )
}
