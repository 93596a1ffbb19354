//! `machinist status`: the fleet as a tree.

use std::collections::HashSet;
use std::iter::Sum;

use engine::keep::Removal;
use engine::lifecycle::Stage;
use engine::schedule::resources::{CPU, MEMORY, format_quantity};
use engine::{Reason, count};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Lookup;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::details::{self, Detail};
use super::preview::GroupViews;
use super::preview::{Horizon, Placement, Preview};
use super::price::{Price, PriceList};
use super::views::{DeploymentView, MachineView, ProvisionerView, SetPart};
use super::{BufferRow, Inspector, Subject, buffers, node_pools};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub problems: Vec<Detail>,
    /// For each machine in service that no loop may remove, the first thing that keeps it.
    pub kept: Vec<Detail>,
    /// The deployments, the Provisioners, and the machines that have neither. Those with problems come first.
    pub items: Vec<Row>,
    /// The price of each buffer is a part of its machines'.
    pub buffers: Vec<BufferRow>,
    pub machines: usize,
    pub pending_pods: usize,
    pub price: Price,
}

#[skip_serializing_none]
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    pub object: Subject,
    pub created: Timestamp,
    pub has_problem: bool,
    /// Only a machine's row has a phase.
    pub phase: Option<String>,
    /// Every other row has a progress.
    pub progress: Option<Progress>,
    /// Short notes, such as a revision, an instance type or a group's sizes.
    pub notes: Vec<String>,
    /// The share of what is allocatable that the pods ask for.
    pub cpu_percent: Option<i64>,
    pub memory_percent: Option<i64>,
    pub price: Price,
    pub children: Vec<Row>,
    #[serde(skip)]
    cpu: Usage,
    #[serde(skip)]
    memory: Usage,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Progress {
    /// How many machines are available and up to date.
    pub done: u32,
    pub wanted: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    requested: i128,
    allocatable: i128,
}

impl Usage {
    fn percent(self) -> Option<i64> {
        (self.requested * 100 + self.allocatable / 2).checked_div(self.allocatable)?.try_into().ok()
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            requested: sum.requested + part.requested,
            allocatable: sum.allocatable + part.allocatable,
        })
    }
}

impl Row {
    fn new(object: &Subject, created: Timestamp, cpu: Usage, memory: Usage, price: Price) -> Self {
        Self {
            object: object.clone(),
            created,
            has_problem: false,
            phase: None,
            progress: None,
            notes: Vec::new(),
            cpu_percent: cpu.percent(),
            memory_percent: memory.percent(),
            price,
            children: Vec::new(),
            cpu,
            memory,
        }
    }

    /// Returns the row that sums up these `children`.
    fn parent(object: &Subject, created: Timestamp, progress: Progress, mut children: Vec<Self>) -> Self {
        children.sort_by_key(|child| !child.has_problem);
        let cpu = children.iter().map(|child| child.cpu).sum();
        let memory = children.iter().map(|child| child.memory).sum();
        let price = children.iter().map(|child| child.price).sum();
        let has_problem = children.iter().any(|child| child.has_problem);
        Self { has_problem, progress: Some(progress), children, ..Self::new(object, created, cpu, memory, price) }
    }

    fn collect_machines<'a>(&'a self, machines: &mut HashSet<&'a Subject>) {
        if self.phase.is_some() {
            machines.insert(&self.object);
        }
        for child in &self.children {
            child.collect_machines(machines);
        }
    }
}

/// Shows `only` one deployment or Provisioner, or else all objects in the `namespace` and all that have none.
pub async fn status(inspector: &Inspector, namespace: Option<&str>, only: Option<&Subject>) -> Status {
    inspector.known_types.assume(&inspector.fleet.context);
    let is_shown = |object: &Subject| only.map_or_else(|| object.is_within(namespace), |only| only == object);
    let groups = inspector.node_groups();
    let deployments = inspector.deployments(|_| true);
    let provisioners = inspector.provisioners();
    let machines = inspector.machines();

    let mut tree = Tree { inspector, prices: PriceList::observe(inspector), problems: Vec::new() };
    if only.is_none() {
        tree.problems
            .extend(groups.problems.iter().map(|message| Detail::new(Reason::InvalidAnnotation, message, None)));
        tree.problems.extend(node_pools::problems(inspector));
    }
    tree.problems.extend(pods_beyond_quotas(inspector, is_shown).await);
    let mut buffers = if only.is_none() { buffers::observe(inspector).await } else { Vec::new() };
    buffers.retain(|row| is_shown(&row.object));
    tree.problems.extend(buffers.iter().filter_map(|row| row.problem.clone()));
    let mut items = Vec::new();
    for deployment in deployments.iter().filter(|deployment| is_shown(&deployment.subject)) {
        items.push(tree.deployment_row(deployment, &groups));
    }
    for provisioner in provisioners.iter().filter(|provisioner| is_shown(&provisioner.subject)) {
        items.push(tree.provisioner_row(provisioner));
    }
    let pooled = deployments
        .iter()
        .flat_map(DeploymentView::machines)
        .chain(provisioners.iter().flat_map(ProvisionerView::machines));
    let pooled: HashSet<&Subject> = pooled.map(|machine| &machine.subject).collect();
    let standalone = machines.iter().filter(|machine| is_shown(&machine.subject) && !pooled.contains(&machine.subject));
    for machine in standalone.sorted_by_key(|machine| &machine.subject) {
        items.push(tree.machine_row(machine));
    }
    items.sort_by_key(|row| !row.has_problem);

    let mut shown = HashSet::new();
    for row in &items {
        row.collect_machines(&mut shown);
    }
    let unbound = inspector.scheduling.target.pods.find(&Lookup::Unbound);
    Status {
        problems: tree.problems,
        kept: kept(machines.iter().filter(|machine| shown.contains(&machine.subject))),
        machines: shown.len(),
        pending_pods: unbound.iter().filter(|pod| pod.is_unschedulable()).count(),
        price: items.iter().map(|row| row.price).sum(),
        items,
        buffers,
    }
}

/// Says for each pool that `is_shown` how many pending pods its quotas leave without a machine.
async fn pods_beyond_quotas(inspector: &Inspector, is_shown: impl Fn(&Subject) -> bool) -> Vec<Detail> {
    // A preview of a large cluster takes seconds, so it is made only if it can find something.
    let has_quotas = inspector.known_types.published.iter().any(|each| !each.offered.quotas.is_empty());
    if !has_quotas || !inspector.scheduling.target.pods.any(&Lookup::Unbound) {
        return Vec::new();
    }
    let preview = Preview::of(inspector, Horizon::Now).await;
    let objections = preview.placements.values().flat_map(|placement| match placement {
        Placement::Refused(objections) => &objections[..],
        _ => &[],
    });
    let by_quota = objections.filter(|(_, why)| why.reason == Reason::Quota);
    let of_pools =
        by_quota.filter_map(|(pool, why)| Some((pool.as_ref().filter(|pool| is_shown(pool))?, &why.message)));
    let describe = |(pods, (pool, why))| {
        let who = if pods == 1 { "1 pending pod gets".into() } else { format!("{pods} pending pods get") };
        Detail::new(Reason::Quota, format!("{who} no machine: {why}"), None).about(pool)
    };
    of_pools.sorted().dedup_with_count().map(describe).collect()
}

/// The machines that wait for a person come first.
fn kept<'a>(machines: impl Iterator<Item = &'a MachineView>) -> Vec<Detail> {
    let first_blocker = |machine: &'a MachineView| {
        Some((machine.blockers_of(Removal::Consolidation).into_iter().next()?, &machine.subject))
    };
    let kept = machines.filter(|machine| machine.is_in_service()).filter_map(first_blocker);
    let kept = kept.sorted_by_key(|(blocker, machine)| (blocker.ends_by_itself(), *machine));
    kept.map(|(blocker, machine)| Detail::kept_by(&blocker, None).about(machine)).collect()
}

/// Makes rows, and collects the problems of what they show.
struct Tree<'a> {
    inspector: &'a Inspector,
    prices: PriceList<'a>,
    problems: Vec<Detail>,
}

impl Tree<'_> {
    /// Returns whether there were any `problems`.
    fn report(&mut self, object: &Subject, problems: impl IntoIterator<Item = Detail>) -> bool {
        let before = self.problems.len();
        self.problems.extend(problems.into_iter().map(|problem| problem.about(object)));
        self.problems.len() > before
    }

    fn deployment_row(&mut self, deployment: &DeploymentView, groups: &GroupViews) -> Row {
        let subject = &deployment.subject;
        let has_problem = self.report(subject, details::of_deployment(deployment, groups));
        let mut sets = Vec::new();
        for (index, set) in deployment.sets.iter().rev().enumerate() {
            let is_about_to_grow = index == 0 && deployment.has_current && deployment.replicas > 0;
            if set.replicas > 0 || !set.machines.is_empty() || is_about_to_grow {
                sets.push(self.set_row(set));
            }
        }
        let progress =
            Progress { done: deployment.current().map_or(0, SetPart::available), wanted: deployment.replicas };
        let mut row = Row::parent(subject, deployment.deployment.created, progress, sets);
        row.has_problem |= has_problem;
        if let Some(sizes) = groups.sizes.get(subject) {
            row.notes.push(format!("{}..{}", sizes.min, sizes.max));
        }
        if deployment.paused {
            row.notes.push("paused".into());
        }
        row
    }

    fn set_row(&mut self, set: &SetPart) -> Row {
        let machines = set.machines.iter().map(|(machine, _)| self.machine_row(machine)).collect();
        let mut row =
            Row::parent(&set.subject, set.created, Progress { done: set.available(), wanted: set.replicas }, machines);
        row.notes.push(format!("rev {}", set.revision));
        if set.predates.is_some() {
            row.notes.push("old class".into());
        } else if set.is_restarted {
            row.notes.push("restarting".into());
        }
        row
    }

    fn provisioner_row(&mut self, provisioner: &ProvisionerView) -> Row {
        let ProvisionerView { subject, machines, limits, usage, .. } = provisioner;
        let has_problem = self.report(subject, details::of_provisioner(provisioner));
        let mut rows = Vec::new();
        for (machine, has_drifted) in machines {
            let mut row = self.machine_row(machine);
            if *has_drifted {
                row.notes.push("drifted".into());
            }
            rows.push(row);
        }
        let progress = Progress {
            done: count(machines.iter().filter(|(machine, has_drifted)| machine.is_in_service() && !has_drifted)),
            wanted: provisioner.replicas.unwrap_or(count(provisioner.machines().filter(|machine| !machine.deleted))),
        };
        let mut row = Row::parent(subject, provisioner.provisioner.created, progress, rows);
        row.has_problem |= has_problem;
        if let Some((name, limit)) = limits.iter().next() {
            row.notes.push(format!(
                "{name} {}/{}",
                format_quantity(name, usage.get(name)),
                format_quantity(name, limit)
            ));
        }
        if provisioner.paused {
            row.notes.push("paused".into());
        }
        row
    }

    fn machine_row(&mut self, machine: &MachineView) -> Row {
        let needs_attention = machine.may_need_attention() || (machine.is_draining() && !machine.blockers().is_empty());
        let has_problem =
            needs_attention && self.report(&machine.subject, details::of_machine(machine).into_iter().take(1));
        let target = &self.inspector.scheduling.target;
        let pods = machine.node.as_ref().map(|node| target.pods_on(node)).unwrap_or_default();
        let usage = |resource| Usage {
            requested: pods
                .iter()
                .filter(|pod| !pod.is_finished())
                .map(|pod| i128::from(pod.needs.requests.get(resource)))
                .sum(),
            allocatable: machine.node.as_ref().map_or(0, |node| node.allocatable.get(resource).into()),
        };
        // A machine without a VM costs nothing yet.
        let price = if machine.stage == Stage::Creating { Price::default() } else { self.prices.of(machine) };
        let mut row = Row::new(&machine.subject, machine.created, usage(CPU), usage(MEMORY), price);
        row.phase = Some(machine.phase.clone());
        row.has_problem = has_problem;
        if !machine.shape.instance_type.is_empty() {
            row.notes.push(machine.shape.instance_type.clone());
        }
        row
    }
}
