//! Provisioners as a person is shown them, and what they would do now.

use std::sync::Arc;

use engine::schedule::{self, Seat};
use jiff::Timestamp;
use machinist::api::condition::READY;
use machinist::api::crds::Api;
use machinist::api::karpenter::{self, budget, names, resources};
use machinist::cluster::{Cache, Key, Stored};

use super::inline::{new_class, read_inline};
use super::launch::Source;
use super::status::LAUNCHES_FAILING;
use super::supply::usage;
use super::{Karpenter, Provisioning};
use crate::controllers::inspect::{Inspected, Kind, Launch, Machine, Outlook, Placing, Provisioner, Shape, Subject};
use crate::controllers::scheduling::catalogue::Lack;

pub(super) fn subject(kind: Kind, key: &Key) -> Subject {
    Subject::new(kind, Api::Provisioner, key)
}

pub(super) fn shape(sources: &[Source], launch: &schedule::Launch) -> (Subject, Shape) {
    let source = &sources[launch.pool];
    let offering = source.supply.offering(launch.instance_type, launch.offering);
    (
        subject(Kind::Provisioner, source.provisioner.key()),
        Shape { instance_type: offering.instance_type, zone: offering.zone, price: Some(launch.price) },
    )
}

impl Inspected for Karpenter {
    fn machines(&self) -> Vec<Machine> {
        self.shared.machines.all().iter().map(|machine| self.inspect_machine(machine)).collect()
    }

    fn provisioners(&self) -> Vec<Provisioner> {
        self.shared.served().iter().map(|provisioner| self.inspect(provisioner)).collect()
    }
}

impl Karpenter {
    pub fn provisioner_cache(&self) -> &Cache<Stored<karpenter::Provisioner>> {
        &self.shared.provisioners
    }

    /// Holds the class that an inline provider would become.
    pub fn assume_class(&self, provisioner: &Key) -> Result<(), machinist::api::Invalid> {
        let Some(provisioner) = self.shared.provisioners.get(provisioner) else { return Ok(()) };
        let Some(inline) = provisioner.spec.as_ref().ok().and_then(|spec| spec.provider.as_ref()) else {
            return Ok(());
        };
        let class = new_class(read_inline(inline)?, &provisioner, &self.shared.class_of(&provisioner)?);
        machinist::api::read("spec.provider", &class).map(|class| self.shared.context.classes.cache.assume(class))
    }

    fn inspect_machine(&self, stored: &Stored<karpenter::Machine>) -> Machine {
        let machine = self.machine_loop.inspect(Api::Provisioner, stored);
        let shape = stored.launch().map(|launch| Shape {
            instance_type: launch.instance_type,
            zone: launch.zone,
            price: Some(launch.price_micros),
        });
        Machine { shape: shape.unwrap_or_default(), ..machine }
    }

    fn inspect(&self, stored: &Arc<Stored<karpenter::Provisioner>>) -> Provisioner {
        let (shared, conditions) = (&self.shared, &stored.status.conditions);
        let mut machines = shared.machines_of(stored.key());
        machines.sort_by_key(|machine| (machine.created, machine.key().clone()));
        let budget = budget(&stored.annotations);
        let reported =
            [conditions.get(READY).filter(|ready| ready.status == "False"), conditions.get(LAUNCHES_FAILING)];
        let mut problems: Vec<_> = reported
            .into_iter()
            .flatten()
            .map(|found| (found.reason_and_message().1.to_owned(), found.since()))
            .collect();
        let unusable = match shared.supply(stored) {
            Err(Lack::Trouble(trouble)) => Some(trouble.message),
            _ => None,
        };
        if problems.is_empty() {
            problems.extend(unusable.clone().map(|why| (why, None)));
        }
        problems.extend(budget.as_ref().err().map(|invalid| (invalid.to_string(), None)));
        let limits = stored.spec.iter().flat_map(|spec| &spec.limits).next_back();
        Provisioner {
            subject: subject(Kind::Provisioner, stored.key()),
            created: stored.created,
            problems,
            unusable,
            paused: stored.is_marked(names::PAUSED),
            budget: budget.map_or(0, |budget| budget.allows(shared.budgeted(stored.key()).len(), 0, Timestamp::now())),
            limits: limits.map(|limits| resources(&limits.resources)).unwrap_or_default(),
            usage: usage(&machines),
            machines: machines
                .iter()
                .map(|machine| (self.inspect_machine(machine), shared.drift(stored, machine)))
                .collect(),
        }
    }

    /// With `unhurried`, budgets are taken to allow all in the end, unless they allow nothing.
    pub fn preview(&self, outlook: &mut Outlook, unhurried: bool) {
        if let Ok((sources, _)) = self.shared.sources() {
            self.shared.preview_launches(&sources, outlook);
            self.shared.preview_moves(&sources, unhurried, outlook);
        }
    }
}

impl Provisioning {
    fn preview_launches(&self, sources: &[Source], outlook: &mut Outlook) {
        let snapshot = self.snapshot(sources.iter().map(|source| source.supply.pool.clone()).collect(), false);
        let plan = schedule::plan(&snapshot.problem());
        let new: Vec<_> = plan.launches.iter().map(|launch| shape(sources, launch)).collect();
        for &(pod, seat) in &plan.seats {
            let placing = match seat {
                Seat::Node(host) => Placing::Fits(snapshot.hosts[host].name().into()),
                Seat::Launch(launch) => Placing::Brings(new[launch].0.clone(), format!("a new {}", new[launch].1)),
            };
            outlook.place(&snapshot.cast[pod], placing);
        }
        let unusable = self.served().into_iter().filter_map(|provisioner| match self.supply(&provisioner) {
            Err(Lack::Trouble(trouble)) => {
                Some((Some(subject(Kind::Provisioner, provisioner.key())), ("NotReady", trouble.message)))
            }
            _ => None,
        });
        let unusable: Vec<_> = unusable.collect();
        for leftover in &plan.leftovers {
            let objections = sources.iter().zip(&leftover.obstacles).map(|(source, obstacle)| {
                (
                    Some(subject(Kind::Provisioner, source.provisioner.key())),
                    (obstacle.reason().as_str(), obstacle.to_string()),
                )
            });
            let refused = Placing::Refused(objections.chain(unusable.iter().cloned()).collect());
            leftover.pods.iter().for_each(|&pod| outlook.place(&snapshot.cast[pod], refused.clone()));
        }
        for (pod, why) in &snapshot.unserved {
            outlook.placings.insert(pod.id.uid.clone(), Placing::Refused(vec![(None, ("Unserved", why.clone()))]));
        }
        outlook.launches.push(Launch { cause: "pending pods".into(), new, old: Vec::new() });
    }
}
