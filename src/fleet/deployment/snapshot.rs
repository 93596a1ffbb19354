//! Sets and their machines at one moment, as the engine counts them.

use std::cmp::Reverse;
use std::sync::Arc;

use engine::keep::Removal;
use engine::lifecycle::Trouble;
use engine::rollout::replica::Replica;
use engine::rollout::set::{Kept, Member};
use engine::rollout::{ReplicaCounts, ReplicaState, SetView};
use engine::{Reason, count};
use jiff::Timestamp;
use machinist::api::Invalid;

use super::{Deployments, MachineSet};
use crate::fleet::machine::Machine;
use crate::fleet::{Occupancy, ServedApi};

#[derive(Clone)]
pub struct SetSnapshot {
    pub set: Arc<dyn MachineSet>,
    pub machines: Vec<(Arc<dyn Machine>, Member)>,
    pub view: SetView,
    /// When time alone will next change the state of a machine.
    pub requeue_at: Option<Timestamp>,
    /// The first connection to some machine's cluster is still being made, so that machine would count as not ready.
    pub is_connecting: bool,
    /// Why some machine's cluster cannot be reached.
    pub outage: Option<Trouble>,
}

impl SetSnapshot {
    /// Of what blocks a node's removal, this looks only at local volumes. Pods matter only to a set that shrinks.
    pub fn observe(api: &ServedApi, caches: &Deployments, set: &Arc<dyn MachineSet>, now: Timestamp) -> Self {
        let spec = set.spec();
        // A drain that waits for a person holds up its own rollout, and is set aside once another rollout begins.
        let deployment = caches.deployments.controller_of(set);
        let is_superseded = deployment
            .is_some_and(|deployment| caches.revision_of(&deployment).saturating_sub(caches.revision_of(set)) >= 2);
        let mut snapshot = Self {
            set: set.clone(),
            machines: Vec::new(),
            view: SetView::default(),
            requeue_at: None,
            is_connecting: false,
            outage: None,
        };
        for machine in caches.machines.find(&set.children()) {
            let connection = machine.connection();
            snapshot.is_connecting |= connection.is_connecting();
            if snapshot.outage.is_none() {
                snapshot.outage = connection.outage().cloned();
            }
            let observed = machine.observed();
            let node = connection.node(&observed);
            let mut facts = machine.replica_facts(node.as_deref());
            facts.is_selected_for_update &= spec.is_updated_in_place;
            let replica = Replica {
                facts,
                is_deleted: machine.deleted || set.deleted,
                is_unreadable: machine.invalid().is_some(),
                created: machine.created,
                progress: observed.progress,
                node: connection.node_view(node.as_deref()),
            };
            let (mut member, changes_at) = replica.member(spec.delete_policy, spec.min_ready, now);
            snapshot.requeue_at = snapshot.requeue_at.into_iter().chain(changes_at).min();

            let occupancy = || Occupancy::of(&*machine, &connection, api.pool_consent(&*machine));
            let waits_for_person = || {
                let blockers = occupancy().map(|occupancy| occupancy.blockers(Removal::Replacement));
                blockers.iter().flatten().any(|blocker| !blocker.ends_by_itself())
            };
            if machine.deleted && (observed.is_held_for(Reason::LocalVolume) || (is_superseded && waits_for_person())) {
                member.state = ReplicaState::SetAside;
            }
            let has_pins = machine.state().volume_pins.is_some();
            let may_have_volumes = has_pins || connection.target().is_some_and(|target| target.has_local_volumes());
            let kept = match may_have_volumes.then(occupancy).flatten() {
                Some(occupancy) => Kept::by(occupancy.blocking_volume(Removal::Replacement).as_slice()),
                // The machine's cluster cannot be seen, so what was last known of it stands.
                None if has_pins => Kept::ByLocalVolume,
                None => Kept::No,
            };
            snapshot.machines.push((machine, member.kept(kept)));
        }
        let counts: ReplicaCounts = snapshot.members().into_iter().collect();
        let replicas = match set.replicas() {
            _ if set.deleted || set.invalid().is_some() => 0,
            Some(replicas) => replicas,
            // The set's own reconcile has yet to fill the count in, and none is not zero.
            None => counts.staying(),
        };
        Self { view: SetView { replicas, counts }, ..snapshot }
    }

    /// Returns a part of the set that has only these `machines`, and wants those of them that stay.
    pub fn part(&self, machines: Vec<(Arc<dyn Machine>, Member)>) -> Self {
        let counts: ReplicaCounts = machines.iter().map(|(_, member)| *member).collect();
        let view = SetView { replicas: counts.staying(), counts };
        Self { set: self.set.clone(), machines, view, outage: self.outage.clone(), ..*self }
    }

    /// Completes what blocks each machine's removal, which takes a look at every pod.
    pub fn consider_pods(&mut self, api: &ServedApi) {
        for (machine, member) in &mut self.machines {
            if let Some(occupancy) = api.occupancy(&**machine) {
                member.kept = Kept::by(&occupancy.blockers(Removal::Replacement));
            }
        }
        self.view.counts = self.members().into_iter().collect();
    }

    pub fn members(&self) -> Vec<Member> {
        self.machines.iter().map(|(_, member)| *member).collect()
    }

    /// Returns the machines that a plan names by these `indexes`.
    pub fn machines_at(&self, indexes: &[usize]) -> impl Iterator<Item = Arc<dyn Machine>> {
        indexes.iter().map(|&index| self.machines[index].0.clone())
    }

    /// Returns how many machines have all labels of the set's template.
    pub fn fully_labelled(&self) -> u32 {
        let Some(labels) = self.set.spec().template_labels else { return self.view.counts.total };
        let has_all = |machine: &dyn Machine| labels.iter().all(|(key, value)| machine.labels.get(key) == Some(value));
        count(self.machines.iter().filter(|(machine, _)| has_all(&**machine)))
    }

    fn has_marked_machine(&self) -> bool {
        self.machines.iter().any(|(machine, _)| machine.is_marked_for_deletion())
    }
}

/// A deployment's sets.
#[derive(Clone)]
pub struct DeploymentSets {
    /// The current set is found by its template, since hashes and names differ between releases and controllers.
    pub current: Option<SetSnapshot>,
    /// The old sets are in the order in which they shrink, which is mostly that of their revisions.
    pub old: Vec<SetSnapshot>,
}

impl DeploymentSets {
    /// Of the `sets` that have the template with this `identity`, and were made since it was `restarted`, the current
    /// one has the highest precedence, and among equals is the oldest.
    pub fn observe(
        api: &ServedApi,
        caches: &Deployments,
        mut sets: Vec<Arc<dyn MachineSet>>,
        identity: Option<&str>,
        restarted: Option<Timestamp>,
        now: Timestamp,
    ) -> Self {
        sets.sort_by_key(|set| set.created);
        let may_be_current = |set: &dyn MachineSet| {
            // The API server's clock may be behind ours, so a set also records the restart that it was made for.
            let made = Some(set.created).max(set.state().rollout_after);
            !set.deleted && made >= restarted && identity.is_some() && set.template_identity().as_deref() == identity
        };
        let candidates = sets.iter().enumerate().filter(|(_, set)| may_be_current(&***set));
        let current = candidates.min_by_key(|(_, set)| Reverse(set.spec().precedence)).map(|(index, _)| index);
        let current = current.map(|index| SetSnapshot::observe(api, caches, &sets.remove(index), now));

        sets.sort_by_key(|set| caches.revision_of(set));
        let mut old: Vec<SetSnapshot> = sets.iter().map(|set| SetSnapshot::observe(api, caches, set, now)).collect();
        if old.iter().filter(|old| old.view.replicas > 0).count() > 1 {
            old.sort_by_key(|old| !old.has_marked_machine());
        }
        // Where several old sets could shrink, their pods decide which does so first.
        if old.iter().filter(|old| old.view.counts.available > 0).count() > 1 {
            for old in &mut old {
                old.consider_pods(api);
            }
        }
        Self { current, old }
    }

    pub fn all(&self) -> impl Iterator<Item = &SetSnapshot> + Clone {
        self.current.iter().chain(&self.old)
    }

    pub fn old_views(&self) -> Vec<SetView> {
        self.old.iter().map(|old| old.view).collect()
    }

    pub fn sum(&self, count: impl Fn(&SetView) -> u32) -> u32 {
        self.all().map(|set| count(&set.view)).fold(0, u32::saturating_add)
    }

    /// An unreadable set with machines may be the current one, so anything done without it could double them.
    pub fn ensure_readable(&self) -> Result<(), Invalid> {
        for SetSnapshot { set, .. } in self.all().filter(|set| set.view.counts.total > 0) {
            if let Some(invalid) = set.invalid() {
                return Err(Invalid::new(format!("MachineSet {}", set.name()), invalid.to_string()));
            }
        }
        Ok(())
    }
}
