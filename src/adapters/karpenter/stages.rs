//! How a Machine or a NodeClaim stores its life. A condition of ours holds its stage, and upstream's follow that.

use engine::Reason;
use engine::lifecycle::{Note, Progress, Stage};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::{Condition, Conditions, HELD, READY, truncated};
use machinist::api::karpenter::{Requests, Taint, names};
use machinist::api::labels::UNINITIALIZED;
use machinist::api::state::Launch;
use machinist::api::{Quantities, names as own, quantities};
use machinist::cluster::Meta;
use machinist::cluster::kinds::Node;

use crate::fleet::machine::{Hold, ObservedMachine};

pub const STAGE: &str = "Stage";

/// The name of each stage is stored as the reason of the `Stage` condition.
const STAGES: [(Stage, &str); 7] = [
    (Stage::Creating, "Creating"),
    (Stage::Joining, "Joining"),
    (Stage::Running, "Running"),
    (Stage::Unhealthy, "Unhealthy"),
    (Stage::Failed, "Failed"),
    (Stage::Draining, "Draining"),
    (Stage::Deleting, "Deleting"),
];
const MAX_LAUNCH_MESSAGE: usize = 300;

/// The reason and the message of a condition that is not True yet.
pub type Unmet = (&'static str, String);

/// How one API spells a machine's way to being Ready.
pub struct Milestones {
    /// The types of the conditions for being launched, registered and initialized.
    pub types: [&'static str; 3],
    /// The status of such a condition until it is True.
    pub pending: &'static str,
    /// Marks the `Stage` condition of a machine that needs a person.
    pub mark_failing: fn(&mut Condition),
    /// Returns the condition of this type once it is True.
    pub reached: fn(&str) -> Condition,
}

pub fn stage(conditions: &Conditions) -> Stage {
    let stored = conditions.reason(STAGE);
    STAGES.iter().find(|(_, name)| Some(*name) == stored).map(|(stage, _)| *stage).unwrap_or_default()
}

fn is_failing(conditions: &Conditions) -> bool {
    conditions.get(STAGE).is_some_and(|stage| stage.severity.is_some() || stage.status == "False")
}

/// Returns what a machine's Node still lacks to be initialized.
pub fn awaited_on(node: &Node, startup_taints: &[Taint], asked: Option<&Requests>) -> Option<Unmet> {
    let mut startup_taints = startup_taints.iter().map(Taint::read);
    let mut requests = asked.iter().flat_map(|asked| &asked.requests).filter(|(_, amount)| amount.millis() > 0);
    if node.has_label(names::INITIALIZED) {
        None
    } else if !node.is("Ready") {
        Some(("NodeNotReady", "The Node is not Ready".into()))
    } else if let Some(taint) =
        startup_taints.find(|startup| node.settings.taints.iter().any(|taint| taint.same_slot(startup)))
    {
        Some(("StartupTaintsExist", format!("The Node still has the startup taint {taint}")))
    } else if node.has_taint(UNINITIALIZED) {
        Some(("KnownEphemeralTaintsExist", format!("The Node still has the taint {UNINITIALIZED}")))
    } else {
        let (resource, _) = requests.find(|(resource, _)| node.allocatable.get(resource) == 0)?;
        Some(("ResourceNotRegistered", format!("The Node has no {resource} yet")))
    }
}

/// Returns the capacity and what is allocatable: the registered `node`'s, or else the estimate of the `launch`.
pub fn sizes(node: Option<&Node>, launch: Option<&Launch>) -> Option<(Quantities, Quantities)> {
    let measured = node.map(|node| (quantities(&node.capacity), quantities(&node.allocatable)));
    measured.or_else(|| launch.map(|launch| (launch.capacity.clone(), launch.allocatable.clone())))
}

/// What a machine has achieved by now.
pub struct Achieved<'a> {
    pub has_vm: bool,
    pub has_registered: bool,
    /// The registered Node, while it exists.
    pub node: Option<&'a Node>,
    pub awaited: Option<Unmet>,
}

impl Milestones {
    pub fn observe<'a>(
        &self,
        machine: &'a Meta,
        conditions: &'a Conditions,
        provider_id: Option<&'a str>,
        has_registered: bool,
    ) -> ObservedMachine<'a> {
        let stage = stage(conditions);
        let since = conditions.get(STAGE).and_then(Condition::since);
        let held = conditions.get(HELD);
        ObservedMachine {
            progress: Progress { stage, since, held_since: held.and_then(Condition::since) },
            leaving_since: since.filter(|_| !stage.is_in_service()),
            failing: is_failing(conditions),
            // A machine that has been in service can only have failed for its health.
            failed_health_check: conditions.is(self.initialized(), "True"),
            hold: held.map(|held| Hold::stored(held.reason_and_message())),
            provider_id,
            node_name: machine.annotation(own::NODE_NAME),
            last_node_name: machine.annotation(own::NODE_NAME),
            has_registered,
            driver_state: machine.annotation(own::DRIVER_STATE),
            ..ObservedMachine::default()
        }
    }

    pub fn initialized(&self) -> &'static str {
        self.types[2]
    }

    /// While a machine joins, what its Node lacks says more than its stage does.
    pub fn message<'a>(&self, conditions: &'a Conditions) -> Option<&'a str> {
        let is_joining = stage(conditions) == Stage::Joining && conditions.get(HELD).is_none();
        let condition = conditions.get(self.initialized()).filter(|_| is_joining).or(conditions.get(STAGE))?;
        Some(condition.reason_and_message().1)
    }

    /// Stores the `progress`, if there is any, and brings upstream's conditions up to date.
    pub fn report(&self, conditions: &mut Conditions, progress: Option<&(Progress, Note)>, achieved: Achieved) {
        if let Some((progress, note)) = progress {
            let name = STAGES.iter().find(|(stage, _)| *stage == progress.stage).map_or("", |(_, name)| name);
            let mut stage = Condition::new(STAGE, "True", name, &note.to_string());
            stage.last_transition_time = progress.since.map(Time);
            if note.is_failure() {
                (self.mark_failing)(&mut stage);
            }
            conditions.set(stage);
            conditions.report_obstacles(*progress, note);
        }

        let current = conditions.get(STAGE).cloned().unwrap_or_default();
        let (stage_name, stage_message) = current.reason_and_message();
        let launching = (!achieved.has_vm).then(|| {
            let reason = if is_failing(conditions) { Reason::LaunchFailed.as_str() } else { "Launching" };
            (reason, truncated(stage_message, MAX_LAUNCH_MESSAGE).unwrap_or_default())
        });
        let registering: Option<Unmet> = match (achieved.has_vm, achieved.has_registered) {
            (false, _) => Some(("NotLaunched", "There is no VM yet".into())),
            (true, false) => Some(("NodeNotFound", "The Node has not registered yet".into())),
            (true, true) => None,
        };
        let initializing = registering.clone().or(achieved.awaited);
        for (kind, unmet) in self.types.into_iter().zip([launching, registering, initializing]) {
            match unmet {
                // None of the three goes back once it is True.
                _ if conditions.is(kind, "True") => {}
                Some((reason, message)) => conditions.set(Condition::new(kind, self.pending, reason, &message)),
                None if kind == self.initialized() && achieved.node.is_none() => {}
                None => conditions.set((self.reached)(kind)),
            }
        }

        let ready = if matches!(stage(conditions), Stage::Unhealthy | Stage::Failed) {
            let not_ready = Condition::new(READY, "False", stage_name, stage_message);
            Condition { last_transition_time: current.last_transition_time.clone(), ..not_ready }
        } else {
            let unmet = self.types.iter().filter_map(|kind| conditions.get(kind)).find(|each| each.status != "True");
            unmet.map_or_else(|| (self.reached)(READY), |unmet| unmet.renamed(READY))
        };
        conditions.set(ready);
    }
}
