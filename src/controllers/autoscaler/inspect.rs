//! What the autoscaler would do now.

use std::collections::{HashMap, HashSet};

use engine::autoscale::down::{Verdict, Wait};
use engine::autoscale::up::SkipReason;
use engine::schedule::Seat;
use jiff::Timestamp;
use machinist::api::autoscaler::Sizes;
use machinist::cluster::Lookup;

use super::Autoscaler;
use super::decision::Decision;
use super::groups::Group;
use crate::controllers::inspect::{Kind, Outlook, Placing, Subject};

impl Group {
    fn subject(&self) -> Subject {
        Subject::new(Kind::Deployment, self.deployment.api, &self.deployment.id.key)
    }

    fn backoff(&self, now: Timestamp) -> Option<(String, Option<Timestamp>)> {
        let backoff = self.ledger.backing_off(now)?;
        Some((format!("It is backed off until {:.0}: {}", backoff.until(), backoff.fault.message), Some(backoff.since)))
    }
}

pub struct GroupStanding {
    pub sizes: Sizes,
    pub backoff: Option<(String, Option<Timestamp>)>,
}

impl Autoscaler {
    /// And what is wrong with their annotations.
    pub fn standings(&self) -> (HashMap<Subject, GroupStanding>, Vec<String>) {
        let fleet = self.fleet();
        let standing =
            |group: &Group| (group.subject(), GroupStanding { sizes: group.sizes, backoff: group.backoff(fleet.now) });
        (fleet.groups.iter().map(standing).collect(), fleet.complaints.into_iter().map(|each| each.message).collect())
    }

    pub async fn preview(&self, outlook: &mut Outlook) {
        let mut fleet = self.fleet();
        for group in fleet.groups.iter_mut().filter(|group| group.is_scalable() && group.target < group.sizes.min) {
            let raised = group.view().increased(group.sizes.min - group.target);
            (group.target, group.ledger) = (raised.target, raised.ledger);
            outlook.increases.insert(group.subject(), (group.target, "its minimum size".into()));
        }
        let prospects = self.prospects(&fleet).await;
        let decision = self.decide(&fleet, &prospects, &self.priorities(&fleet, &prospects));
        self.scheduling.pass_on(self.declined(&decision));
        let Decision { snapshot, outcome, groups } = &decision;
        for (group, increase) in
            groups.iter().map(|&index| &fleet.groups[index]).zip(&outcome.increases).filter(|(_, nodes)| **nodes > 0)
        {
            outlook.increases.insert(group.subject(), (group.target + increase, "pending pods".into()));
        }
        for &(pod, seat) in &outcome.plan.seats {
            let placing = match seat {
                Seat::Node(host) => Placing::Fits(snapshot.hosts[host].name().into()),
                Seat::Launch(launch) => Placing::Brings(
                    fleet.groups[groups[outcome.plan.launches[launch].pool]].subject(),
                    "a new node".into(),
                ),
            };
            outlook.place(&snapshot.cast[pod], placing);
        }
        for leftover in &outcome.plan.leftovers {
            let objection = |(index, group): (usize, &Group)| {
                let known = groups.iter().position(|&pool| pool == index);
                let complaint = prospects[index].complaint.as_ref().map(|complaint| complaint.message.clone());
                let why = match known.map(|pool| (outcome.bars[pool], &leftover.obstacles[pool])) {
                    Some((None, obstacle)) => (obstacle.reason().as_str(), obstacle.to_string()),
                    Some((Some(SkipReason::Backoff), _)) => ("Backoff", group.backoff(fleet.now).unwrap_or_default().0),
                    Some((Some(SkipReason::MaxSize), _)) => {
                        ("MaxSize", format!("it is at its maximum size, {}", group.sizes.max))
                    }
                    None | Some((Some(SkipReason::NotReady), _)) => (
                        "NotReady",
                        complaint
                            .or(group.deployment.replicas.clone().err())
                            .unwrap_or("too many of its nodes are not ready".into()),
                    ),
                    Some((Some(bar), _)) => ("ClusterLimit", bar.to_string()),
                };
                (Some(group.subject()), why)
            };
            let refused = Placing::Refused(fleet.groups.iter().enumerate().map(objection).collect());
            leftover.pods.iter().for_each(|&pod| outlook.place(&snapshot.cast[pod], refused.clone()));
        }
        for pod in self.scheduling.target.pods.find(&Lookup::Unbound).iter().filter(|pod| pod.is_unschedulable()) {
            if pod.needs.priority < self.settings.priority_cutoff {
                outlook.place(
                    pod,
                    Placing::Refused(vec![(
                        None,
                        ("Expendable", "its priority is too low for a group to grow".into()),
                    )]),
                );
            } else if fleet.now < self.ripens(pod) {
                outlook.place(
                    pod,
                    Placing::Refused(vec![(
                        None,
                        ("Waiting", format!("its scale-up is delayed until {:.0}", self.ripens(pod))),
                    )]),
                );
            }
        }

        for finding in self.find_unneeded(&fleet, &HashSet::new()) {
            let (group, since) = (&fleet.groups[finding.group], finding.since.filter(|_| finding.fate.is_ok()));
            let why = match finding.fate {
                Err(why) => why,
                Ok(Verdict::Waits(Wait::Unneeded(until))) => {
                    ("Waiting", format!("It is unneeded, and goes at {until:.0} if it stays so"))
                }
                Ok(Verdict::Waits(Wait::Resting(until))) => {
                    ("Waiting", format!("It is unneeded, but a --scale-down-delay lasts until {until:.0}"))
                }
                Ok(Verdict::Waits(Wait::GroupMinimum)) => {
                    ("NodeGroupMinSizeReached", "It is unneeded, but others take its group to its minimum".into())
                }
                Ok(Verdict::Waits(Wait::ClusterMinimum)) => {
                    ("ClusterLimit", "It is unneeded, but the cluster is at its least cores or memory".into())
                }
                Ok(Verdict::Waits(Wait::Turn)) => {
                    ("Waiting", "It is unneeded, and waits for other removals to end".into())
                }
                Ok(_) if outlook.increases.contains_key(&group.subject()) => {
                    ("Waiting", "It is unneeded, but its group is about to grow".into())
                }
                Ok(_) => (Outlook::GOES, "It is unneeded, and due to go".into()),
            };
            let machine =
                Subject::new(Kind::Machine, group.deployment.api, &group.deployment.machines[finding.member].key);
            outlook.stays.insert(machine, (why, since));
        }
    }
}
