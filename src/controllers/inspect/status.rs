//! The fleet as a tree.

use std::collections::HashSet;

use engine::count;
use engine::keep::Removal;
use engine::lifecycle::Stage;
use engine::rollout::ReplicaState;
use engine::schedule::resources::{CPU, MEMORY, spell};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Lookup;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::Inspector;
use super::explain::Reason;
use super::model::{Deployment, Machine, Price, Provisioner, Set, Subject};

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub problems: Vec<Reason>,
    /// For each machine in service that no loop may remove, the first thing that keeps it.
    pub kept: Vec<Reason>,
    /// Deployments, Provisioners, and the machines that have neither. Those with problems come first.
    pub items: Vec<Row>,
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
    /// A machine's.
    pub phase: Option<String>,
    /// Of a pool: the machines that are available and up to date, and those that it wants.
    pub progress: Option<Progress>,
    /// Such as its revision, its instance type or its sizes.
    pub notes: Vec<String>,
    /// What its Nodes' pods ask for, of what is allocatable.
    pub cpu_percent: Option<i64>,
    pub memory_percent: Option<i64>,
    pub price: Price,
    pub children: Vec<Row>,
    /// Asked for and allocatable, of those two.
    #[serde(skip)]
    amounts: [[i128; 2]; 2],
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Progress {
    pub done: u32,
    pub wanted: u32,
}

impl Row {
    fn new(object: &Subject, created: Timestamp, amounts: [[i128; 2]; 2], price: Price) -> Self {
        let [cpu_percent, memory_percent] =
            amounts.map(|[asked, whole]| (asked * 100 + whole / 2).checked_div(whole)?.try_into().ok());
        let (notes, children) = Default::default();
        Self {
            object: object.clone(),
            created,
            has_problem: false,
            phase: None,
            progress: None,
            notes,
            cpu_percent,
            memory_percent,
            price,
            children,
            amounts,
        }
    }

    fn above(
        object: &Subject,
        created: Timestamp,
        mut children: Vec<Self>,
        [done, wanted]: [u32; 2],
        notes: Vec<String>,
    ) -> Self {
        children.sort_by_key(|child| !child.has_problem);
        let amounts =
            [0, 1].map(|resource| [0, 1].map(|part| children.iter().map(|child| child.amounts[resource][part]).sum()));
        let (progress, has_problem) = (Some(Progress { done, wanted }), children.iter().any(|child| child.has_problem));
        Self { has_problem, progress, notes, ..Self::new(object, created, amounts, total(&children)) }.with(children)
    }

    fn with(self, children: Vec<Self>) -> Self {
        Self { children, ..self }
    }

    fn collect_objects<'a>(&'a self, objects: &mut HashSet<&'a Subject>) {
        objects.insert(&self.object);
        self.children.iter().for_each(|child| child.collect_objects(objects));
    }

    fn machines(&self) -> usize {
        usize::from(self.phase.is_some()) + self.children.iter().map(Self::machines).sum::<usize>()
    }
}

fn total(rows: &[Row]) -> Price {
    let micros = rows.iter().fold(0, |sum, row| row.price.micros.saturating_add(sum));
    Price { micros, unpriced_machines: rows.iter().map(|row| row.price.unpriced_machines).sum() }
}

impl Inspector {
    /// Of one deployment or Provisioner, or of all in the `namespace` and all that have none.
    pub fn status(&self, namespace: Option<&str>, only: Option<&Subject>) -> Status {
        self.assume_catalogues();
        let is_shown = |object: &Subject| {
            only.map_or(
                object.key.namespace.is_empty() || namespace.is_none_or(|given| *object.key.namespace == *given),
                |only| only == object,
            )
        };
        let (mut groups, complaints) =
            self.loops.autoscaler.as_ref().map(|autoscaler| autoscaler.standings()).unwrap_or_default();
        let mut problems = complaints
            .into_iter()
            .filter(|_| only.is_none())
            .map(|message| Reason::new("InvalidAnnotation", message, None))
            .collect_vec();
        let (deployments, provisioners, mut items) = (self.deployments(&|_| true), self.provisioners(), Vec::new());
        for deployment in deployments.iter().filter(|deployment| is_shown(&deployment.subject)) {
            let (group, mut own) = (groups.remove(&deployment.subject), Self::faults(deployment));
            let sizes = group.as_ref().map(|group| format!("{}..{}", group.sizes.min, group.sizes.max));
            own.extend(
                group.and_then(|group| group.backoff).map(|(message, since)| Reason::new("Backoff", message, since)),
            );
            let has_problem = !own.is_empty();
            problems.extend(own.into_iter().map(|problem| problem.about(&deployment.subject)));
            let row = self.deployment_row(deployment, sizes, &mut problems);
            items.push(Row { has_problem: has_problem || row.has_problem, ..row });
        }
        for provisioner in provisioners.iter().filter(|provisioner| is_shown(&provisioner.subject)) {
            problems.extend(
                provisioner
                    .problems
                    .iter()
                    .map(|(problem, since)| Reason::new("NotReady", problem, *since).about(&provisioner.subject)),
            );
            let row = self.provisioner_row(provisioner, &mut problems);
            items.push(Row { has_problem: !provisioner.problems.is_empty() || row.has_problem, ..row });
        }
        let pooled = deployments.iter().flat_map(Deployment::machines).map(|(machine, _)| &machine.subject);
        let pooled: HashSet<_> = pooled
            .chain(provisioners.iter().flat_map(|each| &each.machines).map(|(machine, _)| &machine.subject))
            .collect();
        let alone = self
            .machines()
            .into_iter()
            .filter(|machine| is_shown(&machine.subject) && !pooled.contains(&machine.subject));
        items.extend(
            alone
                .sorted_by(|one, other| one.subject.cmp(&other.subject))
                .map(|machine| self.machine_row(&machine, &mut problems)),
        );
        items.sort_by_key(|row| !row.has_problem);
        let pending_pods =
            self.scheduling.target.pods.find(&Lookup::Unbound).iter().filter(|pod| pod.is_unschedulable()).count();
        let (machines, kept) = (items.iter().map(Row::machines).sum(), self.kept(&items));
        Status { machines, pending_pods, price: total(&items), problems, kept, items }
    }

    fn kept(&self, items: &[Row]) -> Vec<Reason> {
        let mut shown = HashSet::new();
        for row in items {
            row.collect_objects(&mut shown);
        }
        let machines =
            self.machines().into_iter().filter(|machine| machine.is_in_service() && shown.contains(&machine.subject));
        let first = |machine: Machine| {
            let blocker = machine.occupancy?.blockers(Removal::Consolidation).into_iter().next()?;
            Some((blocker, machine.subject))
        };
        let kept =
            machines.filter_map(first).sorted_by_key(|(blocker, machine)| (blocker.ends_by_itself(), machine.clone()));
        kept.map(|(blocker, machine)| Reason::kept_by(&blocker, None).about(&machine)).collect()
    }

    fn deployment_row(&self, deployment: &Deployment, sizes: Option<String>, problems: &mut Vec<Reason>) -> Row {
        let available =
            |set: &Set| count(set.machines.iter().filter(|(_, member)| member.state == ReplicaState::Available));
        let is_shown = |(index, set): &(usize, &Set)| {
            set.replicas > 0
                || !set.machines.is_empty()
                || (*index == 0 && deployment.has_current && deployment.replicas > 0)
        };
        let set_row = |(_, set): (usize, &Set)| {
            let machines = set.machines.iter().map(|(machine, _)| self.machine_row(machine, problems)).collect();
            let notes = [Some(format!("rev {}", set.revision)), set.predates.as_ref().map(|_| "old class".into())];
            Row::above(
                &set.subject,
                set.created,
                machines,
                [available(set), set.replicas],
                notes.into_iter().flatten().collect(),
            )
        };
        let sets = deployment.sets.iter().rev().enumerate().filter(is_shown).map(set_row).collect();
        let notes = sizes.into_iter().chain(deployment.paused.then(|| "paused".into())).collect();
        Row::above(
            &deployment.subject,
            deployment.created,
            sets,
            [deployment.current().map_or(0, available), deployment.replicas],
            notes,
        )
    }

    fn provisioner_row(&self, provisioner: &Provisioner, problems: &mut Vec<Reason>) -> Row {
        let Provisioner { machines, limits, usage, .. } = provisioner;
        let row = |(machine, drift): &(Machine, Option<String>)| {
            let mut row = self.machine_row(machine, problems);
            row.notes.extend(drift.as_ref().map(|_| "drifted".into()));
            row
        };
        let done = count(machines.iter().filter(|(machine, drift)| machine.is_in_service() && drift.is_none()));
        let limit = limits
            .iter()
            .next()
            .map(|(name, most)| format!("{name} {}/{}", spell(name, usage.get(name)), spell(name, most)));
        let notes = limit.into_iter().chain(provisioner.paused.then(|| "paused".into())).collect();
        let wanted = count(machines.iter().filter(|(machine, _)| !machine.deleted));
        Row::above(&provisioner.subject, provisioner.created, machines.iter().map(row).collect(), [done, wanted], notes)
    }

    fn machine_row(&self, machine: &Machine, problems: &mut Vec<Reason>) -> Row {
        let is_blocked = machine.is_draining() && !machine.blockers().is_empty();
        let problem = machine.waits().into_iter().next().filter(|_| machine.is_troubled() || is_blocked);
        let has_problem = problem.is_some();
        problems.extend(problem.map(|problem| problem.about(&machine.subject)));
        let amounts = machine.node.as_ref().map_or([[0; 2]; 2], |node| {
            let pods = self.scheduling.target.pods_on(node);
            let asked = |name| {
                pods.iter().filter(|pod| !pod.is_finished()).map(|pod| i128::from(pod.needs.requests.get(name))).sum()
            };
            [CPU, MEMORY].map(|name| [asked(name), node.allocatable.get(name).into()])
        });
        let notes = Vec::from_iter(Some(machine.shape.instance_type.clone()).filter(|name| !name.is_empty()));
        // One without a VM costs nothing yet.
        let price = (machine.stage != Stage::Creating).then(|| self.price(machine)).into_iter().collect();
        Row {
            phase: Some(machine.phase.clone()),
            has_problem,
            notes,
            ..Row::new(&machine.subject, machine.created, amounts, price)
        }
    }
}
