//! The Progressing condition, which every API's deployment has.

use engine::rollout::progress::State;
use engine::rollout::sizes::Wait;

pub const PROGRESSING: &str = "Progressing";

/// Its status and its reason in each state.
const SPELLINGS: [(State, &str, &str); 7] = [
    (State::SetCreated, "True", "NewMachineSetCreated"),
    (State::SetFound, "True", "FoundNewMachineSet"),
    (State::Advancing, "True", "MachineSetUpdated"),
    (State::Complete, "True", "NewMachineSetAvailable"),
    (State::Paused, "Unknown", "DeploymentPaused"),
    (State::Resumed, "Unknown", "DeploymentResumed"),
    (State::Overdue, "False", "ProgressDeadlineExceeded"),
];

pub fn read(reason: &str) -> Option<State> {
    SPELLINGS.iter().find(|(.., spelled)| *spelled == reason).map(|(state, ..)| *state)
}

/// The status, the reason and the message, for a rollout to this `set`.
pub fn spell(state: State, set: &str, wait: Option<&Wait>) -> (&'static str, &'static str, String) {
    let (_, status, reason) = SPELLINGS.iter().find(|(spelled, ..)| *spelled == state).expect("each state is spelled");
    let message = match (state, wait) {
        (State::Paused, _) => "Deployment is paused.".into(),
        (State::Complete, _) | (_, None) => format!("MachineSet {set:?} has successfully progressed."),
        (State::Overdue, Some(wait)) => format!("MachineSet {set:?} has timed out progressing: {wait}."),
        (_, Some(wait)) => format!("MachineSet {set:?} is progressing: {wait}."),
    };
    (status, reason, message)
}
