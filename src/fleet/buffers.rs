//! The CapacityBuffers, and where the scale-up loop has last found room for them.
//!
//! A buffer's pods are placeholders that exist only in our plans, so kube-scheduler gives their room to any real pod.
//! The scale-up loop places them, and the scale-down loop keeps the room that they have. All of this is in memory, and
//! a new manager removes no node until it has placed them anew.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::{Explanation, Reason};
use itertools::Itertools;
use machinist::api::capacity_buffer::CapacityBuffer;
use machinist::api::names::SCHEDULE;
use machinist::cluster::kinds::{Pod, PodTemplate};
use machinist::cluster::{Cache, Cluster, Error, Key, Stored, Subscribers};
use parking_lot::Mutex;

pub struct Buffers {
    pub cache: Arc<Cache<Stored<CapacityBuffer>>>,
    pub pod_templates: Arc<Cache<PodTemplate>>,
    /// These are told when the [`Headroom`] has changed.
    pub replanned: Subscribers<()>,
    /// This is `None` until this manager has made its first plan.
    headroom: Mutex<Option<Arc<Headroom>>>,
    /// The name of the host that each placeholder was last planned for, by its uid. A move may have planned it too.
    last_hosts: Mutex<HashMap<Arc<str>, Arc<str>>>,
}

/// The room that the buffers have, or are getting.
#[derive(Default)]
pub struct Headroom {
    pub placeholders: Vec<Placeholder>,
    /// These are in the order of the buffers' keys.
    pub reports: Vec<BufferReport>,
    /// A buffer that has room on each host, by the host's uid.
    holders: HashMap<Arc<str>, Key>,
}

pub struct Placeholder {
    pub pod: Arc<Pod>,
    /// The [uid](super::snapshot::Host::uid) of its host, unless that is yet to be created.
    pub host: Option<Arc<str>>,
}

/// How one buffer stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferReport {
    pub key: Key,
    pub uid: Arc<str>,
    pub generation: Option<i64>,
    /// Why the buffer's spec comes to no placeholders, if it does not.
    pub unresolved: Option<Explanation>,
    pub wanted: u32,
    /// The buffer has a schedule, and is outside its periods.
    pub is_off_hours: bool,
    /// The name and the generation of the PodTemplate, if the shape comes from one.
    pub pod_template: Option<(String, Option<i64>)>,
    /// How many placeholders have room on a ready node, and how many more are getting it.
    pub ready: u32,
    pub coming: u32,
    /// Why the others get none.
    pub limited: Option<Explanation>,
    /// The buffer's share of its machines' prices, in millionths for an hour.
    pub price: u64,
    /// How many of its machines have no known price.
    pub unpriced_machines: u32,
}

impl BufferReport {
    /// Says how much of the headroom is there.
    pub fn provisioning(&self) -> Explanation {
        let Self { wanted, ready, coming, .. } = self;
        match self {
            Self { unresolved: Some(why), .. } => Explanation::new(Reason::NotReadyForProvisioning, &why.message),
            Self { is_off_hours: true, .. } => {
                Explanation::new(Reason::BufferEmpty, format!("It is outside its {SCHEDULE}"))
            }
            Self { wanted: 0, .. } => Explanation::new(Reason::BufferEmpty, "It asks for no pods"),
            _ if ready == wanted => {
                Explanation::new(Reason::FitsExistingCapacity, format!("{ready} of {wanted} pods have room"))
            }
            _ => Explanation::new(
                Reason::RequiresNewCapacity,
                format!("{ready} of {wanted} pods have room, and {coming} more are getting it"),
            ),
        }
    }

    pub fn placed(&self) -> u32 {
        self.ready + self.coming
    }
}

impl Headroom {
    pub fn new(placeholders: Vec<Placeholder>, reports: Vec<BufferReport>) -> Self {
        let holders = placeholders.iter().filter_map(|each| Some((each.host.clone()?, each.pod.id.key.clone())));
        Self { holders: holders.collect(), placeholders, reports }
    }

    /// Returns a buffer that has room on the host with this uid, if any has.
    pub fn holder_on(&self, host: &str) -> Option<&Key> {
        self.holders.get(host)
    }

    fn places(&self) -> impl Iterator<Item = impl PartialEq> {
        self.placeholders.iter().map(|Placeholder { pod, host }| (&pod.id.uid, &pod.needs, host))
    }
}

impl Buffers {
    pub async fn start(cluster: &Cluster) -> Result<Self, Error> {
        let (cache, pod_templates) =
            tokio::try_join!(Cache::start_if_allowed(cluster), Cache::start_if_allowed(cluster))?;
        let replanned = Subscribers::default();
        Ok(Self { cache, pod_templates, replanned, headroom: Mutex::default(), last_hosts: Mutex::default() })
    }

    pub fn exist(&self) -> bool {
        self.cache.count() > 0
    }

    /// Returns the buffers that are ours to serve, in the order of their keys.
    pub fn served(&self) -> Vec<Arc<Stored<CapacityBuffer>>> {
        let served = self.cache.all().into_iter().filter(|buffer| !buffer.is_foreign && !buffer.deleted);
        served.sorted_by_key(|buffer| buffer.key().clone()).collect()
    }

    /// Whether there are buffers, and it is not known yet which nodes they need.
    pub fn await_first_plan(&self) -> bool {
        self.exist() && self.headroom.lock().is_none()
    }

    pub fn headroom(&self) -> Arc<Headroom> {
        self.headroom.lock().clone().unwrap_or_default()
    }

    pub fn publish(&self, headroom: Headroom) {
        let uids: HashSet<&Arc<str>> = headroom.placeholders.iter().map(|each| &each.pod.id.uid).collect();
        self.last_hosts.lock().retain(|uid, _| uids.contains(uid));
        let headroom = Arc::new(headroom);
        let before = self.headroom.lock().replace(headroom.clone());
        if before.is_none_or(|before| before.reports != headroom.reports || before.places().ne(headroom.places())) {
            self.replanned.notify(&());
        }
    }

    pub fn last_hosts(&self) -> HashMap<Arc<str>, Arc<str>> {
        self.last_hosts.lock().clone()
    }

    /// Records the names of the hosts that a plan has these placeholders on, by their uids.
    pub fn remember_hosts(&self, hosts: impl IntoIterator<Item = (Arc<str>, Arc<str>)>) {
        self.last_hosts.lock().extend(hosts);
    }
}
