//! Which machines a set creates and removes now.

use std::cmp::Reverse;
use std::fmt;

use jiff::Timestamp;

use super::{Allowance, ReplicaState};
use crate::keep::Blocker;
use crate::lifecycle::preserve::PreserveMode;

/// The most machines that one reconcile of a set creates, and the most that it removes.
const BURST_REPLICAS: u32 = 100;

/// A machine as its set sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub state: ReplicaState,
    /// A machine with a lower priority is removed first.
    pub priority: i64,
    /// When the machine was marked for deletion.
    pub marked: Option<Timestamp>,
    /// Above 0 if a user or an autoscaler has chosen this specific machine for removal. Among machines of equal
    /// priority, a higher value was chosen later and is removed first, because the earlier choice was abandoned.
    pub chosen: u64,
    /// The last tie-break: the lower value is removed first. It is the machine's creation time, unless a delete policy
    /// says otherwise.
    pub order: i64,
    /// The machine has just moved in from another set, and this set's replicas may not include it yet.
    pub arriving: bool,
    pub preserve: PreserveMode,
    /// When the machine's preservation ends, if it is preserved.
    pub preserved_until: Option<Timestamp>,
    pub kept: Kept,
}

/// What blocks the removal of a machine's node. A set removes machines in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kept {
    No,
    /// A pod of the node fits none that is to come, and so would have to wait.
    ByLackOfRoom,
    /// A pod or an annotation blocks the node. The machine may be deleted: its drain then cordons the node, and waits.
    ByPods,
    /// A local volume blocks the node. The machine is left as it is, since a cordon would only keep the volume's pod
    /// from running.
    ByLocalVolume,
}

impl Kept {
    pub fn by(blockers: &[Blocker]) -> Self {
        let kind = |blocker: &Blocker| if blocker.is_local_volume() { Self::ByLocalVolume } else { Self::ByPods };
        blockers.iter().map(kind).max().unwrap_or(Self::No)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub create: u32,
    /// The machines to remove, as indexes into the members.
    pub remove: Vec<usize>,
    /// The members that would be removed too, if they had no local volumes.
    pub withheld: Vec<usize>,
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Ceiling,
    Floor,
    LocalVolumes,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ceiling => "Waiting to create machines: the deployment has as many as its surge allows",
            Self::Floor => "Waiting to delete machines: the deployment has no available machine to spare",
            Self::LocalVolumes => "Waiting to delete machines: they hold local volumes",
        })
    }
}

pub fn plan(replicas: u32, members: &[Member], allowance: Allowance) -> Plan {
    let with = |wanted: fn(ReplicaState) -> bool| (0..members.len()).filter(move |&index| wanted(members[index].state));
    let mut staying: Vec<usize> = with(fills_a_replica).collect();
    let count = u32::try_from(staying.len()).unwrap_or(u32::MAX);

    let missing = replicas.saturating_sub(count);
    let mut plan = Plan {
        create: missing.min(allowance.create).min(BURST_REPLICAS),
        remove: with(|state| matches!(state, ReplicaState::Failed | ReplicaState::Dismissed)).collect(),
        withheld: with(|state| state == ReplicaState::SetAside).collect(),
        wait: (missing > allowance.create).then_some(Wait::Ceiling),
    };

    staying.retain(|&index| !members[index].arriving);
    let mut surplus = staying.len().saturating_sub(replicas as usize);
    if surplus > 0 {
        staying.sort_by_key(|&index| removal_order(&members[index]));
    }
    let mut spare = allowance.remove_available;
    for index in staying {
        match members[index].state {
            _ if surplus == 0 => break,
            ReplicaState::Unreadable => continue,
            _ if members[index].kept == Kept::ByLocalVolume => {
                plan.withheld.push(index);
                plan.wait = Some(Wait::LocalVolumes);
                surplus -= 1;
                continue;
            }
            ReplicaState::Available if spare == 0 => continue,
            ReplicaState::Available => spare -= 1,
            _ => {}
        }
        plan.remove.push(index);
        surplus -= 1;
    }
    if surplus > 0 && spare == 0 {
        plan.wait = Some(Wait::Floor);
    }
    plan.remove.truncate(BURST_REPLICAS as usize);
    plan
}

fn fills_a_replica(state: ReplicaState) -> bool {
    !state.is_going() && !matches!(state, ReplicaState::Failed | ReplicaState::SetAside)
}

fn removal_order(member: &Member) -> impl Ord + use<> {
    // A chosen machine sorts as unblocked: removing another machine in its place would remove a node that is needed.
    let kept = if member.chosen > 0 { Kept::No } else { member.kept };
    let preserved = member.preserved_until.map(|until| (member.preserve != PreserveMode::Auto, until));
    (
        kept == Kept::ByLocalVolume,
        preserved,
        kept,
        member.priority,
        member.marked.unwrap_or(Timestamp::MAX),
        Reverse(member.chosen),
        member.state,
        member.order,
    )
}

/// The machines whose automatic preservation begins or ends, as indexes into the members.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AutoPreservePlan {
    pub preserve: Vec<usize>,
    pub release: Vec<usize>,
}

/// Chooses the failed machines that the set preserves by itself: the newest ones, up to the `limit`, as long as each
/// has a replica to fill.
pub fn plan_auto_preserve(limit: u32, replicas: u32, members: &[Member]) -> AutoPreservePlan {
    let newest_first = |wanted: (ReplicaState, PreserveMode)| {
        let mut found: Vec<usize> =
            (0..members.len()).filter(|&index| (members[index].state, members[index].preserve) == wanted).collect();
        found.sort_by_key(|&index| Reverse(members[index].order));
        found
    };
    let preserved = newest_first((ReplicaState::Preserved, PreserveMode::Auto));
    let mut preserve = newest_first((ReplicaState::Failed, PreserveMode::Unset));
    let filled = members.iter().filter(|member| fills_a_replica(member.state)).count();
    preserve.truncate((limit as usize).saturating_sub(preserved.len()).min((replicas as usize).saturating_sub(filled)));
    AutoPreservePlan { preserve, release: preserved.into_iter().skip(limit as usize).collect() }
}

impl Member {
    /// Returns a member in this state, with defaults for everything else.
    pub fn of(state: ReplicaState) -> Self {
        Self {
            state,
            priority: 3,
            marked: None,
            chosen: 0,
            order: 50,
            arriving: false,
            preserve: PreserveMode::Unset,
            preserved_until: None,
            kept: Kept::No,
        }
    }

    /// Returns the member with its blocker recorded. A failed or dismissed machine that a local volume blocks is set
    /// aside.
    #[must_use]
    pub fn kept(self, kept: Kept) -> Self {
        let is_due = matches!(self.state, ReplicaState::Failed | ReplicaState::Dismissed);
        let state = if is_due && kept == Kept::ByLocalVolume { ReplicaState::SetAside } else { self.state };
        Self { state, kept, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::ReplicaState::*;
    use super::*;
    use crate::time::at;

    #[test]
    fn removal_goes_by_preservation_then_priority_then_mark_then_state_then_age() {
        let in_order = [
            Member { priority: 1, chosen: 2, ..Member::of(Available) },
            Member { priority: 1, chosen: 1, ..Member::of(New) },
            Member { marked: Some(at(1)), ..Member::of(Available) },
            Member { marked: Some(at(2)), ..Member::of(New) },
            Member::of(New),
            Member::of(Erroring),
            Member::of(Unhealthy),
            Member::of(Joining),
            Member::of(Ready),
            Member { order: 10, ..Member::of(Available) },
            Member::of(Available),
            Member::of(Updating),
            Member { priority: 4, ..Member::of(New) },
            Member { priority: 2, ..Member::of(New) }.kept(Kept::ByPods),
            Member { preserve: PreserveMode::Auto, preserved_until: Some(at(9)), ..Member::of(Preserved) },
            Member { preserve: PreserveMode::Now, preserved_until: Some(at(1)), ..Member::of(Available) },
            Member {
                preserve: PreserveMode::WhenFailed,
                preserved_until: Some(at(2)),
                priority: 1,
                ..Member::of(Preserved)
            },
        ];
        let reversed: Vec<_> = in_order.into_iter().rev().collect();
        let removed = plan(0, &reversed, Allowance::UNBOUNDED).remove;
        assert_eq!(removed.into_iter().map(|index| reversed[index]).collect::<Vec<_>>(), in_order);
    }

    #[test]
    fn failed_and_going_machines_are_replaced_within_the_allowance() {
        let members = [Member::of(Failed), Member::of(Going), Member::of(Available)];
        assert_eq!(plan(3, &members, Allowance::UNBOUNDED), Plan { create: 2, remove: vec![0], ..Plan::default() });
        let tight = Allowance { create: 1, remove_available: 0 };
        assert_eq!(
            plan(3, &members, tight),
            Plan { create: 1, remove: vec![0], wait: Some(Wait::Ceiling), ..Plan::default() }
        );
    }

    #[test]
    fn at_the_floor_even_a_preferred_available_machine_stays() {
        let members = [Member { priority: 1, ..Member::of(Available) }, Member::of(Joining), Member::of(Available)];
        let none = Allowance { create: 0, remove_available: 0 };
        assert_eq!(plan(1, &members, none), Plan { remove: vec![1], wait: Some(Wait::Floor), ..Plan::default() });
    }

    #[test]
    fn a_machine_with_a_local_volume_comes_last_and_then_waits() {
        let volume = |state| Member { order: 0, ..Member::of(state) }.kept(Kept::ByLocalVolume);
        let plain = Member::of(Available);
        let waits = Some(Wait::LocalVolumes);
        let chosen = Member { priority: 1, chosen: 1, ..volume(Available) };
        for (replicas, members, create, remove, withheld, wait) in [
            (1, [volume(Available), plain], 0, vec![1], vec![], None),
            (0, [volume(Available), plain], 0, vec![1], vec![0], waits),
            (1, [chosen, plain], 0, vec![], vec![0], waits),
            (2, [volume(Failed), plain], 1, vec![], vec![0], None),
            (1, [volume(Dismissed), plain], 0, vec![], vec![0], None),
        ] {
            assert_eq!(plan(replicas, &members, Allowance::UNBOUNDED), Plan { create, remove, withheld, wait });
        }
    }

    #[test]
    fn an_unreadable_machine_is_neither_replaced_nor_removed() {
        assert_eq!(plan(1, &[Member::of(Unreadable)], Allowance::UNBOUNDED), Plan::default());
        assert_eq!(plan(0, &[Member::of(Unreadable)], Allowance::UNBOUNDED), Plan::default());
    }

    #[test]
    fn f17_only_the_dismissed_machine_goes() {
        let members = [Member { priority: 1, ..Member::of(Available) }, Member::of(Dismissed)];
        assert_eq!(plan(1, &members, Allowance::UNBOUNDED), Plan { remove: vec![1], ..Plan::default() });
        assert_eq!(plan(2, &members, Allowance::UNBOUNDED), Plan { create: 1, remove: vec![1], ..Plan::default() });
    }

    #[test]
    fn an_arrival_is_neither_surplus_nor_missing() {
        let members = [Member::of(Available), Member { arriving: true, ..Member::of(Updating) }];
        for replicas in [1, 2] {
            assert_eq!(plan(replicas, &members, Allowance::UNBOUNDED), Plan::default());
        }
    }

    #[test]
    fn the_newest_failures_are_preserved_and_the_oldest_released() {
        let made = |state, preserve, order| Member { order, preserve, ..Member::of(state) };
        let members = [
            made(Preserved, PreserveMode::Auto, 1),
            made(Preserved, PreserveMode::Auto, 2),
            made(Failed, PreserveMode::Unset, 3),
            made(Failed, PreserveMode::Unset, 4),
            made(Failed, PreserveMode::Never, 5),
            made(Failed, PreserveMode::Auto, 6),
        ];
        for (limit, replicas, preserve, release) in
            [(9, 6, vec![3, 2], vec![]), (3, 6, vec![3], vec![]), (9, 2, vec![], vec![]), (1, 6, vec![], vec![0])]
        {
            assert_eq!(plan_auto_preserve(limit, replicas, &members), AutoPreservePlan { preserve, release });
        }
    }
}
