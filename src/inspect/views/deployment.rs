use std::sync::Arc;
use std::time::Duration;

use engine::rollout::set::{self, Kept, Member};
use engine::rollout::sizes::Wait;
use engine::rollout::{Allowance, ReplicaState, Strategy, forecast};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::names::OTHER_CONTROLLER;
use machinist::cluster::Key;
use serde_json::Value;

use super::MachineView;
use crate::fleet::deployment::{Deployment, DeploymentStatus, Deployments, SetSnapshot};
use crate::fleet::machine::Machine;
use crate::fleet::{ServedApi, Suspension};
use crate::inspect::subject::{Kind, Subject};
use crate::loops::rollout::Rollout;

pub const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";

/// `machinist rollout restart` may ask for a time just ahead. One that is further ahead than this was scheduled.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(6);

/// A set, or one of the two parts of a set whose machines are being replaced within it.
#[derive(Clone)]
pub struct SetPart {
    pub subject: Subject,
    pub created: Timestamp,
    pub revision: u64,
    pub change_cause: Option<String>,
    pub replicas: u32,
    /// The template as its deployment would have it, without the labels that the manager adds.
    pub template: Value,
    pub machines: Vec<(MachineView, Member)>,
    /// The name of the edited class, if this is the part that predates the edit.
    pub predates: Option<String>,
    /// This is the part whose machines a user has asked to restart.
    pub is_restarted: bool,
}

impl SetPart {
    fn of(api: &ServedApi, caches: &Deployments, snapshot: &SetSnapshot) -> Self {
        let set = &snapshot.set;
        let with_blockers = |(machine, member): &(Arc<dyn Machine>, Member)| {
            let machine = MachineView::of(api, &**machine);
            let kept = Kept::by(&machine.blockers());
            (machine, Member { kept, ..*member })
        };
        Self {
            subject: Subject::new(Kind::Set, api.api, set.key()),
            created: set.created,
            revision: caches.revision_of(set),
            change_cause: set.annotation(CHANGE_CAUSE).map(Into::into),
            replicas: snapshot.view.replicas,
            template: set.template(),
            machines: snapshot.machines.iter().map(with_blockers).collect(),
            predates: None,
            is_restarted: false,
        }
    }

    pub fn members(&self) -> Vec<Member> {
        self.machines.iter().map(|(_, member)| *member).collect()
    }

    pub fn available(&self) -> u32 {
        engine::count(self.machines.iter().filter(|(_, member)| member.state == ReplicaState::Available))
    }
}

pub struct DeploymentView {
    pub subject: Subject,
    pub deployment: Arc<dyn Deployment>,
    pub status: DeploymentStatus,
    pub replicas: u32,
    pub strategy: Strategy,
    pub paused: bool,
    /// Why the manager leaves the deployment as it is.
    pub halt: Option<String>,
    /// Why no new machine can be made, as far as the cluster shows.
    pub obstacle: Option<String>,
    /// The template that the deployment is going to have, after any rollback that it asks for.
    pub template: Value,
    /// The old sets come first, oldest first. The last is the current one if the deployment `has_current`.
    pub sets: Vec<SetPart>,
    pub has_current: bool,
    /// How many machines predate an edit of their class, and stay.
    pub outdated_by_class: usize,
    /// How many machines are in sets that the selector no longer matches. They stay, without the deployment.
    pub released: usize,
    /// The deployment asks for a restart that is due within a moment.
    pub awaits_restart: bool,
}

impl DeploymentView {
    pub fn of(api: &ServedApi, caches: &Deployments, deployment: Arc<dyn Deployment>, now: Timestamp) -> Self {
        let rollout = Rollout::observe(api, caches, deployment.clone(), now);
        let spec = rollout.spec.as_ref();
        let replicas = if deployment.deleted && !deployment.is_protected() { 0 } else { rollout.replicas };
        let template = rollout.rollback_target.as_ref().map_or_else(|| deployment.template(), |set| set.template());
        // A deployment that cannot be read replaces no machine.
        let mut strategy = spec.map_or(Strategy::OnDelete, |spec| spec.strategy);

        let part = |snapshot| SetPart::of(api, caches, snapshot);
        let mut sets: Vec<SetPart> = rollout.sets.old.iter().map(part).collect();
        let mut outdated_by_class = 0;
        if let Some(split) = &rollout.split {
            let class = spec.and_then(|spec| spec.class.as_ref()).map(|class| class.name.to_string());
            sets.extend([
                SetPart {
                    predates: class.filter(|_| split.is_class_edit),
                    is_restarted: !split.is_class_edit,
                    ..part(&split.stale)
                },
                part(&split.fresh),
            ]);
            strategy = split.strategy(strategy, replicas);
        } else {
            sets.extend(rollout.sets.current.as_ref().map(part));
            outdated_by_class = rollout.class_edit.as_ref().map_or(0, |edit| edit.machines as usize);
        }
        let made_at = |set: &SetSnapshot| set.set.created.max(set.set.state().rollout_after.unwrap_or_default());
        let latest_restart = after(rollout.sets.all().map(made_at).fold(now, Ord::max), MAX_RESTART_DELAY);
        Self {
            subject: Subject::new(Kind::Deployment, api.api, deployment.key()),
            status: deployment.status(),
            replicas,
            strategy,
            paused: spec.is_some_and(|spec| spec.paused) && !deployment.deleted,
            halt: why_halted(&rollout),
            obstacle: deployment.validate_template(&template).err().map(|trouble| trouble.message),
            template,
            sets,
            has_current: rollout.sets.current.is_some(),
            outdated_by_class,
            released: rollout.released_machines,
            awaits_restart: spec
                .and_then(|spec| spec.rollout_after)
                .is_some_and(|time| now < time && time <= latest_restart),
            deployment,
        }
    }

    pub fn members(&self) -> impl Iterator<Item = &(MachineView, Member)> + Clone {
        self.sets.iter().flat_map(|set| &set.machines)
    }

    pub fn machines(&self) -> impl Iterator<Item = &MachineView> + Clone {
        self.members().map(|(machine, _)| machine)
    }

    pub fn current(&self) -> Option<&SetPart> {
        self.sets.last().filter(|_| self.has_current)
    }

    pub fn old_sets(&self) -> &[SetPart] {
        &self.sets[..self.sets.len() - usize::from(self.has_current)]
    }

    /// Returns the class that this `template` of the deployment makes machines of.
    pub fn class_of(&self, template: &Value) -> Option<Key> {
        self.deployment.read_template(template)?.class
    }

    /// Returns the machines that their sets would delete now, but for their local volumes.
    pub fn withheld(&self) -> Vec<&MachineView> {
        let mut withheld = Vec::new();
        for own in &self.sets {
            let plan = set::plan(own.replicas, &own.members(), Allowance::UNBOUNDED);
            withheld.extend(plan.withheld.into_iter().map(|index| &own.machines[index].0));
        }
        withheld
    }

    /// Returns what the rollout is waiting for now.
    pub fn wait(&self) -> Option<Wait> {
        self.forecast_input().sizes().wait
    }

    /// Returns the deployment for the engine to play its rollout to the end.
    pub fn forecast_input(&self) -> forecast::Pool<'_> {
        let Self { replicas, strategy, paused, has_current, .. } = *self;
        let sets =
            self.sets.iter().map(|set| forecast::Set { replicas: set.replicas, members: set.members() }).collect();
        forecast::Pool { replicas, strategy, paused, obstacle: self.obstacle.as_deref(), sets, has_current }
    }
}

fn why_halted(Rollout { deployment, invalid, .. }: &Rollout) -> Option<String> {
    if let Some(invalid) = deployment.defaults_patch().err().or_else(|| invalid.clone()) {
        return Some(invalid.to_string());
    }
    let why = match deployment.suspension()? {
        Suspension::OtherController => deployment.annotation(OTHER_CONTROLLER).unwrap_or_default(),
        Suspension::Upstream => return None,
        Suspension::OtherManager | Suspension::HandedOver => "it is another manager's",
        Suspension::Paused => "it or its Cluster is paused; its condition Paused says why",
    };
    Some(why.into())
}
