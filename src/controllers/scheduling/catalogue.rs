//! The instance types of each class that is asked about. They are fetched in the background, so that a driver which
//! hangs delays only those that use it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::schedule::resources::PODS;
use engine::schedule::{InstanceType, Offering, Shared, estimate};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::karpenter::names::CAPACITY_TYPE;
use machinist::api::karpenter::{Quantities, resources};
use machinist::api::labels::{self, ARCHITECTURE, INSTANCE_TYPE, Labels, OS, ZONE};
use machinist::cloud::protocol::{self, InstanceTypesResponse, ON_DEMAND};
use machinist::cluster::kinds::is_measured;
use machinist::cluster::{Key, Reconciler, Requeue};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Scheduling;
use crate::controllers::Context;

const LASTS: Duration = Duration::from_secs(300);
/// How long a plan waits for a catalogue that has never been fetched, rather than pass its users over.
const FIRST_WAIT: Duration = Duration::from_secs(3);
/// A kubelet's own, in thousandths.
pub const USUAL_PODS: i64 = 110_000;

pub struct Catalogue {
    pub class: Key,
    pub class_hash: String,
    /// With what a kubelet will find as `allocatable`, before it reserves anything.
    pub types: Vec<InstanceType>,
    /// What the class makes where nothing else is asked for. Either may be empty.
    pub default_type: String,
    pub default_zone: String,
}

pub enum Lack {
    /// It is worth waiting for until then.
    Fetching(Timestamp),
    Trouble(Trouble),
}

struct Entry {
    first_asked: Timestamp,
    /// Since it was last fetched.
    asked: bool,
    outcome: Option<Fetched>,
}

/// The outer trouble is the class's. The inner one means only that its driver lists no instance types.
type Fetched = Result<Result<Arc<Catalogue>, Trouble>, Trouble>;

pub struct Catalogues {
    entries: Mutex<HashMap<Key, Entry>>,
    context: Arc<Context>,
    queue: Reconciler,
}

impl Catalogues {
    pub fn new(context: Arc<Context>) -> Self {
        Self { context, entries: Mutex::default(), queue: Reconciler::new("catalogue", Duration::from_secs(1)) }
    }

    pub fn get(&self, class: &Key) -> Result<Arc<Catalogue>, Lack> {
        self.of_working(class)?.map_err(Lack::Trouble)
    }

    /// For those that can do without one, as long as the class works.
    pub fn of_working(&self, class: &Key) -> Result<Result<Arc<Catalogue>, Trouble>, Lack> {
        let mut entries = self.entries.lock();
        if self.context.control.is_read_only() && !entries.contains_key(class) {
            return Err(Lack::Trouble(Trouble::new(
                Reason::BadClass,
                format!("MachineClass {} does not exist", class.name),
            )));
        }
        let entry = entries.entry(class.clone()).or_insert_with(|| {
            self.queue.trigger(class);
            Entry { first_asked: Timestamp::now(), asked: true, outcome: None }
        });
        entry.asked = true;
        entry.outcome.clone().ok_or(Lack::Fetching(after(entry.first_asked, FIRST_WAIT)))?.map_err(Lack::Trouble)
    }

    pub fn outdate(&self, class: &Key) {
        if let Some(entry) = self.entries.lock().get_mut(class) {
            entry.asked = true;
            self.queue.trigger(class);
        }
    }

    async fn fetch(&self, class: Key) -> Requeue {
        {
            let mut entries = self.entries.lock();
            if !entries.get_mut(&class).is_some_and(|entry| std::mem::take(&mut entry.asked)) {
                entries.remove(&class);
                return Requeue::OnChange;
            }
        }
        let outcome = match self.check(&class).await {
            Ok(()) => Ok(self.describe(&class).await.map(Arc::new)),
            Err(trouble) => Err(trouble),
        };
        let next =
            if matches!(outcome, Ok(Ok(_))) { Requeue::At(after(Timestamp::now(), LASTS)) } else { Requeue::Backoff };
        self.entries.lock().entry(class).and_modify(|entry| entry.outcome = Some(outcome));
        next
    }

    async fn check(&self, key: &Key) -> Result<(), Trouble> {
        if !self.context.serves(&key.namespace) {
            let message =
                format!("MachineClass {key} is in a namespace that is not served: add --namespace {}", key.namespace);
            return Err(Trouble::new(Reason::BadClass, message));
        }
        self.context.classes.check(key).await
    }

    async fn describe(&self, key: &Key) -> Result<Catalogue, Trouble> {
        self.read(key, self.context.classes.provider(key).await?.instance_types().await?)
    }

    /// For an onlooker, which asks no driver.
    pub fn assume(&self, class: &Key, offered: Result<InstanceTypesResponse, Trouble>) {
        let outcome = Some(Ok(offered.and_then(|offered| self.read(class, offered)).map(Arc::new)));
        self.entries.lock().insert(class.clone(), Entry { first_asked: Timestamp::MIN, asked: true, outcome });
    }

    fn read(&self, key: &Key, offered: InstanceTypesResponse) -> Result<Catalogue, Trouble> {
        let class = self.context.classes.cache.get(key);
        let spec = class.as_ref().filter(|class| !class.deleted).and_then(|class| class.spec.as_ref().ok());
        let spec =
            spec.ok_or_else(|| Trouble::new(Reason::BadClass, format!("MachineClass {} is being deleted", key.name)))?;
        let mut promised =
            spec.node_template.as_ref().and_then(|node| node.virtual_capacity.clone()).unwrap_or_default();
        promised.retain(|resource, _| !is_measured(resource));
        let read = |kind: protocol::InstanceType| {
            let name = kind.name.clone();
            instance_type(kind, &promised)
                .inspect_err(|problem| warn!("leaving out the instance type {name:?}: {problem}"))
                .ok()
        };
        Ok(Catalogue {
            class: key.clone(),
            class_hash: spec.hash(),
            types: offered.instance_types.into_iter().filter_map(read).collect(),
            default_type: offered.default_type,
            default_zone: offered.default_zone,
        })
    }
}

impl Catalogue {
    /// On demand, if it is offered so. An empty `zone` is any.
    pub fn price(&self, instance_type: &str, zone: &str) -> Option<u64> {
        let kind = self.types.iter().find(|kind| kind.name == instance_type)?;
        let is = |offering: &Offering, key, value: &str| offering.labels.get(key).is_some_and(|own| own == value);
        let there = kind.offerings.iter().filter(|offering| zone.is_empty() || is(offering, ZONE, zone));
        there.min_by_key(|offering| !is(offering, CAPACITY_TYPE, ON_DEMAND)).map(|offering| offering.price)
    }
}

impl Scheduling {
    /// `fetched` is called whenever a catalogue may have changed.
    pub async fn fetch_catalogues(self: &Arc<Self>, stop: &CancellationToken, fetched: Arc<dyn Fn() + Send + Sync>) {
        let this = self.clone();
        self.catalogues.context.classes.subscribe(move |class| this.catalogues.outdate(class));
        let fetch = |class| {
            let (this, fetched) = (self.clone(), fetched.clone());
            async move {
                let next = this.catalogues.fetch(class).await;
                fetched();
                Ok(next)
            }
        };
        self.catalogues.queue.run(stop, fetch).await;
    }
}

fn instance_type(given: protocol::InstanceType, promised: &Quantities) -> Result<InstanceType, String> {
    let amounts = given.capacity.into_iter().map(|(resource, amount)| Ok::<_, String>((resource, amount.parse()?)));
    let mut capacity = resources(&amounts.chain(promised.clone().into_iter().map(Ok)).collect::<Result<_, _>>()?);
    if capacity.iter().any(|(_, amount)| amount < 0) {
        return Err("its capacity is negative".into());
    }
    if capacity.get(PODS) == 0 {
        capacity.set(PODS, USUAL_PODS);
    }
    let or = |given: &str, usual: &str| if given.is_empty() { usual } else { given }.to_owned();
    let mut own = given.labels;
    own.entry(OS.into()).or_insert("linux".into());
    own.extend([(ARCHITECTURE.into(), or(&given.architecture, "amd64")), (INSTANCE_TYPE.into(), given.name.clone())]);
    let offering = |offering: &protocol::Offering| {
        let terms =
            [(ZONE.into(), offering.zone.clone()), (CAPACITY_TYPE.into(), or(&offering.capacity_type, ON_DEMAND))];
        let terms: Labels = terms.into_iter().filter(|(_, value)| !value.is_empty()).collect();
        Offering { labels: Shared::new(terms), price: offering.price_micros, available: true }
    };
    let offerings: Vec<Offering> = given.offerings.iter().map(offering).collect();
    let mut all = own.iter().chain(offerings.iter().flat_map(|offering| offering.labels.iter()));
    all.try_for_each(|(key, value)| labels::validate("its labels", key, value))
        .map_err(|invalid| invalid.to_string())?;
    let allocatable = if given.capacity_is_exact { capacity.clone() } else { estimate::reported(&capacity) };
    Ok(InstanceType { name: given.name, labels: own, capacity, allocatable, offerings })
}
