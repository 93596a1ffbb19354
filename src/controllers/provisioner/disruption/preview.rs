//! The moves that would start now, for a person's command.

use engine::disrupt::{Allowance, DisruptionReason};
use jiff::Timestamp;
use machinist::api::condition::Condition;
use machinist::api::karpenter::{Command, budget};

use super::standing::{STAYS, Standing};
use super::survey::Chosen;
use crate::controllers::inspect::{Kind, Launch, Outlook};
use crate::controllers::provisioner::Provisioning;
use crate::controllers::provisioner::inspect::{shape, subject};
use crate::controllers::provisioner::launch::Source;
use crate::controllers::scheduling::Why;

impl Provisioning {
    pub fn preview_moves(&self, sources: &[Source], unhurried: bool, outlook: &mut Outlook) {
        let (now, machine) = (Timestamp::now(), |standing: &Standing| subject(Kind::Machine, standing.machine.key()));
        let mut allowance = self.allowance(sources, now);
        if unhurried {
            let is_open = |source: &Source| {
                budget(&source.provisioner.annotations).is_ok_and(|budget| budget.allows(1, 0, now) > 0)
            };
            allowance = Allowance {
                pools: sources.iter().map(|source| if is_open(source) { usize::MAX } else { 0 }).collect(),
                fleet: usize::MAX,
            };
        }
        let (standings, chosen) = self.deliberate(sources, allowance, now);
        for standing in &standings {
            let stored = standing.machine.status.conditions.get(STAYS);
            let since =
                |why: &Why| stored.filter(|stored| stored.reason_and_message().0 == why.0).and_then(Condition::since);
            outlook.stays.extend(standing.why.clone().map(|why| (machine(standing), (why.clone(), since(&why)))));
        }
        for Chosen { members, reason, plan } in chosen {
            let members = members.iter().map(|&index| &standings[index]);
            let drift = |first: &Standing| {
                self.drift(&sources[first.source].provisioner, &first.machine)
                    .filter(|_| Command::motive_of(reason) == DisruptionReason::Drifted)
            };
            let cause =
                members.clone().next().and_then(drift).map_or(reason.into(), |differs| format!("drift: {differs}"));
            outlook.stays.extend(
                members.clone().map(|standing| {
                    (machine(standing), ((Outlook::GOES, format!("It is due to go, for {cause}")), None))
                }),
            );
            let old = members.map(|standing| {
                (subject(Kind::Provisioner, sources[standing.source].provisioner.key()), machine(standing))
            });
            outlook.launches.push(Launch {
                cause,
                old: old.collect(),
                new: plan.launches.iter().map(|launch| shape(sources, launch)).collect(),
            });
        }
    }
}
