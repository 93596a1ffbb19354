//! Leader election on one Lease or several, with no permissions but get, create and update.
//!
//! No clocks are compared. A standby takes a Lease that it has seen unchanged for its whole duration, and the leader
//! stops writing well before that.

use std::time::Duration;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{Cluster, Error, Fence, Key};

const LEASE_SECONDS: i32 = 15;
/// How long after sending a renewal the leader may write. The rest of the lease's duration lets writes in flight
/// finish.
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RENEW_PERIOD: Duration = Duration::from_secs(2);
const RETRY_PERIOD: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Election {
    /// One lock for each Lease. The leader holds all of the Leases.
    locks: Vec<LeaseLock>,
    fence: Fence,
}

struct LeaseLock {
    cluster: Cluster,
    api: Api<Lease>,
    key: Key,
    identity: String,
    /// The Lease as we last read or wrote it.
    lease: Option<Lease>,
    /// When we first read this version of the Lease, or sent the write that made it.
    observed_at: Instant,
}

#[derive(Debug, thiserror::Error)]
pub enum LeadershipLost {
    #[error("lost the leadership: the Lease {0} was not renewed in time")]
    Expired(Key),
    #[error("lost the leadership: another manager holds the Lease {0}")]
    Replaced(Key),
}

impl Election {
    /// Prepares an election, and closes the `fence` until this manager leads.
    pub fn new(cluster: &Cluster, leases: Vec<Key>, fence: Fence) -> Self {
        fence.close();
        let identity = format!("{}_{}", rustix::system::uname().nodename().to_string_lossy(), uuid::Uuid::new_v4());
        let lock = |key: Key| LeaseLock {
            cluster: cluster.unfenced(REQUEST_TIMEOUT),
            api: Api::namespaced(cluster.client(), &key.namespace),
            key,
            identity: identity.clone(),
            lease: None,
            observed_at: Instant::now(),
        };
        Self { locks: leases.into_iter().map(lock).collect(), fence }
    }

    /// Waits to become the leader. It fails only if the API server refuses the very first try.
    pub async fn campaign(&mut self) -> Result<(), Error> {
        let mut first = true;
        let mut last_message = String::new();
        loop {
            let message = match self.try_to_acquire().await {
                Ok(None) => break,
                Ok(Some(taken)) => {
                    format!("standing by: {} holds the Lease {}", taken.holder().unwrap_or_default(), taken.key)
                }
                Err(error) if first && (error.is_forbidden() || error.is_not_found()) => return Err(error),
                Err(error) => format!("standing by: {error}"),
            };
            if message != last_message {
                info!("{message}");
            }
            first = false;
            last_message = message;
            sleep(RETRY_PERIOD).await;
        }
        for lock in &self.locks {
            info!(identity = lock.identity, "holding the Lease {}", lock.key);
        }
        Ok(())
    }

    /// Renews the Leases until that fails, and returns why the leadership was lost.
    pub async fn hold(&mut self) -> LeadershipLost {
        let mut pause = RENEW_PERIOD;
        loop {
            let (deadline, oldest) = self.deadline();
            self.fence.open_until(deadline);
            let renewal = async {
                sleep(pause).await;
                let renewals = self.locks.iter_mut().map(async |lock| lock.renew().await.map(|ours| (ours, &lock.key)));
                self.fence.pass(join_all(renewals)).await
            };
            let Ok(Ok(renewals)) = timeout_at(deadline, renewal).await else {
                self.fence.close();
                return LeadershipLost::Expired(oldest);
            };
            pause = RENEW_PERIOD;
            for renewal in renewals {
                match renewal {
                    Ok((true, _)) => {}
                    Ok((false, lost)) => {
                        self.fence.close();
                        return LeadershipLost::Replaced(lost.clone());
                    }
                    Err(error) => {
                        warn!("{error}");
                        pause = RETRY_PERIOD;
                    }
                }
            }
        }
    }

    /// Releases the Leases, so that a standby can take over at once.
    pub async fn resign(self) {
        self.fence.close();
        let released = join_all(self.locks.into_iter().map(LeaseLock::release)).await;
        for error in released.into_iter().filter_map(Result::err) {
            warn!("{error}");
        }
    }

    /// Returns when the leadership ends without another renewal, and the Lease that expires first.
    fn deadline(&self) -> (Instant, Key) {
        let oldest = self.locks.iter().min_by_key(|lock| lock.observed_at).expect("there is a Lease");
        (oldest.observed_at + RENEW_DEADLINE, oldest.key.clone())
    }

    /// Acquires all the Leases or none, since holding only some would stop part of another controller. Returns a Lease
    /// that another manager holds, or `None` on success.
    async fn try_to_acquire(&mut self) -> Result<Option<&LeaseLock>, Error> {
        let stored = try_join_all(self.locks.iter_mut().map(LeaseLock::observe)).await?;
        if let Some(taken) = self.locks.iter().position(|lock| !lock.is_free()) {
            return Ok(Some(&self.locks[taken]));
        }
        // Claim the Leases in order, so that if two managers try at once, the loser gets none.
        for (lock, stored) in self.locks.iter_mut().zip(stored) {
            lock.claim(stored).await?;
        }
        self.fence.open_until(self.deadline().0);
        Ok(None)
    }
}

impl LeaseLock {
    async fn observe(&mut self) -> Result<Option<Lease>, Error> {
        let stored = self.read().await?;
        // Deleting the Lease does not stop its holder, so the version that we saw last still has to expire.
        if stored.is_some() && stored != self.lease {
            self.lease.clone_from(&stored);
            self.observed_at = Instant::now();
        }
        Ok(stored)
    }

    fn is_free(&self) -> bool {
        let seconds = self.lease.as_ref().and_then(|lease| lease.spec.as_ref()?.lease_duration_seconds);
        let duration = Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
        self.holder().is_none() || self.is_ours() || self.observed_at.elapsed() >= duration
    }

    async fn release(mut self) -> Result<(), Error> {
        // A renewal may have been cut short, so our copy may be behind.
        self.lease = self.read().await?;
        if self.is_ours() { self.write(self.lease.clone(), None).await } else { Ok(()) }
    }

    /// Renews the Lease, and returns whether it is still ours.
    async fn renew(&mut self) -> Result<bool, Error> {
        match self.claim(self.lease.clone()).await {
            Err(error) if error.is_conflict() => {}
            outcome => return outcome.map(|()| true),
        }
        // The response to an earlier renewal was lost, or someone has edited, deleted or taken the Lease.
        self.lease = self.read().await?;
        if self.lease.is_some() && !self.is_ours() {
            return Ok(false);
        }
        self.claim(self.lease.clone()).await.map(|()| true)
    }

    async fn claim(&mut self, stored: Option<Lease>) -> Result<(), Error> {
        let sent = Instant::now();
        self.write(stored, Some(self.identity.clone())).await?;
        self.observed_at = sent;
        Ok(())
    }

    async fn read(&self) -> Result<Option<Lease>, Error> {
        self.cluster.read(|| format!("get Lease {}", self.key), self.api.get_opt(&self.key.name)).await
    }

    /// Sets the Lease's holder. The write fails if the Lease is no longer the `stored` version.
    async fn write(&mut self, stored: Option<Lease>, holder: Option<String>) -> Result<(), Error> {
        let exists = stored.is_some();
        let metadata = ObjectMeta { name: Some(self.key.name.to_string()), ..ObjectMeta::default() };
        let mut lease = stored.unwrap_or(Lease { metadata, spec: None });
        let before = lease.spec.take().unwrap_or_default();
        let now = Some(MicroTime(Timestamp::now()));
        let taken_over = holder.is_some() && before.holder_identity != holder;
        lease.spec = Some(LeaseSpec {
            holder_identity: holder,
            lease_duration_seconds: Some(LEASE_SECONDS),
            acquire_time: if taken_over { now.clone() } else { before.acquire_time },
            renew_time: now,
            lease_transitions: Some(
                before.lease_transitions.map_or(0, |count| count.saturating_add(taken_over.into())),
            ),
            ..before
        });
        let params = PostParams::default();
        let request = async {
            if exists {
                self.api.replace(&self.key.name, &params, &lease).await
            } else {
                self.api.create(&params, &lease).await
            }
        };
        self.lease = Some(self.cluster.write(|| format!("write Lease {}", self.key), request).await?);
        Ok(())
    }

    fn holder(&self) -> Option<&str> {
        self.lease.as_ref()?.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
    }

    fn is_ours(&self) -> bool {
        self.holder() == Some(&self.identity)
    }
}
