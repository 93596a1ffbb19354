use std::sync::Arc;

use engine::Reason;
use engine::disrupt::DisruptionReason;
use engine::schedule::Resources;
use jiff::Timestamp;
use machinist::api::names::PAUSED;
use machinist::cloud::catalogue::NotReady;

use super::MachineView;
use crate::fleet::ServedApi;
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioner, ReadyProvisioner, budgeted_machines, usage};
use crate::inspect::subject::{Kind, Subject};
use crate::loops::scale_down::provisioners::drift_of;

pub struct ProvisionerView {
    pub subject: Subject,
    pub provisioner: Arc<dyn Provisioner>,
    /// Why the Provisioner launches nothing, or not all that it should, and since when.
    pub problems: Vec<(String, Option<Timestamp>)>,
    /// Why nothing can be worked out for it, such as a class that is invalid or has no known instance types.
    pub unusable: Option<String>,
    lacks_types: bool,
    /// Says which quota leaves it no room for another machine.
    pub quota_obstacle: Option<String>,

    pub paused: bool,
    /// The size of a static pool.
    pub replicas: Option<u32>,
    /// How many of its machines may go at once for drift.
    pub budget: usize,
    pub limits: Resources,
    pub usage: Resources,
    /// Its machines, the oldest first, each with whether it has drifted.
    pub machines: Vec<(MachineView, bool)>,
}

impl ProvisionerView {
    pub fn of(api: &Arc<ServedApi>, provisioner: Arc<dyn Provisioner>, now: Timestamp) -> Self {
        let mut machines = api.machines_of_provisioner(provisioner.key());
        machines.sort_by_key(|machine| (machine.created, machine.key().clone()));
        let observed = ReadyProvisioner::observe(api, &provisioner, now);
        let quota_obstacle = observed.as_ref().ok().and_then(ReadyProvisioner::quota_obstacle);
        let not_ready = observed.err();
        let lacks_types = matches!(not_ready, Some(NotReady::NoInstanceTypes(_)));
        // A Provisioner that has given way to a NodePool is as it should be.
        let unusable = not_ready.and_then(|not_ready| {
            not_ready
                .trouble()
                .filter(|trouble| trouble.reason != Reason::Superseded)
                .map(|trouble| trouble.message.clone())
        });
        let spec = provisioner.spec().ok();
        let budget = provisioner.budget();
        let mut problems = provisioner.status().problems;
        if problems.is_empty()
            && let Some(why) = &unusable
        {
            problems.push((why.clone(), None));
        }
        if let Err(invalid) = &budget {
            problems.push((invalid.to_string(), None));
        }
        let view = |machine: &Arc<dyn Machine>| {
            (MachineView::of(api, &**machine), drift_of(api, &*provisioner, &**machine).is_some())
        };
        Self {
            subject: Subject::new(Kind::Provisioner, api.api, provisioner.key()),
            problems,
            unusable,
            lacks_types,
            quota_obstacle,
            paused: provisioner.is_marked(PAUSED),
            budget: budget.map_or(0, |budget| {
                budget.allows(DisruptionReason::Drifted, budgeted_machines(api, provisioner.key()).len(), 0, now)
            }),
            replicas: spec.as_ref().and_then(|spec| provisioner.scheduled_replicas(spec, now).unwrap_or(spec.replicas)),
            limits: spec.and_then(|spec| spec.limits).unwrap_or_default(),
            usage: usage(&machines),
            machines: machines.iter().map(view).collect(),
            provisioner,
        }
    }

    /// Says why it cannot launch. A command that merely lacks the instance types is no such cause.
    pub fn broken_by(&self) -> Option<&str> {
        self.unusable.as_deref().filter(|_| !self.lacks_types)
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineView> + Clone {
        self.machines.iter().map(|(machine, _)| machine)
    }

    pub fn drifted(&self) -> impl Iterator<Item = &MachineView> + Clone {
        self.machines.iter().filter(|(_, has_drifted)| *has_drifted).map(|(machine, _)| machine)
    }
}
