//! The MachineHealthCheck loop. It passes a verdict on a Machine, and the Machine's owner carries that out.

mod examine;
mod remedy;
mod turns;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Trouble;
use jiff::Timestamp;
use machinist::api::cluster_api::{CheckSpec, CheckStatus, Condition, Machine, MachineHealthCheck, Severity};
use machinist::cluster::{Cache, Error, Key, Locks, Lookup, Reconciler, Requeue, Stored, patch};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::examine::Round;
use self::turns::Turns;
use super::Management;
use super::metadata::Marks;

const ALLOWED: &str = "RemediationAllowed";
const TOO_MANY: &str = "TooManyUnhealthy";
/// A pass looks at every machine of its cluster.
const PACE: Duration = Duration::from_millis(250);

type Check = Arc<Stored<MachineHealthCheck>>;

pub struct Checks {
    management: Arc<Management>,
    cache: Arc<Cache<Stored<MachineHealthCheck>>>,
    queue: Reconciler,
    /// By cluster, so that no two checks take the same turn.
    turns: Locks<Key>,
    started: Mutex<Timestamp>,
    /// When each check's clocks last started anew.
    restarted: Mutex<HashMap<Key, Timestamp>>,
}

impl Checks {
    pub fn new(management: Arc<Management>) -> Arc<Self> {
        let cache = management.health_checks.clone();
        let (turns, started, restarted) = Default::default();
        Arc::new(Self {
            management,
            cache,
            queue: Reconciler::new("machinehealthcheck", PACE),
            turns,
            started,
            restarted,
        })
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        *self.started.lock() = Timestamp::now();
        let this = self.clone();
        self.cache.subscribe(move |change| {
            change
                .versions()
                .filter(|_| change.affects(Stored::intent))
                .for_each(|check| this.queue.trigger(check.key()));
        });
        let this = self.clone();
        self.management
            .families
            .machines
            .subscribe(move |change| change.versions().for_each(|machine| this.wake_for(machine)));
        self.queue
            .run_sized(
                stop,
                |key| self.cache.get(key).map_or(0, |check| check.status.targets.len()),
                |key| self.clone().reconcile(key),
            )
            .await;
    }

    pub fn wake(&self, cluster: &Lookup) {
        self.cache.find(cluster).iter().for_each(|check| self.queue.trigger(check.key()));
    }

    pub fn wake_for(&self, machine: &Stored<Machine>) {
        if let Ok(spec) = &machine.spec {
            self.wake(&Lookup::InCluster(machine.key().sibling(&spec.cluster_name)));
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(mut check) = self.cache.get(&key).filter(|check| !check.deleted && self.management.serves(check))
        else {
            self.restarted.lock().remove(&key);
            return Ok(Requeue::OnChange);
        };
        let spec = match check.spec.clone() {
            Ok(spec) if self.management.is_paused(&check, Some(&spec.cluster_name)) => return Ok(Requeue::OnChange),
            Ok(spec) => spec,
            Err(invalid) => {
                let stop = Condition::fails(ALLOWED, Severity::Error, "InvalidSpec", &invalid.to_string());
                return self.report(&check, check.status.clone(), Some(stop)).await.map(|()| Requeue::OnChange);
            }
        };
        let (cluster, mut marks) = (key.sibling(&spec.cluster_name), Marks::of(&check));
        marks.place(&cluster.name, self.management.cluster_as_owner(&cluster));
        check = self.cache.amend(&check, patch::between(&Marks::of(&check).beside(&()), &marks.beside(&()))).await?;

        let _turn = self.turns.lock(&cluster).await;
        let Some(round) = self.look_twice(&check, &spec).await? else { return Ok(Requeue::OnChange) };
        let (next, failure) = match self.remedy(&check, &spec, &round).await {
            Ok(next) => (next, None),
            Err(Ok(Trouble { reason: cause, message })) => {
                (Requeue::Backoff, Some(Condition::fails(ALLOWED, Severity::Error, cause.as_str(), &message)))
            }
            Err(Err(error)) => return Err(error),
        };
        let status = CheckStatus {
            expected_machines: round.total(),
            current_healthy: round.healthy(),
            remediations_allowed: round.room,
            targets: round.cases.iter().map(|case| case.machine.name().to_owned()).collect(),
            ..check.status.clone()
        };
        self.report(&check, status, round.stop.or(failure)).await.map(|()| next)
    }

    /// A watch that lags may show the first of many failures as the only one. `None` while a cluster is connecting.
    async fn look_twice(&self, check: &Check, spec: &CheckSpec) -> Result<Option<Round>, Error> {
        let restart = || _ = self.restarted.lock().insert(check.key().clone(), Timestamp::now());
        let Some(mut round) = self.examine(check, spec) else { return Ok(None) };
        if round.stop.is_none() && spec.limit() == Ok(None) && check.status.conditions.reason(ALLOWED) == Some(TOO_MANY)
        {
            restart();
            let Some(anew) = self.examine(check, spec) else { return Ok(None) };
            round = anew;
        }
        if !Turns::new(&self.management, spec, &round).are_due() && !self.lacks_a_request(spec, &round).await {
            return Ok(Some(round));
        }
        for target in round.targets() {
            target.nodes.catch_up().await.inspect_err(|_| restart())?;
        }
        self.cache.confirm(check).await?;
        Ok(self.examine(check, spec).map(|round| Round { confirmed: true, ..round }))
    }

    async fn report(&self, check: &Check, mut status: CheckStatus, stop: Option<Condition>) -> Result<(), Error> {
        status.observed_generation = check.generation;
        status.conditions.set(stop.unwrap_or(Condition::holds(ALLOWED)));
        self.cache.set_status(check, &status).await?;
        let [before, now] =
            [&check.status, &status].map(|status| status.conditions.get(ALLOWED).filter(|found| found.is_bad()));
        self.management.families.warn_if_new(
            check,
            before.map(Condition::reason_and_message),
            now.map(Condition::reason_and_message),
        );
        Ok(())
    }
}
