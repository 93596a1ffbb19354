//! The protocol with a node's agent, which updates the node in place.

use std::sync::Arc;

use engine::lifecycle::node::Taint;
use engine::lifecycle::update::{self, Step, Update};
use engine::lifecycle::{self, Note, Stage, UnhealthyReason};
use jiff::Timestamp;
use machinist::api::GoDuration;
use machinist::api::gardener::{Machine, MachineSet, Phase, names};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Stored};

use crate::controllers::machine::{Condition, Flow, Pass, Wishes};

const CANDIDATE: &str = "CandidateForUpdate";
const SELECTED: &str = "SelectedForUpdate";
const SUCCESSFUL: &str = "UpdateSuccessful";
const FAILED: &str = "UpdateFailed";

/// The condition goes after the label, in a write of its own.
fn is_announced(node: &Node) -> bool {
    node.has_label(names::CANDIDATE_FOR_UPDATE)
        || matches!(node.reason_of(names::IN_PLACE_UPDATE), Some(CANDIDATE | SELECTED))
}

fn read(node: &Node) -> Update {
    let why = || node.annotation(names::UPDATE_FAILED_REASON).unwrap_or("the node's agent gave no reason");
    Update {
        closed: node.reason_of(names::IN_PLACE_UPDATE) == Some(SELECTED),
        announced: is_announced(node),
        selected: node.has_label(names::SELECTED_FOR_UPDATE),
        result: match node.label(names::UPDATE_RESULT) {
            Some(names::UPDATE_SUCCESSFUL) => Some(Ok(())),
            Some(names::UPDATE_FAILED) => Some(Err(why().chars().take(1024).collect())),
            _ => None,
        },
        ..Update::default()
    }
}

/// A machine that has been given up for a failed update is not well again just because its Node is Ready.
pub fn unhealthy_reason(machine: &Stored<Machine>, node: &Node) -> Option<UnhealthyReason> {
    let phase = machine.status.phase();
    let failed = *phase == Phase::InPlaceUpdateFailed
        || (*phase == Phase::Failed && node.reason_of(names::IN_PLACE_UPDATE) == Some(FAILED));
    let update = failed.then(|| read(node))?;
    (update.selected && update.result != Some(Ok(()))).then(|| update.failure())
}

fn condition(reason: &'static str, message: &str) -> Condition {
    Condition { kind: names::IN_PLACE_UPDATE, status: true, reason, message: message.into() }
}

impl Pass<'_, Machine> {
    pub(super) async fn follow_update(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        let (role, stage) = (self.role(), self.progress().stage);
        if stage == Stage::Running && !self.node().is_some_and(|(_, node)| node.has_label(names::SELECTED_FOR_UPDATE)) {
            self.annotate(names::UPDATING_TO, None).await?;
        }
        let announced = self.node().is_some_and(|(_, node)| is_announced(&node));
        if !role.candidate && !announced && matches!(stage, Stage::Creating | Stage::Joining | Stage::Running) {
            return Ok(Flow::Common);
        }
        let given = self.machine.spec.as_ref().ok().and_then(|spec| spec.in_place_update_timeout.as_ref());
        let mut update = Update {
            candidate: role.candidate,
            arrived: self.has_arrived(),
            timeout: GoDuration::unless_zero(given).unwrap_or(self.context.defaults.update_timeout),
            ..self.node().map(|(_, node)| read(&node)).unwrap_or_default()
        };
        update.announced &= !wishes.node.labels.contains_key(names::CANDIDATE_FOR_UPDATE);

        let step = update::next(&self.view(wishes), &update, Timestamp::now());
        if matches!(step, None | Some(Step::Common(lifecycle::Step::Wait(..)))) {
            self.tend_node(wishes).await?;
            self.announce(&update).await?;
        }
        match step {
            None => Ok(Flow::Common),
            Some(Step::Common(step)) => self.take(step, wishes).await,
            Some(Step::Drain { vm_is_down }) => self.vacate(wishes, vm_is_down).await,
            Some(Step::Reopen) => self.reopen(wishes, &update).await.map(|()| Flow::Again),
        }
    }

    /// Where machine-controller-manager began the update, there is no record of its set.
    fn has_arrived(&self) -> bool {
        let (own, newest) = (self.machine.parent::<MachineSet>(), self.parent.safeguard.newest_set(&self.machine));
        let goal = |newest: Arc<Stored<MachineSet>>| {
            self.machine.annotation(names::UPDATING_TO).map_or(newest.key().clone(), |set| newest.key().sibling(set))
        };
        newest.map(goal).is_none_or(|goal| Some(goal) == own)
    }

    /// Tells the agent where things stand.
    async fn announce(&self, update: &Update) -> Result<(), Error> {
        let condition = match self.progress().stage {
            Stage::Updating => condition(names::READY_FOR_UPDATE, "Node is ready for in-place update"),
            Stage::Updated => condition(SUCCESSFUL, "Node in-place update successful"),
            Stage::UpdateFailed => condition(FAILED, &format!("Node is unhealthy: {}", update.failure())),
            Stage::Running if update.candidate => condition(CANDIDATE, "Node is a candidate for in-place update"),
            _ => return Ok(()),
        };
        self.set_condition(condition).await
    }

    pub(super) fn forces_drain(&self) -> bool {
        self.machine.labels.get(names::FORCE_DRAIN).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    async fn vacate(&mut self, wishes: &Wishes, vm_is_down: bool) -> Result<Flow, Error> {
        self.cordon(|_| Some(condition(SELECTED, "Node is selected for in-place update"))).await?;
        let emptying = self.drain(&self.terms(wishes, self.forces_drain(), vm_is_down)).await?;
        if let Some(next) = self.report_drain(emptying).await? {
            return Ok(Flow::Until(next));
        }
        // The template may change again while the agent works.
        let goal = self.parent.safeguard.newest_set(&self.machine);
        self.annotate(names::UPDATING_TO, goal.as_ref().map(|set| set.name())).await?;
        self.set_condition(condition("DrainSuccessful", "Node draining successful")).await?;
        self.enter(wishes, Stage::Updating, &Note::Updating).await.map(|()| Flow::Again)
    }

    async fn reopen(&mut self, wishes: &Wishes, update: &Update) -> Result<(), Error> {
        let (stage, updated) = (self.progress().stage, update.result == Some(Ok(())));
        self.change_node(|before| {
            let mut node = before.clone();
            for label in [names::CANDIDATE_FOR_UPDATE, names::SELECTED_FOR_UPDATE, names::UPDATE_RESULT] {
                node.labels.remove(label);
            }
            node.annotations.remove(names::UPDATE_FAILED_REASON);
            node.unschedulable &=
                wishes.node.unschedulable || (stage == Stage::Running && !update.selected && !update.closed);
            // Gardener lifts it once the node's critical pods are back.
            let waiting = Taint::new(names::CRITICAL_COMPONENTS_NOT_READY, "", "NoSchedule");
            if updated && !node.taints.iter().any(|taint| taint.same_slot(&waiting)) {
                node.taints.push(waiting);
            }
            node
        })
        .await?;
        if updated {
            self.set_condition(condition(SUCCESSFUL, "Node in-place update successful")).await?;
        } else if stage != Stage::Updated {
            self.remove_condition(names::IN_PLACE_UPDATE).await?;
        }
        if stage != Stage::Running {
            self.enter(wishes, Stage::Running, &Note::Rejoined).await?;
        }
        Ok(())
    }
}
