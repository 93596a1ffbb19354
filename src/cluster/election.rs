//! Leader election on a Lease, with no rights but get, create and update.
//!
//! No clocks are compared. A standby takes a Lease that it has seen unchanged for its whole duration, and the leader
//! stops writing well before that.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use super::{Cluster, Error, Fence, Key};

const LEASE_SECONDS: i32 = 15;
/// How long after sending a renewal the leader may write. The rest of the lease is for writes on their way.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Election {
    cluster: Cluster,
    api: Api<Lease>,
    key: Key,
    identity: String,
    fence: Fence,
    /// As we last saw or wrote it.
    lease: Option<Lease>,
    /// When we first saw it so, or sent it.
    since: Instant,
}

#[derive(Debug, thiserror::Error)]
pub enum Deposed {
    #[error("lost the leadership: the Lease {0} was not renewed in time")]
    Expired(Key),
    #[error("lost the leadership: another manager holds the Lease {0}")]
    Replaced(Key),
}

impl Election {
    /// Closes the `fence` until this manager leads.
    pub fn new(cluster: &Cluster, key: Key, fence: Fence) -> Self {
        fence.close();
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            cluster: cluster.side_lane(REQUEST_TIMEOUT),
            api: Api::namespaced(cluster.client(), &key.namespace),
            key,
            identity: format!("{host}_{}", uuid::Uuid::new_v4()),
            fence,
            lease: None,
            since: Instant::now(),
        }
    }

    /// Waits to become the leader. It fails only if the API server refuses the very first try.
    pub async fn campaign(&mut self) -> Result<(), Error> {
        let (mut first, mut said) = (true, String::new());
        loop {
            let news = match self.try_to_acquire().await {
                Ok(true) => break,
                Ok(false) => format!("standing by: {} holds the Lease {}", self.holder().unwrap_or_default(), self.key),
                Err(error) if first && (error.is_forbidden() || error.is_not_found()) => return Err(error),
                Err(error) => format!("standing by: {error}"),
            };
            if news != said {
                info!("{news}");
            }
            (first, said) = (false, news);
            sleep(LOOK_EVERY).await;
        }
        info!(identity = self.identity, "holding the Lease {}", self.key);
        Ok(())
    }

    /// Renews the Lease for as long as that works.
    pub async fn hold(&mut self) -> Deposed {
        let mut pause = RENEW_EVERY;
        loop {
            let deadline = self.since + TERM;
            let renewal = async {
                sleep(pause).await;
                self.fence.clone().pass(self.renew()).await
            };
            pause = match timeout_at(deadline, renewal).await {
                Ok(Ok(Ok(true))) => RENEW_EVERY,
                Ok(Ok(Err(error))) => {
                    warn!("{error}");
                    LOOK_EVERY
                }
                lost => {
                    self.fence.close();
                    let replaced = matches!(lost, Ok(Ok(_)));
                    return if replaced {
                        Deposed::Replaced(self.key.clone())
                    } else {
                        Deposed::Expired(self.key.clone())
                    };
                }
            };
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(mut self) {
        self.fence.close();
        let released = async {
            // A renewal may have been cut short, so our copy may be behind.
            self.lease = self.read().await?;
            if self.is_ours() { self.write(self.lease.clone(), None).await } else { Ok(()) }
        };
        if let Err(error) = released.await {
            warn!("{error}");
        }
    }

    async fn try_to_acquire(&mut self) -> Result<bool, Error> {
        let stored = self.read().await?;
        // Deleting the Lease does not stop its holder, so what we saw last still has to run out.
        if stored.is_some() && stored != self.lease {
            (self.lease, self.since) = (stored.clone(), Instant::now());
        }
        let seconds = self.lease.as_ref().and_then(|lease| lease.spec.as_ref()?.lease_duration_seconds);
        let expired =
            self.since.elapsed() >= Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
        let free = self.holder().is_none() || self.is_ours() || expired;
        if free {
            self.claim(stored).await?;
        }
        Ok(free)
    }

    /// Whether the Lease is still ours.
    async fn renew(&mut self) -> Result<bool, Error> {
        match self.claim(self.lease.clone()).await {
            Err(error) if error.is_stale() => {}
            outcome => return outcome.map(|()| true),
        }
        // The answer to an earlier renewal was lost, or someone has edited, deleted or taken it.
        self.lease = self.read().await?;
        if self.lease.is_some() && !self.is_ours() {
            return Ok(false);
        }
        self.claim(self.lease.clone()).await.map(|()| true)
    }

    async fn claim(&mut self, stored: Option<Lease>) -> Result<(), Error> {
        let sent = Instant::now();
        self.write(stored, Some(self.identity.clone())).await?;
        self.since = sent;
        self.fence.open_until(sent + TERM);
        Ok(())
    }

    async fn read(&self) -> Result<Option<Lease>, Error> {
        self.cluster.read(|| format!("get Lease {}", self.key), self.api.get_opt(&self.key.name)).await
    }

    /// It applies only to the `stored` version.
    async fn write(&mut self, stored: Option<Lease>, holder: Option<String>) -> Result<(), Error> {
        let exists = stored.is_some();
        let metadata = ObjectMeta { name: Some(self.key.name.to_string()), ..ObjectMeta::default() };
        let mut lease = stored.unwrap_or(Lease { metadata, spec: None });
        let (before, now) = (lease.spec.take().unwrap_or_default(), Some(MicroTime(Timestamp::now())));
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
