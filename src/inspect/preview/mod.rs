//! What the scale-up and scale-down loops would do now. Their own decide steps run, and the results are put into words.

mod groups;
mod provisioners;

use std::collections::HashMap;
use std::sync::Arc;

use engine::{Explanation, Reason};
use jiff::Timestamp;

use machinist::cluster::kinds::Pod;

pub use self::groups::GroupViews;
use super::price::Shape;
use super::{Inspector, Kind, Subject};
use crate::fleet::pool::Provisioners;
use crate::fleet::snapshot::Host;
use crate::loops::scale_up::{Declined, GroupPlanner, HeadroomPlan};

/// How a preview treats the Provisioners' disruption budgets.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Horizon {
    /// The budgets hold as they do at this moment.
    Now,
    /// A budget lets every machine go in the end, unless it lets none go.
    Eventually,
}

#[derive(Default)]
pub struct Preview {
    /// What becomes of each pending pod, by its uid.
    pub placements: HashMap<Arc<str>, Placement>,
    /// Each node group that would grow, with its new size and the cause.
    pub increases: HashMap<Subject, (u32, &'static str)>,
    pub launches: Vec<Launches>,
    /// How many machines each static pool would still lack.
    pub shortfalls: HashMap<Subject, usize>,
    /// Why each machine stays, and since when. A machine that would go has [`Reason::Goes`].
    pub stays: HashMap<Subject, (Explanation, Option<Timestamp>)>,
}

#[derive(Clone, Debug)]
pub enum Placement {
    /// The pod has room on a host that is up or is on its way. A host that is yet to be created has neither field.
    Existing { node: Option<String>, machine: Option<Subject> },
    /// The pool would add a node for the pod.
    New { pool: Subject, node: String },
    /// The pod gets no node. Each entry is one pool's objection, or one that holds for all pools.
    Refused(Vec<(Option<Subject>, Explanation)>),
}

impl Placement {
    fn on(host: &Host) -> Self {
        Self::Existing {
            node: host.node.as_ref().map(|node| node.name().into()),
            machine: host.machine.as_ref().map(|(api, machine)| Subject::new(Kind::Machine, *api, machine.key())),
        }
    }

    fn refused(reason: Reason, message: impl Into<String>) -> Self {
        Self::Refused(vec![(None, Explanation::new(reason, message))])
    }
}

/// The machines that Provisioners would add for one cause, and those that would go for them.
pub struct Launches {
    pub cause: String,
    /// Each new machine, with its Provisioner.
    pub new: Vec<(Subject, Shape)>,
    pub old: Vec<Subject>,
}

const HEADROOM: &str = "the headroom of CapacityBuffers";

/// What the pools would add for the headroom.
#[derive(Default)]
pub struct ForHeadroom {
    /// Each node group that would grow, with its size before, and by how much.
    increases: Vec<(Subject, u32, u32)>,
    new: Vec<(Subject, Shape)>,
}

/// Plans the headroom, which the inspector's buffers then have.
pub async fn headroom(inspector: &Inspector, now: Timestamp) -> ForHeadroom {
    let Inspector { fleet, scheduling, .. } = inspector;
    if !scheduling.buffers.exist() {
        return ForHeadroom::default();
    }
    let mut groups = None;
    if let Some(autoscaler) = &fleet.autoscaler {
        let planner = GroupPlanner::new(fleet, autoscaler);
        let inputs = groups::observe(fleet, autoscaler, &planner, &mut Preview::default(), now).await;
        groups = Some((planner, inputs));
    }
    let groups = groups.as_ref().map(|(planner, inputs)| (planner, inputs));
    let provisioners =
        if inspector.serves_provisioners() { Provisioners::observe(fleet, now) } else { Provisioners::default() };
    let plan = HeadroomPlan::decide(fleet, scheduling, groups, &provisioners, now);
    let grown = |&(index, increase): &(usize, u32)| {
        let group = &groups?.1.groups.groups[index];
        Some((groups::subject(group), group.target, increase))
    };
    ForHeadroom {
        increases: plan.increases.iter().filter_map(grown).collect(),
        new: provisioners::new_machines(&provisioners, &plan.launches),
    }
}

impl Preview {
    /// Node groups come first, and Provisioners get the pods that those decline, as in the scale-up loop.
    pub async fn of(inspector: &Inspector, horizon: Horizon) -> Self {
        let Inspector { fleet, scheduling, .. } = inspector;
        let now = Timestamp::now();
        // What is unneeded depends on where the headroom is.
        let headroom = headroom(inspector, now).await;
        let mut preview = Self::default();
        let mut declined = Declined::All;
        if let Some(autoscaler) = &fleet.autoscaler {
            declined = groups::preview(fleet, autoscaler, &mut preview, now).await;
        }
        if inspector.serves_provisioners() {
            provisioners::preview(fleet, scheduling, &declined, horizon, &mut preview, now);
        }
        for (group, size, increase) in headroom.increases {
            let (size, cause) = preview.increases.entry(group).or_insert((size, HEADROOM));
            *size += increase;
            if *cause != HEADROOM {
                *cause = "its pods and the headroom";
            }
        }
        preview.launches.push(Launches { cause: HEADROOM.into(), new: headroom.new, old: Vec::new() });
        preview
    }

    pub fn stay_reason(&self, machine: &Subject) -> Option<Reason> {
        self.stays.get(machine).map(|(why, _)| why.reason)
    }

    /// Objections to a pod add up, until some pool has a place for it.
    fn place(&mut self, pod: &Pod, placement: Placement) {
        match (self.placements.get_mut(&pod.id.uid), placement) {
            (Some(Placement::Refused(earlier)), Placement::Refused(more)) => earlier.extend(more),
            (_, placement) => {
                self.placements.insert(pod.id.uid.clone(), placement);
            }
        }
    }
}
