//! Fetching the instance types and the quotas of each class that a pool has asked about.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Trouble;
use engine::schedule::Resources;
use jiff::{Timestamp, TimestampRound, Unit};
use machinist::cloud::catalogue::{Catalogue, NotReady};
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use crate::fleet::Fleet;
use crate::fleet::machine::Machine;
use crate::loops::Loop;

const REFRESH_MINUTES: i64 = 5;
/// How long after a machine has gone its quotas are read again. A driver may answer from a cache before that.
const RELEASE_DELAY: Duration = Duration::from_secs(3);

pub struct CatalogueLoop {
    fleet: Arc<Fleet>,
    reconciler: Reconciler,
}

/// A machine that has no VM yet, with its class and its instance type if it has one of its own.
#[derive(PartialEq)]
struct Launching {
    class: Key,
    instance_type: Option<String>,
}

impl Launching {
    fn of(machine: &dyn Machine) -> Option<Self> {
        if machine.deleted || machine.observed().provider_id.is_some() {
            return None;
        }
        let instance_type = machine.state().launch.as_ref().map(|launch| launch.instance_type.clone());
        Some(Self { class: machine.class()?, instance_type })
    }
}

/// Returns the next moment at which all classes are fetched together, so that a driver can answer them from one set of
/// requests.
fn next_refresh(now: Timestamp) -> Timestamp {
    let rounding = TimestampRound::new().smallest(Unit::Minute).increment(REFRESH_MINUTES).mode(jiff::RoundMode::Ceil);
    engine::time::after(now, Duration::from_secs(1)).round(rounding).unwrap_or(Timestamp::MAX)
}

impl CatalogueLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self { fleet: fleet.clone(), reconciler: Reconciler::new("catalogue", Duration::from_secs(1)) })
    }

    async fn reconcile(self: Arc<Self>, class: Key) -> Result<Requeue, Error> {
        let catalogues = &self.fleet.context.catalogues;
        if !catalogues.begin_fetch(&class) {
            return Ok(Requeue::OnChange);
        }
        // A machine that gets its VM during the fetch may be missing from the report too.
        let mut launching = self.launching();
        let outcome = match self.check(&class).await {
            Ok(()) => self.fetch(&class).await.map_err(NotReady::NoInstanceTypes),
            Err(trouble) => Err(NotReady::Broken(trouble)),
        };
        let mut in_flight = Resources::default();
        if let Some(fetched) = outcome.as_ref().ok().filter(|fetched| !fetched.quotas.is_empty()) {
            launching.extend(self.launching());
            in_flight = self.quota_use(launching.values(), fetched);
        }
        let requeue = if outcome.is_ok() { Requeue::At(next_refresh(Timestamp::now())) } else { Requeue::Backoff };
        catalogues.store(&class, outcome, &in_flight);
        Ok(requeue)
    }

    /// Returns the machines that have no VM yet, by their uids.
    fn launching(&self) -> HashMap<Arc<str>, Launching> {
        let machines = self.fleet.apis.iter().flat_map(|api| api.machines.all());
        machines.filter_map(|machine| Some((machine.id.uid.clone(), Launching::of(&*machine)?))).collect()
    }

    /// Returns what the `machines` take of the quotas together. The `fetched` catalogue is not stored yet.
    fn quota_use<'a>(&self, machines: impl Iterator<Item = &'a Launching>, fetched: &Catalogue) -> Resources {
        let mut total = Resources::default();
        for Launching { class, instance_type } in machines {
            let stored = self.fleet.context.catalogues.with_quotas(class);
            let catalogue = if *class == fetched.class { Some(fetched) } else { stored.as_deref() };
            if let Some(taken) = catalogue.and_then(|catalogue| catalogue.quota_use(instance_type.as_deref())) {
                total.add(taken);
            }
        }
        total
    }

    async fn check(&self, class: &Key) -> Result<(), Trouble> {
        let classes = &self.fleet.context.classes;
        classes.require_served(class)?;
        classes.check(class).await
    }

    async fn fetch(&self, class: &Key) -> Result<Catalogue, Trouble> {
        let classes = &self.fleet.context.classes;
        Catalogue::new(classes, class, classes.driver(class).await?.instance_types().await?)
    }

    /// Takes a new launch off its quotas at once, and has them read again once a machine has gone.
    fn account_for(&self, old: Option<&dyn Machine>, new: Option<&dyn Machine>) {
        let catalogues = &self.fleet.context.catalogues;
        if let Some(launch) =
            new.and_then(Launching::of).filter(|new| old.and_then(Launching::of).as_ref() != Some(new))
            && let Some(catalogue) = catalogues.with_quotas(&launch.class)
            && let Some(taken) = catalogue.quota_use(launch.instance_type.as_deref())
        {
            catalogues.quotas.spend(taken);
        }
        if let (Some(class), None) = (old.and_then(Machine::class), new)
            && catalogues.with_quotas(&class).is_some()
        {
            self.reconciler.trigger_after(&class, RELEASE_DELAY);
        }
    }
}

#[async_trait::async_trait]
impl Loop for CatalogueLoop {
    fn watch(self: Arc<Self>) {
        let context = &self.fleet.context;
        let this = self.clone();
        context.catalogues.requests.subscribe(move |class| this.reconciler.trigger(class));
        let this = self.clone();
        context.classes.subscribe(move |class| this.fleet.context.catalogues.invalidate(class));
        for api in &self.fleet.apis {
            let this = self.clone();
            api.machines.subscribe(move |change| this.account_for(change.old.as_deref(), change.new.as_deref()));
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |class| self.clone().reconcile(class)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_classes_are_fetched_at_the_same_moments() {
        for (now, next) in [("10:00:00", "10:05:00"), ("10:00:03", "10:05:00"), ("10:04:58", "10:05:00")] {
            let at = |time: &str| format!("2030-01-01T{time}Z").parse::<Timestamp>().unwrap();
            assert_eq!(next_refresh(at(now)), at(next));
        }
    }
}
