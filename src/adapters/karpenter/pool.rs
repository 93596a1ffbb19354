//! What the statuses of a Provisioner and a NodePool have in common.

use engine::Reason;
use machinist::api::condition::{Condition, Conditions, READY};
use machinist::api::{Quantities, resources};

use crate::fleet::pool::{ProvisionerReport, ProvisionerStatus, launch_failure_reason};

const LAUNCHES_FAILING: &str = "LaunchesFailing";
const BUDGET_INVALID: &str = "DisruptionBudgetInvalid";

pub fn status(conditions: &Conditions, usage: &Quantities) -> ProvisionerStatus {
    let problems = [conditions.get(READY).filter(|ready| ready.status == "False"), conditions.get(LAUNCHES_FAILING)];
    let describe = |found: &Condition| (found.reason_and_message().1.to_owned(), found.since());
    ProvisionerStatus { problems: problems.into_iter().flatten().map(describe).collect(), usage: resources(usage) }
}

/// Sets or removes the conditions that are there only while something is wrong.
pub fn report_problems(conditions: &mut Conditions, report: &ProvisionerReport) {
    let problem = |kind, reason: Reason, message: String| Condition::new(kind, "True", reason.as_str(), &message);
    let failing = report.last_launch_failure.as_ref();
    let failing = failing.map(|trouble| problem(LAUNCHES_FAILING, launch_failure_reason(trouble), trouble.to_string()));
    conditions.put(LAUNCHES_FAILING, failing);
    let invalid = report.invalid_budget.as_ref();
    conditions.put(
        BUDGET_INVALID,
        invalid.map(|invalid| problem(BUDGET_INVALID, Reason::InvalidAnnotation, invalid.to_string())),
    );
}
