//! How Cluster API's sets and machines look to the rollout engine.

use std::sync::Arc;
use std::time::Duration;

use engine::rollout::ReplicaState;
use engine::rollout::set::Member;
use jiff::Timestamp;
use machinist::api::cluster_api::{DeletePolicy, Machine, MachineDeployment, MachineSet, names};
use machinist::api::labels::Selector;
use machinist::cluster::Stored;

use super::Management;
use super::machine::conditions::OWNER_REMEDIATED;
use crate::controllers::family::ownership::Parent;
use crate::controllers::family::revisions::Keys;
use crate::controllers::machine::MachineKind;
use crate::controllers::{Occupancy, family};

pub type Survey = family::Survey<MachineSet, Machine>;
pub type Family = family::Family<MachineSet, Machine>;

const KEYS: Keys = Keys {
    revision: names::REVISION,
    history: names::REVISION_HISTORY,
    desired: names::DESIRED_REPLICAS,
    max: names::MAX_REPLICAS,
};

impl Parent for MachineSet {
    const FINALIZER: &'static str = names::SET_FINALIZER;
    const KEYS: Keys = KEYS;
    const RELEASES: bool = false;

    fn selector(spec: &Self::Spec) -> &Selector {
        &spec.selector
    }

    fn replicas(spec: &Self::Spec) -> Option<u32> {
        spec.replicas
    }
}

impl Parent for MachineDeployment {
    const FINALIZER: &'static str = names::DEPLOYMENT_FINALIZER;
    const KEYS: Keys = KEYS;
    const RELEASES: bool = false;

    fn selector(spec: &Self::Spec) -> &Selector {
        &spec.selector
    }

    fn replicas(spec: &Self::Spec) -> Option<u32> {
        spec.replicas
    }
}

pub fn is_chosen(machine: &Stored<Machine>) -> bool {
    !machine.deleted && machine.annotation(names::DELETE_MACHINE).is_some()
}

impl Management {
    pub(super) fn occupancy(&self, machine: &Stored<Machine>) -> Option<Occupancy> {
        Occupancy::of(machine, &self.reach_of_machine(machine), self.families.consent(machine))
    }

    pub(super) fn survey(&self, set: &Arc<Stored<MachineSet>>, now: Timestamp) -> Survey {
        let spec = set.spec.as_ref().ok();
        let min_ready = Duration::from_secs(spec.and_then(|spec| spec.min_ready_seconds).unwrap_or(0).into());
        let judge = |machine: &Stored<Machine>| {
            let (state, changes_at) = match &machine.status {
                _ if machine.deleted || set.deleted => (ReplicaState::Going, None),
                _ if machine.spec.is_err() => (ReplicaState::Unreadable, None),
                status if status.conditions.is(OWNER_REMEDIATED, "False") => (ReplicaState::Failed, None),
                status if status.has_failed() => (ReplicaState::Erroring, None),
                _ => {
                    let (record, reach) = (Machine::record(machine), self.reach_of_machine(machine));
                    ReplicaState::of(
                        record.progress,
                        record.failing,
                        reach.view(reach.node(&record).as_deref()),
                        min_ready,
                        now,
                    )
                }
            };
            let order = match spec.and_then(|spec| spec.delete_policy).unwrap_or_default() {
                DeletePolicy::Random => 0,
                DeletePolicy::Newest => -machine.created.as_second(),
                DeletePolicy::Oldest => machine.created.as_second(),
            };
            let (priority, chosen) = ((!is_chosen(machine)).into(), is_chosen(machine).into());
            (Member { priority, chosen, order, ..Member::of(state) }, changes_at)
        };
        let machines = self.families.machines.find(&set.children());
        let occupancy = &|machine: &_| self.occupancy(machine);
        let mut survey = Survey::of(set.clone(), machines, judge, occupancy)
            .without_stuck_drains(self.families.deployment_of(set).as_deref(), occupancy);
        // Its own loop has yet to fill them in, and none is not zero.
        if spec.is_some_and(|spec| spec.replicas.is_none()) && !set.deleted {
            survey.view.replicas = survey.view.counts.staying();
        }
        survey
    }
}
