//! Writes the `lastOperation` and the `lastError` of a status, which Gardener waits on.

use engine::extension::{self, OperationType};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::extensions::{LastError, Operation, Status};

use super::ErrorCode;

/// How far an operation has come.
pub enum Report<'a> {
    Begun,
    Waiting(&'a str),
    Succeeded(&'a str),
    Failed { message: &'a str, code: ErrorCode },
}

impl Report<'_> {
    /// Writes this report into the `status`. A status that says the same already keeps its times.
    pub fn apply<Details>(&self, status: &mut Status<Details>, deleted: bool, now: Timestamp) {
        let (state, progress, description) = match *self {
            Self::Begun => (Operation::PROCESSING, 1, "The operation has begun"),
            Self::Waiting(what) => (Operation::PROCESSING, 50, what),
            Self::Succeeded(how) => (Operation::SUCCEEDED, 100, how),
            Self::Failed { message, .. } => (Operation::ERROR, 50, message),
        };
        let last = status.last_operation.as_ref();
        let last_succeeded = last.map(|last| last.state == Operation::SUCCEEDED);
        let kind = match extension::operation_type(deleted, last_succeeded, matches!(self, Self::Succeeded(_))) {
            OperationType::Create => "Create",
            OperationType::Reconcile => "Reconcile",
            OperationType::Delete => "Delete",
            OperationType::Unchanged => last.map(|last| last.r#type.as_str()).unwrap_or_default(),
        };
        let at = |time: Time| Operation {
            r#type: kind.into(),
            state: state.into(),
            progress,
            description: description.into(),
            last_update_time: time,
        };
        if last.is_some_and(|last| *last == at(last.last_update_time.clone())) {
            return;
        }
        status.last_operation = Some(at(Time(now)));
        status.last_error = match *self {
            Self::Begun => status.last_error.take(),
            Self::Failed { message, code } => Some(LastError {
                description: message.into(),
                codes: Some(vec![code.as_str().into()]),
                last_update_time: Some(Time(now)),
                task_id: None,
            }),
            Self::Waiting(_) | Self::Succeeded(_) => None,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::at;

    #[test]
    fn an_operation_keeps_its_type_until_it_has_succeeded() {
        let mut status = Status::<()>::default();
        let failed = || Report::Failed { message: "no", code: ErrorCode::Configuration };
        for (second, (report, deleted, expected)) in (0..).zip([
            (Report::Begun, false, ("Create", 0, false)),
            (failed(), false, ("Create", 1, true)),
            (failed(), false, ("Create", 1, true)),
            (Report::Succeeded("done"), false, ("Create", 3, false)),
            (Report::Succeeded("done"), false, ("Create", 3, false)),
            (Report::Begun, false, ("Reconcile", 5, false)),
            (Report::Succeeded("done"), false, ("Reconcile", 6, false)),
            (Report::Waiting("ports"), true, ("Delete", 7, false)),
        ]) {
            report.apply(&mut status, deleted, at(second));
            let operation = status.last_operation.as_ref().unwrap();
            assert_eq!(
                (&*operation.r#type, operation.last_update_time.0.as_second(), status.last_error.is_some()),
                expected
            );
        }
    }
}
