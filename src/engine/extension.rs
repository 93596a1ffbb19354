//! The rules that Gardener's Infrastructure, ControlPlane and Worker share.

/// The facts that decide what a reconcile does with an extension object.
#[derive(Clone, Copy, Debug)]
pub struct ObjectView {
    pub is_deleted: bool,
    pub has_finalizer: bool,
    /// The Shoot's last operation failed for good.
    pub shoot_has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Skip,
    Reconcile,
    Delete,
}

/// Decides what to do with an object. Gardener expects the objects of a failed Shoot to be left alone, unless they are
/// deleted.
pub fn action(object: ObjectView) -> Action {
    if object.is_deleted {
        if object.has_finalizer { Action::Delete } else { Action::Skip }
    } else if object.shoot_has_failed {
        Action::Skip
    } else {
        Action::Reconcile
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationType {
    Create,
    Reconcile,
    Delete,
    /// The last operation keeps its type.
    Unchanged,
}

/// Returns the type of the operation to report. A new operation begins only when work follows a success.
///
/// `last_succeeded` is `None` if no operation has been reported yet.
pub fn operation_type(is_deleted: bool, last_succeeded: Option<bool>, succeeds: bool) -> OperationType {
    if is_deleted {
        return OperationType::Delete;
    }
    match last_succeeded {
        None => OperationType::Create,
        Some(true) if !succeeds => OperationType::Reconcile,
        Some(_) => OperationType::Unchanged,
    }
}

/// Whose an existing object is, when an extension object wants to write one of that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership<'a> {
    /// The object may be overwritten.
    Ours,
    /// The object was made for this other owner.
    OtherOwner(&'a str),
    /// Nothing says what the object is for, so it may be a user's.
    Unmarked,
}

/// Decides whether `claimant` may write an object that was `made_for` some owner, or for none. An object
/// `is_adoptable` if Gardener's own extension made it for the same purpose.
pub fn ownership<'a>(claimant: &str, made_for: Option<&'a str>, is_adoptable: bool) -> Ownership<'a> {
    match made_for {
        Some(owner) if owner == claimant => Ownership::Ours,
        Some(owner) => Ownership::OtherOwner(owner),
        None if is_adoptable => Ownership::Ours,
        None => Ownership::Unmarked,
    }
}

/// Whether credentials may be used while their Secret is being deleted. They may if our finalizer keeps the Secret for
/// a later cleanup, or if this use is the cleanup.
pub fn may_use_deleted_secret(secret_has_finalizer: bool, object_is_deleted: bool) -> bool {
    secret_has_finalizer || object_is_deleted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_shoot_stops_all_but_a_deletion() {
        for (is_deleted, has_finalizer, shoot_has_failed, expected) in [
            (false, false, false, Action::Reconcile),
            (false, true, false, Action::Reconcile),
            (false, true, true, Action::Skip),
            (true, true, false, Action::Delete),
            (true, true, true, Action::Delete),
            (true, false, false, Action::Skip),
        ] {
            let object = ObjectView { is_deleted, has_finalizer, shoot_has_failed };
            assert_eq!(action(object), expected, "{object:?}");
        }
    }

    #[test]
    fn a_new_operation_begins_only_after_a_success() {
        for (is_deleted, last_succeeded, succeeds, expected) in [
            (false, None, false, OperationType::Create),
            (false, None, true, OperationType::Create),
            (false, Some(false), false, OperationType::Unchanged),
            (false, Some(false), true, OperationType::Unchanged),
            (false, Some(true), true, OperationType::Unchanged),
            (false, Some(true), false, OperationType::Reconcile),
            (true, Some(false), false, OperationType::Delete),
            (true, None, false, OperationType::Delete),
        ] {
            assert_eq!(operation_type(is_deleted, last_succeeded, succeeds), expected);
        }
    }

    #[test]
    fn only_an_object_without_an_owner_is_adopted() {
        for (made_for, is_adoptable, expected) in [
            (Some("Worker/a"), false, Ownership::Ours),
            (Some("Worker/b"), true, Ownership::OtherOwner("Worker/b")),
            (None, true, Ownership::Ours),
            (None, false, Ownership::Unmarked),
        ] {
            assert_eq!(ownership("Worker/a", made_for, is_adoptable), expected);
        }
    }

    #[test]
    fn nothing_is_made_with_credentials_that_may_vanish() {
        for (has_finalizer, is_deleted, expected) in [(false, false, false), (true, false, true), (false, true, true)] {
            assert_eq!(may_use_deleted_secret(has_finalizer, is_deleted), expected);
        }
    }
}
