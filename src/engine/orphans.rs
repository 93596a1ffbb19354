//! Decides which orphans are deleted now. An orphan is a cloud resource with our marks that belongs to no Machine.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use crate::keep::Blocker;

/// The claims that Machines have on a cloud resource with an owner's marks.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claims {
    /// Whether the owner, which is the Machine that the resource's marks name, exists.
    pub owner_exists: bool,
    /// Whether the owner is not being deleted, and is known to have another VM.
    pub owner_has_another: bool,
    /// Whether any Machine, be it the owner or not, records this VM.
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

/// How a cluster uses an orphaned VM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmUse {
    ReadyNode(String),
    /// The VM's Node has not been Ready for this long.
    UnreadyNode(Duration),
    Kept(Blocker),
    /// A cluster in which the VM may have a Node cannot be reached.
    Unknown(String),
}

#[derive(Clone, Copy, Debug)]
pub struct Orphan<'a> {
    pub namespace: &'a str,
    /// How long the orphan has been known to have no Machine. The resource's own age would not do, since a restore of
    /// the Machines may be under way.
    pub age: Duration,
    /// How many orphans the user has allowed to be deleted in this orphan's namespace.
    pub allowed: usize,
    pub in_use: Option<&'a VmUse>,
}

impl Policy {
    /// Returns how long the VM's use delays its deletion, or `None` if the VM must stay. An unready Node delays it, so
    /// that a brief outage does not cost a VM.
    pub fn wait_for(self, in_use: Option<&VmUse>) -> Option<Duration> {
        match in_use {
            None => Some(Duration::ZERO),
            Some(VmUse::UnreadyNode(unready_for)) => Some(self.min_age.saturating_sub(*unready_for)),
            Some(VmUse::ReadyNode(_) | VmUse::Kept(_) | VmUse::Unknown(_)) => None,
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
    /// There are too many orphans to delete: `of` count against the limit, and `here` are in this orphan's namespace.
    Refuse {
        of: usize,
        here: usize,
    },
    Delete,
}

pub fn plan(orphans: &[Orphan], policy: Policy) -> Vec<Verdict> {
    // Young orphans count too, or a lost fleet would be deleted a few at a time as each reaches the minimum age.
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

/// One orphan of a sweep, with the verdict on it.
pub struct JudgedOrphan<T> {
    pub id: String,
    /// The orphan's owner marks, which all resources of one machine share.
    pub owner: String,
    /// Whether this sweep's own listing has the orphan, as opposed to only an earlier listing.
    pub is_listed: bool,
    pub verdict: Verdict,
    pub orphan: T,
}

struct Deletion<T> {
    owner: String,
    has_begun: bool,
    orphan: T,
}

/// The orphans that are to be deleted, by their ids. An orphan stays here even when no listing has it any more, since
/// its Node is deleted last.
pub struct Deletions<T>(BTreeMap<String, Deletion<T>>);

impl<T> Default for Deletions<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Deletions<T> {
    /// Takes in a sweep's verdicts. No verdict, such as that of the limit, stops a deletion that has begun.
    pub fn update(&mut self, judged: impl IntoIterator<Item = JudgedOrphan<T>>) {
        let mut spared = HashSet::new();
        for JudgedOrphan { id, owner, is_listed, verdict, orphan } in judged {
            if self.has_begun(&id) {
                continue;
            }
            if verdict != Verdict::Delete {
                spared.insert(owner);
            } else if is_listed {
                self.0.insert(id, Deletion { owner, has_begun: false, orphan });
            }
        }
        // A driver deletes everything that has the owner's marks, so sparing one orphan spares all others of its owner.
        self.0.retain(|_, deletion| !spared.contains(&deletion.owner));
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.0.retain(|_, deletion| keep(&deletion.orphan));
    }

    pub fn pending(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|deletion| &deletion.orphan)
    }

    pub fn has_begun(&self, id: &str) -> bool {
        self.0.get(id).is_some_and(|deletion| deletion.has_begun)
    }

    pub fn begin(&mut self, id: &str) {
        if let Some(deletion) = self.0.get_mut(id) {
            deletion.has_begun = true;
        }
    }

    pub fn finish(&mut self, id: &str) {
        self.0.remove(id);
    }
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
            (VmUse::ReadyNode("one".into()), Verdict::InUse),
            (VmUse::Unknown("prod".into()), Verdict::InUse),
            (VmUse::UnreadyNode(Duration::from_secs(3)), Young { due_in: Duration::from_secs(7) }),
            (VmUse::UnreadyNode(Duration::from_secs(10)), Delete),
        ] {
            let orphan = Orphan { namespace: "a", age: Duration::MAX, allowed: 9, in_use: Some(&in_use) };
            assert_eq!(plan(&[orphan], policy), [verdict]);
        }
    }

    #[test]
    fn few_and_old_orphans_are_deleted_and_many_only_if_allowed() {
        let policy = Policy { report_only: false, min_age: Duration::from_secs(10), limit: 2 };
        let orphan =
            |namespace, age, allowed| Orphan { namespace, age: Duration::from_secs(age), allowed, in_use: None };
        let old = orphan("a", 10, 0);
        let young = orphan("a", 4, 0);
        let waits = Young { due_in: Duration::from_secs(6) };
        let refused = |of, here| Refuse { of, here };
        assert_eq!(plan(&[old, young], policy), [Delete, waits]);
        assert_eq!(plan(&[old, young], Policy { report_only: true, ..policy }), [Report, waits]);
        assert_eq!(plan(&[old, young, young], policy), [refused(3, 3), waits, waits]);
        assert_eq!(plan(&[orphan("a", 10, 3); 3], policy), [Delete; 3]);
        assert_eq!(plan(&[orphan("a", 10, 3); 4], policy), [refused(4, 4); 4]);
        assert_eq!(plan(&[old, old, old, orphan("b", 10, 9)], policy)[2..], [refused(3, 3), Delete]);
    }

    #[test]
    fn a_deletion_is_queued_only_if_listed_and_if_nothing_of_its_owner_is_spared() {
        let refuse = Verdict::Refuse { of: 9, here: 9 };
        let judged = |(id, is_listed, verdict): (&'static str, bool, Verdict)| JudgedOrphan {
            id: id.into(),
            owner: id[..1].into(),
            is_listed,
            verdict,
            orphan: id,
        };
        // The first letter of an id is its owner. "a1" has begun, and "b1" is only queued.
        for (sweep, expected) in [
            (vec![], vec!["a1", "b1"]),
            (vec![("c1", true, Verdict::Delete)], vec!["a1", "b1", "c1"]),
            (vec![("c1", false, Verdict::Delete)], vec!["a1", "b1"]),
            (vec![("a1", true, refuse), ("b1", true, refuse)], vec!["a1"]),
            (vec![("a2", true, Verdict::InUse)], vec!["b1"]),
            (vec![("c1", true, Verdict::Delete), ("c2", true, Verdict::InUse)], vec!["a1", "b1"]),
        ] {
            let mut deletions = Deletions::default();
            deletions.update([("a1", true, Verdict::Delete), ("b1", true, Verdict::Delete)].map(judged));
            deletions.begin("a1");
            deletions.update(sweep.iter().copied().map(judged));
            assert_eq!(deletions.pending().copied().collect::<Vec<_>>(), expected, "{sweep:?}");
        }
    }
}
