//! The state of one node group: its nodes, its upcoming nodes, and the failed scale-up that it has to take back.

use std::time::Duration;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};

use super::health::{Counts, NodeState, Tolerance};
use super::{BackoffPolicy, ErrorInfo, ScalingHistory};
use crate::count;
use crate::time::{after, deadline};

/// The clock skew to allow, because the API server's clock dates Machines and our own clock dates requests.
pub const MAX_CLOCK_SKEW: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Member {
    pub created: Timestamp,
    pub going: bool,
    /// Whether the machine controller has done all that a new machine needs.
    pub set_up: bool,
    pub node: Option<NodeState>,
    /// The error with which the cloud refuses to create the machine's VM.
    pub error: Option<ErrorInfo>,
    /// Whether the machine is held up because its driver is down or its class is wrong.
    pub held: bool,
}

impl Member {
    pub fn has_joined(&self) -> bool {
        !self.going && self.set_up && self.node.is_some_and(|node| !matches!(node, NodeState::NotStarted(_)))
    }

    fn is_unregistered(&self) -> bool {
        !self.going && self.node.is_none()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Group<'a> {
    pub name: &'a str,
    pub target: u32,
    pub min: u32,
    pub members: &'a [Member],
    pub history: &'a ScalingHistory,
    pub provision_time: Duration,
    /// The time since which the group has had fewer machines than its target.
    pub short_since: Option<Timestamp>,
    pub now: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    InProgress,
    Unhealthy,
    Backoff,
    None,
}

/// The nodes that pods may wait for.
#[derive(Debug, PartialEq, Eq)]
pub struct Upcoming {
    /// The upcoming nodes that have a Machine, as indexes into [`Group::members`].
    pub members: Vec<usize>,
    /// The number of upcoming nodes that have no Machine yet.
    pub without_machine: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Resize {
    pub target: u32,
    /// The members to delete with this resize.
    pub dismissed: Vec<usize>,
    pub history: ScalingHistory,
}

impl Group<'_> {
    pub fn joined(&self) -> u32 {
        count(self.members.iter().filter(|member| member.has_joined()))
    }

    fn without_machine(&self) -> u32 {
        self.target.saturating_sub(count(self.members.iter().filter(|member| !member.going)))
    }

    /// Returns how many of the machines that the autoscaler requested have not joined yet.
    fn outstanding(&self) -> u32 {
        self.history.request.map_or(0, |request| {
            let goal = request.joined_before.saturating_add(request.machines).min(self.target);
            goal.saturating_sub(self.joined()).min(request.machines)
        })
    }

    fn due(&self, member: &Member) -> Timestamp {
        deadline(member.created, self.provision_time)
    }

    fn request_due(&self) -> Option<Timestamp> {
        let request = self.history.request?;
        Some(after(self.history.last_increase.unwrap_or(request.since), self.provision_time))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        for node in self.members.iter().filter_map(|member| member.node) {
            counts.add(node);
        }
        for member in self.members.iter().filter(|member| member.is_unregistered() && member.error.is_none()) {
            if self.now < self.due(member) {
                counts.unregistered += 1;
            } else {
                counts.long_unregistered += 1;
            }
        }
        let waiting = self.members.iter().filter(|member| !member.going && !member.has_joined());
        let own = [
            self.request_due(),
            self.history.backoff.as_ref().map(super::Backoff::until),
            self.short_since.map(|since| after(since, self.provision_time)),
        ];
        let moments = waiting.map(|member| self.due(member)).chain(own.into_iter().flatten());
        for moment in moments.filter(|moment| self.now < *moment) {
            counts.expect_change(moment);
        }
        counts
    }

    pub fn is_healthy(&self, tolerance: Tolerance) -> bool {
        let counts = self.counts();
        let floor = self.target.saturating_sub(counts.long_unregistered).saturating_sub(self.outstanding());
        if self.members.is_empty() { floor == 0 } else { tolerance.admits_group(counts, floor) }
    }

    pub fn activity(&self, tolerance: Tolerance) -> Activity {
        let Upcoming { members, without_machine } = self.upcoming();
        if self.outstanding() > 0 && (without_machine > 0 || !members.is_empty()) {
            Activity::InProgress
        } else if !self.is_healthy(tolerance) {
            Activity::Unhealthy
        } else if self.history.backing_off(self.now).is_some() {
            Activity::Backoff
        } else {
            Activity::None
        }
    }

    /// Returns the upcoming nodes. A rollout's surge is not among them: its room is for the pods of an old machine.
    pub fn upcoming(&self) -> Upcoming {
        let is_coming = |member: &Member| {
            !member.going && !member.has_joined() && member.error.is_none() && self.now < self.due(member)
        };
        let max_upcoming = self.target.saturating_sub(self.joined()) as usize;
        let is_within_provision_time =
            self.short_since.is_none_or(|since| self.now < after(since, self.provision_time));
        let expects = self.history.backing_off(self.now).is_none()
            && (is_within_provision_time || self.history.request.is_some());
        Upcoming {
            members: self.members.iter().positions(is_coming).take(max_upcoming).collect(),
            without_machine: if expects { self.without_machine() } else { 0 },
        }
    }

    /// Returns how many machines the group may add now, if the cloud has refused it one and has given it none since.
    pub fn probe_allowance(&self, policy: BackoffPolicy) -> Option<u32> {
        let ScalingHistory { request, backoff, last_increase, .. } = self.history;
        let refusal = backoff.as_ref().filter(|last| last.fault.code != ErrorInfo::TIMEOUT)?;
        let has_recovered = (request.is_none() && *last_increase > Some(refusal.since))
            || self.members.iter().any(|member| member.created > refusal.since && member.node.is_some());
        (!has_recovered && self.now < after(refusal.since, policy.reset_after)).then(|| request.is_none().into())
    }

    pub fn increased(&self, machines: u32) -> Resize {
        let mut history = self.history.clone();
        history.increase(machines, self.joined(), self.now);
        Resize { target: self.target.saturating_add(machines), dismissed: Vec::new(), history }
    }

    /// Returns the resize that the group needs regardless of pods: growing to its minimum, or closing a scale-up
    /// request that has succeeded or failed.
    ///
    /// Only machines that the autoscaler requested are ever taken back. A failing rollout would otherwise shrink the
    /// group to nothing.
    pub fn correction(&self, policy: BackoffPolicy) -> Option<Resize> {
        if self.target < self.min {
            return Some(self.increased(self.min - self.target));
        }
        let mut request = self.history.request?;
        let outstanding = self.outstanding();
        let mut resize = Resize { target: self.target, dismissed: Vec::new(), history: self.history.clone() };
        resize.history.request = None;
        if outstanding == 0 {
            return Some(resize);
        }
        let is_overdue = self.request_due().is_some_and(|due| due <= self.now);
        let has_failed = |member: &Member| {
            member.is_unregistered()
                && after(member.created, MAX_CLOCK_SKEW) >= request.since
                && (member.error.is_some() || is_overdue || self.due(member) <= self.now)
        };
        let failed = self.members.iter().positions(has_failed).collect_vec();
        let error = failed.iter().find_map(|&index| self.members[index].error.clone());
        if !is_overdue && failed.is_empty() {
            return None;
        }
        resize.history.fail(error.unwrap_or_else(|| self.timeout()), policy, self.now);

        let removable = failed.into_iter().filter(|&index| !self.members[index].held);
        let taken = outstanding
            .min(self.target - self.min)
            .min(count(removable.clone()).saturating_add(self.without_machine()));
        resize.target = self.target - taken;
        resize.dismissed = removable.take(taken as usize).collect();
        request.machines -= taken;
        if !is_overdue && taken < outstanding {
            resize.history.request = Some(request);
        }
        (resize.history != *self.history).then_some(resize)
    }

    fn timeout(&self) -> ErrorInfo {
        let waited = SignedDuration::try_from(self.provision_time).unwrap_or(SignedDuration::MAX);
        ErrorInfo::new(ErrorInfo::TIMEOUT, &format!("Scale-up timed out for node group {} after {waited:#}", self.name))
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::POLICY;
    use super::*;
    use crate::time::at;

    const TOLERANCE: Tolerance = Tolerance { count: 3, share: 450_000 };

    /// Builds one member for each letter: `r` ready, `u` unready, `b` booting, `n` registered but not started, `f`
    /// failed for lack of capacity, `h` held, `g` being deleted, `O` failed before the request.
    fn members(letters: &str) -> Vec<Member> {
        let member = |letter| Member {
            created: at(if "ruO".contains(letter) { 0 } else { 1000 }),
            going: letter == 'g',
            set_up: "rug".contains(letter),
            node: match letter {
                'r' => Some(NodeState::Ready),
                'u' => Some(NodeState::Unready { lacks_resource: false }),
                'n' => Some(NodeState::NotStarted(at(5000))),
                'g' => Some(NodeState::BeingDeleted),
                _ => None,
            },
            error: "fO".contains(letter).then(|| ErrorInfo::new("ResourceExhausted", "")),
            held: letter == 'h',
        };
        letters.chars().map(member).collect()
    }

    fn group<'a>(target: u32, members: &'a [Member], history: &'a ScalingHistory, now: i64) -> Group<'a> {
        let provision_time = super::super::RULES.provision_time;
        Group { name: "pool", target, min: 1, members, history, provision_time, short_since: None, now: at(now) }
    }

    fn asked(machines: u32, joined: u32) -> ScalingHistory {
        let mut history = ScalingHistory::default();
        if machines > 0 {
            history.increase(machines, joined, at(1000));
        }
        history
    }

    #[test]
    fn a_group_that_the_cloud_has_refused_gets_one_machine_until_one_has_come() {
        for (case, code, letters, machines, expected) in [
            ("after the backoff", "ResourceExhausted", "r", 0, Some(1)),
            ("while the probe boots", "ResourceExhausted", "rb", 1, Some(0)),
            ("once it has a Node", "ResourceExhausted", "rn", 1, None),
            ("a timeout is no refusal", ErrorInfo::TIMEOUT, "r", 0, None),
        ] {
            let mut history = asked(machines, 1);
            history.fail(ErrorInfo::new(code, ""), POLICY, at(100));
            assert_eq!(group(2, &members(letters), &history, 1001).probe_allowance(POLICY), expected, "{case}");
        }
    }

    #[test]
    fn f18_only_what_was_asked_for_and_has_failed_is_taken_back() {
        const FULL: Option<&str> = Some("ResourceExhausted");
        for (letters, target, machines, now, expected) in [
            ("rbb", 3, 2, 1001, None),
            ("rbf", 3, 2, 1001, Some((2, vec![2], FULL, true))),
            ("rf", 5, 4, 1001, Some((1, vec![1], FULL, false))),
            ("rrr", 3, 2, 1001, Some((3, vec![], None, false))),
            ("rbn", 3, 2, 1900, Some((2, vec![1], Some("timeout"), false))),
            ("rh", 2, 1, 1900, Some((2, vec![], Some("timeout"), false))),
            ("r", 3, 2, 1900, Some((1, vec![], Some("timeout"), false))),
            ("rOb", 3, 1, 1001, None),
            // A rollout whose machines fail, without and with an increase.
            ("rff", 2, 0, 1001, None),
            ("rfff", 3, 1, 1001, Some((2, vec![1], FULL, false))),
            // A group at or below its minimum size.
            ("", 0, 0, 1001, Some((1, vec![], None, true))),
            ("f", 1, 1, 1001, Some((1, vec![], FULL, true))),
        ] {
            let members = members(letters);
            let history = asked(machines, letters.starts_with('r').into());
            let resize = group(target, &members, &history, now).correction(POLICY);
            let outcome = resize.as_ref().map(|Resize { target, dismissed, history }| {
                let code = history.backoff.as_ref().map(|backoff| backoff.fault.code.as_str());
                (*target, dismissed.clone(), code, history.request.is_some())
            });
            assert_eq!(outcome, expected, "{letters}");
            if let Some(Resize { target, dismissed, history }) = resize {
                let mut members = members.clone();
                for index in dismissed {
                    members[index].going = true;
                }
                assert_eq!(group(target, &members, &history, now).correction(POLICY), None, "{letters} again");
            }
        }
    }

    #[test]
    fn pods_wait_only_for_machines_that_may_still_come() {
        for (letters, target, now, coming, without_machine) in
            [("rbnfg", 5, 1001, vec![1, 2], 1), ("rub", 2, 1001, vec![], 0), ("rbn", 4, 1902, vec![], 0)]
        {
            let members = members(letters);
            let history = ScalingHistory::default();
            let group = Group { short_since: Some(at(1000)), ..group(target, &members, &history, now) };
            assert_eq!(group.upcoming(), Upcoming { members: coming, without_machine }, "{letters}");
        }
    }

    #[test]
    fn the_activity_is_the_first_that_fits() {
        for (letters, target, machines, failed, expected) in [
            ("bbbbb", 5, 5, true, Activity::InProgress),
            ("", 1, 1, false, Activity::InProgress),
            ("", 1, 0, false, Activity::Unhealthy),
            ("uuuur", 5, 0, true, Activity::Unhealthy),
            ("f", 1, 1, true, Activity::Backoff),
            ("uuur", 4, 0, false, Activity::None),
        ] {
            let members = members(letters);
            let mut history = asked(machines, 0);
            if failed {
                history.fail(ErrorInfo::new("", ""), POLICY, at(1000));
            }
            assert_eq!(group(target, &members, &history, 1001).activity(TOLERANCE), expected, "{letters}");
        }
    }
}
