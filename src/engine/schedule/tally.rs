//! The rules among the pods of one node: anti-affinity and spread by host name, and host ports.
//!
//! Each is a cap on how many pods of a group may be there. It holds in whichever order the pods arrive.

use smallvec::SmallVec;

use super::groups::GroupId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cap {
    group: GroupId,
    most: u32,
    /// How many of the pods insist on it.
    holders: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tally {
    counts: SmallVec<[(GroupId, u32); 2]>,
    caps: SmallVec<[Cap; 1]>,
}

impl Tally {
    /// For one pod that is in these groups.
    pub fn member_of(groups: impl Iterator<Item = GroupId>) -> Self {
        Self { counts: groups.map(|group| (group, 1)).collect(), caps: SmallVec::new() }
    }

    pub fn cap(&mut self, group: GroupId, most: u32) {
        self.caps.push(Cap { group, most, holders: 1 });
    }

    /// No pod of the group may be beside this one.
    pub fn shun(&mut self, group: GroupId) {
        self.cap(group, self.count(group));
    }

    pub fn count(&self, group: GroupId) -> u32 {
        self.counts.iter().find(|(counted, _)| *counted == group).map_or(0, |(_, count)| *count)
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.counts.iter().map(|(group, _)| *group)
    }

    /// How many times over the `guests` could join.
    pub fn room_for(&self, guests: &Self) -> u32 {
        let room = |cap: &Cap| match cap.most.checked_sub(self.count(cap.group)) {
            Some(left) => left.checked_div(guests.count(cap.group)).unwrap_or(u32::MAX),
            None => 0,
        };
        let touched = self.caps.iter().filter(|cap| guests.count(cap.group) > 0);
        guests.caps.iter().chain(touched).map(room).min().unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, guests: &Self, times: i32) {
        let changed = |own: u32, theirs: u32| own.saturating_add_signed(theirs.cast_signed() * times);
        for &(group, count) in &guests.counts {
            match self.counts.iter_mut().find(|(counted, _)| *counted == group) {
                Some((_, own)) => *own = changed(*own, count),
                None => self.counts.push((group, changed(0, count))),
            }
        }
        for cap in &guests.caps {
            match self.caps.iter_mut().find(|own| (own.group, own.most) == (cap.group, cap.most)) {
                Some(own) => own.holders = changed(own.holders, cap.holders),
                None => self.caps.push(Cap { holders: changed(0, cap.holders), ..*cap }),
            }
        }
        self.caps.retain(|cap| cap.holders > 0);
    }
}
