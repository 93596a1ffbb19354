//! Which of the things that a cloud holds for no Machine are deleted now.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::keep::Blocker;

/// What the Machines say of something with an owner's marks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claims {
    /// The Machine that its marks name exists.
    pub owner_exists: bool,
    /// That Machine stays, and is known to have another VM.
    pub owner_has_another: bool,
    /// Some Machine, whichever, records this VM.
    pub recorded: bool,
    pub has_node: bool,
}

impl Claims {
    pub fn is_orphan(self) -> bool {
        // Of two VMs, the one that is not recorded may be the one that runs the pods.
        !self.recorded && (!self.owner_exists || (self.owner_has_another && !self.has_node))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub report_only: bool,
    pub min_age: Duration,
    pub limit: usize,
}

/// What a cluster says of an orphaned VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Use {
    ReadyNode(String),
    /// Its Node has not been Ready for this long.
    UnreadyNode(Duration),
    Kept(Blocker),
    /// A cluster in which it may have a Node cannot be reached.
    Unknown(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Orphan<'a> {
    pub namespace: &'a str,
    /// How long it has been known to have no Machine. Its own age is not enough: a restore may be under way.
    pub age: Duration,
    /// How many the user has allowed to be deleted in its namespace.
    pub allowed: usize,
    pub in_use: Option<&'a Use>,
}

impl Policy {
    /// How long the sweep has to wait in any case, or `None` if the VM must stay. A blip must not cost a VM.
    pub fn wait_for(self, in_use: Option<&Use>) -> Option<Duration> {
        match in_use {
            None => Some(Duration::ZERO),
            Some(Use::UnreadyNode(unready_for)) => Some(self.min_age.saturating_sub(*unready_for)),
            Some(Use::ReadyNode(_) | Use::Kept(_) | Use::Unknown(_)) => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Young {
        due_in: Duration,
    },
    Report,
    /// The sweep does not drain, so it leaves a VM that a cluster still uses.
    InUse,
    /// It is one of `of`, which are too many. Its namespace has `here` of them.
    Refuse {
        of: usize,
        here: usize,
    },
    Delete,
}

pub fn plan(orphans: &[Orphan], policy: Policy) -> Vec<Verdict> {
    // The young count too, or a lost fleet would go a few at a time as each comes of age.
    let mut counts = BTreeMap::<&str, usize>::new();
    for orphan in orphans {
        *counts.entry(orphan.namespace).or_default() += 1;
    }
    let is_allowed = |orphan: &Orphan| counts[orphan.namespace] <= orphan.allowed;
    let of = orphans.iter().filter(|orphan| !is_allowed(orphan)).count();
    let verdict = |orphan: &Orphan| {
        let Some(wait) = policy.wait_for(orphan.in_use) else { return Verdict::InUse };
        match policy.min_age.saturating_sub(orphan.age).max(wait) {
            due_in if !due_in.is_zero() => Verdict::Young { due_in },
            _ if policy.report_only => Verdict::Report,
            _ if of <= policy.limit || is_allowed(orphan) => Verdict::Delete,
            _ => Verdict::Refuse { of, here: counts[orphan.namespace] },
        }
    };
    orphans.iter().map(verdict).collect()
}

#[cfg(test)]
mod tests {
    use Verdict::{Delete, Refuse, Report, Young};

    use super::*;

    #[test]
    fn only_what_no_machine_can_need_is_an_orphan() {
        let twin = Claims { owner_exists: true, owner_has_another: true, ..Claims::default() };
        for (claims, orphan) in [
            (Claims::default(), true),
            (Claims { has_node: true, ..Claims::default() }, true),
            (Claims { recorded: true, ..Claims::default() }, false),
            (Claims { owner_exists: true, ..Claims::default() }, false),
            (twin, true),
            (Claims { has_node: true, ..twin }, false),
        ] {
            assert_eq!(claims.is_orphan(), orphan, "{claims:?}");
        }
    }

    #[test]
    fn a_vm_that_a_cluster_may_use_is_never_swept() {
        let policy = Policy { report_only: false, min_age: Duration::from_secs(10), limit: 2 };
        for (in_use, verdict) in [
            (Use::ReadyNode("one".into()), Verdict::InUse),
            (Use::Unknown("prod".into()), Verdict::InUse),
            (Use::UnreadyNode(Duration::from_secs(3)), Young { due_in: Duration::from_secs(7) }),
            (Use::UnreadyNode(Duration::from_secs(10)), Delete),
        ] {
            let orphan = Orphan { namespace: "a", age: Duration::MAX, allowed: 9, in_use: Some(&in_use) };
            assert_eq!(plan(&[orphan], policy), [verdict]);
        }
    }

    #[test]
    fn few_and_old_orphans_are_deleted_and_many_only_with_leave() {
        let policy = Policy { report_only: false, min_age: Duration::from_secs(10), limit: 2 };
        let orphan =
            |namespace, age, allowed| Orphan { namespace, age: Duration::from_secs(age), allowed, in_use: None };
        let (old, young, waits) = (orphan("a", 10, 0), orphan("a", 4, 0), Young { due_in: Duration::from_secs(6) });
        let refused = |of, here| Refuse { of, here };
        assert_eq!(plan(&[old, young], policy), [Delete, waits]);
        assert_eq!(plan(&[old, young], Policy { report_only: true, ..policy }), [Report, waits]);
        assert_eq!(plan(&[old, young, young], policy), [refused(3, 3), waits, waits]);
        assert_eq!(plan(&[orphan("a", 10, 3); 3], policy), [Delete; 3]);
        assert_eq!(plan(&[orphan("a", 10, 3); 4], policy), [refused(4, 4); 4]);
        assert_eq!(plan(&[old, old, old, orphan("b", 10, 9)], policy)[2..], [refused(3, 3), Delete]);
    }
}
