//! The constraints among the pods of one node: anti-affinity and spread by host name, and host ports.
//!
//! Each constraint caps how many pods of a group the node may have, and holds in whichever order the pods arrive.

use smallvec::SmallVec;

use super::groups::GroupId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Cap {
    group: GroupId,
    max: u32,
    /// The number of pods that impose this cap.
    owners: u32,
}

/// The group memberships and the caps of some pods: one pod, several that stay together, or all pods of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct HostTopology {
    counts: SmallVec<[(GroupId, u32); 2]>,
    caps: SmallVec<[Cap; 1]>,
}

impl HostTopology {
    /// Returns the counts of a single pod that is in these groups.
    pub fn member_of(groups: impl Iterator<Item = GroupId>) -> Self {
        Self { counts: groups.map(|group| (group, 1)).collect(), caps: SmallVec::new() }
    }

    pub fn cap(&mut self, group: GroupId, max: u32) {
        self.caps.push(Cap { group, max, owners: 1 });
    }

    /// Forbids any other pod of the group on the same node.
    pub fn exclude(&mut self, group: GroupId) {
        self.cap(group, self.count(group));
    }

    pub fn count(&self, group: GroupId) -> u32 {
        self.counts.iter().find(|(counted, _)| *counted == group).map_or(0, |(_, count)| *count)
    }

    pub fn groups(&self) -> impl Iterator<Item = GroupId> {
        self.counts.iter().map(|(group, _)| *group)
    }

    /// Returns the groups that the pods are in, and those that they cap.
    pub fn all_groups(&self) -> impl Iterator<Item = GroupId> {
        self.groups().chain(self.caps.iter().map(|cap| cap.group))
    }

    /// Returns how many copies of the `incoming` pods could be added without breaking a cap.
    pub fn room_for(&self, incoming: &Self) -> u32 {
        let room = |cap: &Cap| match cap.max.checked_sub(self.count(cap.group)) {
            Some(left) => left.checked_div(incoming.count(cap.group)).unwrap_or(u32::MAX),
            None => 0,
        };
        let touched = self.caps.iter().filter(|cap| incoming.count(cap.group) > 0);
        incoming.caps.iter().chain(touched).map(room).min().unwrap_or(u32::MAX)
    }

    pub fn add(&mut self, incoming: &Self, times: i32) {
        let changed = |own: u32, theirs: u32| own.saturating_add_signed(theirs.cast_signed() * times);
        for &(group, count) in &incoming.counts {
            match self.counts.iter_mut().find(|(counted, _)| *counted == group) {
                Some((_, own)) => *own = changed(*own, count),
                None => self.counts.push((group, changed(0, count))),
            }
        }
        for cap in &incoming.caps {
            match self.caps.iter_mut().find(|own| (own.group, own.max) == (cap.group, cap.max)) {
                Some(own) => own.owners = changed(own.owners, cap.owners),
                None => self.caps.push(Cap { owners: changed(0, cap.owners), ..*cap }),
            }
        }
        self.caps.retain(|cap| cap.owners > 0);
    }
}
