//! Which machines a set creates and removes now.

use std::fmt;

use jiff::Timestamp;

use super::{Allowance, Standing};

/// The most machines created, or removed, before the set looks again.
const BURST: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub standing: Standing,
    /// Lower goes first.
    pub priority: i64,
    /// When someone chose this machine to go.
    pub marked: Option<Timestamp>,
    pub created: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub create: u32,
    /// Indexes into the members.
    pub remove: Vec<usize>,
    pub wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Ceiling,
    Floor,
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ceiling => "Waiting to create machines: the deployment has as many as its surge allows",
            Self::Floor => "Waiting to delete machines: the deployment has no available machine to spare",
        })
    }
}

pub fn plan(replicas: u32, members: &[Member], allowance: Allowance) -> Plan {
    let with = |wanted: fn(Standing) -> bool| (0..members.len()).filter(move |&index| wanted(members[index].standing));
    let mut staying: Vec<usize> = with(|standing| !matches!(standing, Standing::Going | Standing::Failed)).collect();
    let count = u32::try_from(staying.len()).unwrap_or(u32::MAX);

    let missing = replicas.saturating_sub(count);
    let mut plan = Plan {
        create: missing.min(allowance.create).min(BURST),
        remove: with(|standing| standing == Standing::Failed).collect(),
        wait: (missing > allowance.create).then_some(Wait::Ceiling),
    };

    let mut surplus = count.saturating_sub(replicas);
    if surplus > 0 {
        staying.sort_by_key(|&index| removal_order(&members[index]));
    }
    let mut spare = allowance.remove_available;
    for index in staying {
        match members[index].standing {
            _ if surplus == 0 => break,
            Standing::Unreadable => continue,
            Standing::Available if spare == 0 => continue,
            Standing::Available => spare -= 1,
            _ => {}
        }
        plan.remove.push(index);
        surplus -= 1;
    }
    if surplus > 0 && spare == 0 {
        plan.wait = Some(Wait::Floor);
    }
    plan.remove.truncate(BURST as usize);
    plan
}

fn removal_order(member: &Member) -> impl Ord + use<> {
    (member.priority, member.marked.unwrap_or(Timestamp::MAX), member.standing, member.created)
}

#[cfg(test)]
mod tests {
    use super::Standing::*;
    use super::*;
    use crate::engine::time::at;

    fn member(standing: Standing) -> Member {
        Member { standing, priority: 3, marked: None, created: at(50) }
    }

    #[test]
    fn removal_goes_by_priority_then_mark_then_standing_then_age() {
        let in_order = [
            Member { priority: 1, ..member(Available) },
            Member { marked: Some(at(1)), ..member(Available) },
            Member { marked: Some(at(2)), ..member(New) },
            member(New),
            member(Erroring),
            member(Unhealthy),
            member(Joining),
            member(Ready),
            Member { created: at(10), ..member(Available) },
            member(Available),
            Member { priority: 4, ..member(New) },
        ];
        let reversed: Vec<_> = in_order.into_iter().rev().collect();
        let removed = plan(0, &reversed, Allowance::UNBOUNDED).remove;
        assert_eq!(removed.into_iter().map(|index| reversed[index]).collect::<Vec<_>>(), in_order);
    }

    #[test]
    fn failed_and_going_machines_are_replaced_within_the_allowance() {
        let members = [member(Failed), member(Going), member(Available)];
        assert_eq!(plan(3, &members, Allowance::UNBOUNDED), Plan { create: 2, remove: vec![0], wait: None });
        let tight = Allowance { create: 1, remove_available: 0 };
        assert_eq!(plan(3, &members, tight), Plan { create: 1, remove: vec![0], wait: Some(Wait::Ceiling) });
    }

    #[test]
    fn at_the_floor_even_a_preferred_available_machine_stays() {
        let members = [Member { priority: 1, ..member(Available) }, member(Joining), member(Available)];
        let none = Allowance { create: 0, remove_available: 0 };
        assert_eq!(plan(1, &members, none), Plan { create: 0, remove: vec![1], wait: Some(Wait::Floor) });
    }

    #[test]
    fn an_unreadable_machine_is_neither_replaced_nor_removed() {
        assert_eq!(plan(1, &[member(Unreadable)], Allowance::UNBOUNDED), Plan::default());
        assert_eq!(plan(0, &[member(Unreadable)], Allowance::UNBOUNDED), Plan::default());
    }
}
