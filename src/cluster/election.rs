//! Leader election on one Lease or several, with no rights but get, create and update.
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
/// How long after sending a renewal the leader may write. The rest of the lease is for writes on their way.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Election {
    /// The leader holds all of them.
    seats: Vec<Seat>,
    fence: Fence,
}

struct Seat {
    cluster: Cluster,
    api: Api<Lease>,
    key: Key,
    identity: String,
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
    pub fn new(cluster: &Cluster, leases: Vec<Key>, fence: Fence) -> Self {
        fence.close();
        let identity = format!("{}_{}", rustix::system::uname().nodename().to_string_lossy(), uuid::Uuid::new_v4());
        let seat = |key: Key| Seat {
            cluster: cluster.side_lane(REQUEST_TIMEOUT),
            api: Api::namespaced(cluster.client(), &key.namespace),
            key,
            identity: identity.clone(),
            lease: None,
            since: Instant::now(),
        };
        Self { seats: leases.into_iter().map(seat).collect(), fence }
    }

    /// Waits to become the leader. It fails only if the API server refuses the very first try.
    pub async fn campaign(&mut self) -> Result<(), Error> {
        let (mut first, mut said) = (true, String::new());
        loop {
            let news = match self.try_to_acquire().await {
                Ok(None) => break,
                Ok(Some(taken)) => {
                    format!("standing by: {} holds the Lease {}", taken.holder().unwrap_or_default(), taken.key)
                }
                Err(error) if first && (error.is_forbidden() || error.is_not_found()) => return Err(error),
                Err(error) => format!("standing by: {error}"),
            };
            if news != said {
                info!("{news}");
            }
            (first, said) = (false, news);
            sleep(LOOK_EVERY).await;
        }
        self.seats.iter().for_each(|seat| info!(identity = seat.identity, "holding the Lease {}", seat.key));
        Ok(())
    }

    /// Renews the Leases for as long as that works.
    pub async fn hold(&mut self) -> Deposed {
        let mut pause = RENEW_EVERY;
        loop {
            let (deadline, oldest) = self.term();
            self.fence.open_until(deadline);
            let renewal = async {
                sleep(pause).await;
                let renewals = self.seats.iter_mut().map(async |seat| seat.renew().await.map(|ours| (ours, &seat.key)));
                self.fence.pass(join_all(renewals)).await
            };
            let Ok(Ok(renewals)) = timeout_at(deadline, renewal).await else {
                self.fence.close();
                return Deposed::Expired(oldest);
            };
            pause = RENEW_EVERY;
            for renewal in renewals {
                match renewal {
                    Ok((true, _)) => {}
                    Ok((false, lost)) => {
                        self.fence.close();
                        return Deposed::Replaced(lost.clone());
                    }
                    Err(error) => {
                        warn!("{error}");
                        pause = LOOK_EVERY;
                    }
                }
            }
        }
    }

    /// Lets a standby take over at once.
    pub async fn resign(self) {
        self.fence.close();
        let released = join_all(self.seats.into_iter().map(Seat::release)).await;
        released.into_iter().filter_map(Result::err).for_each(|error| warn!("{error}"));
    }

    /// When it ends, and for want of which Lease.
    fn term(&self) -> (Instant, Key) {
        let oldest = self.seats.iter().min_by_key(|seat| seat.since).expect("there is a Lease");
        (oldest.since + TERM, oldest.key.clone())
    }

    /// Takes all or none: holding only one would stop half of another controller. Returns one that is taken.
    async fn try_to_acquire(&mut self) -> Result<Option<&Seat>, Error> {
        let stored = try_join_all(self.seats.iter_mut().map(Seat::look)).await?;
        if let Some(taken) = self.seats.iter().position(|seat| !seat.is_free()) {
            return Ok(Some(&self.seats[taken]));
        }
        // In order, so that of two who try at once, one gets none.
        for (seat, stored) in self.seats.iter_mut().zip(stored) {
            seat.claim(stored).await?;
        }
        self.fence.open_until(self.term().0);
        Ok(None)
    }
}

impl Seat {
    async fn look(&mut self) -> Result<Option<Lease>, Error> {
        let stored = self.read().await?;
        // Deleting the Lease does not stop its holder, so what we saw last still has to run out.
        if stored.is_some() && stored != self.lease {
            (self.lease, self.since) = (stored.clone(), Instant::now());
        }
        Ok(stored)
    }

    fn is_free(&self) -> bool {
        let seconds = self.lease.as_ref().and_then(|lease| lease.spec.as_ref()?.lease_duration_seconds);
        let duration = Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
        self.holder().is_none() || self.is_ours() || self.since.elapsed() >= duration
    }

    async fn release(mut self) -> Result<(), Error> {
        // A renewal may have been cut short, so our copy may be behind.
        self.lease = self.read().await?;
        if self.is_ours() { self.write(self.lease.clone(), None).await } else { Ok(()) }
    }

    /// Whether the Lease is still ours.
    async fn renew(&mut self) -> Result<bool, Error> {
        match self.claim(self.lease.clone()).await {
            Err(error) if error.is_conflict() => {}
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
