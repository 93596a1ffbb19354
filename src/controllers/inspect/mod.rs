//! Answering a person's questions. The manager's loops are started behind a closed fence and never run, so every answer
//! comes from the caches, the views and the engine that the manager has.

mod causes;
mod edit;
mod explain;
mod model;
mod nodes;
mod overlay;
mod plan;
mod rollout;
mod status;
mod workloads;

use std::sync::Arc;

use engine::lifecycle::Trouble;
use machinist::api::crds::Api;
use machinist::api::gardener::ClassSpec;
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cluster::{self, Key};

pub use self::edit::Edit;
pub use self::explain::{Explanation, Reason};
pub(super) use self::model::{Deployment, Inspected, Launch, Machine, Outlook, Placing, Provisioner, Set, Shape};
pub use self::model::{Kind, Subject};
pub use self::plan::{Change, LocalVolume, Plan};
pub use self::rollout::{Revision, RolloutState};
pub use self::status::{Row, Status};
use super::loops::Loops;
use super::scheduling::Scheduling;
use super::scheduling::catalogue::Catalogue;
use super::{Options, Published};

/// Where the drivers that we know of have the instance type and the zone in a providerSpec.
const TYPE_FIELDS: [&str; 2] = ["/instanceType", "/spec/flavorName"];
const ZONE_FIELDS: [&str; 2] = ["/zone", "/spec/availabilityZone"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(transparent)]
    Manifest(#[from] machinist::api::manifest::Flaw),
    #[error("{0}")]
    Refused(String),
}

pub struct Inspector {
    loops: Loops,
    /// The APIs whose objects the manager acts on.
    served: Vec<Api>,
    scheduling: Arc<Scheduling>,
    published: Vec<Published>,
    /// It stands for every class.
    catalogue: Option<InstanceTypesResponse>,
}

impl Inspector {
    pub async fn start(
        mut options: Options,
        published: Vec<Published>,
        catalogue: Option<InstanceTypesResponse>,
    ) -> Result<Self, Error> {
        let all = vec![Api::Gardener, Api::ClusterApi, Api::Provisioner];
        let named = std::mem::replace(&mut options.apis, all.clone());
        let served = if options.discover_apis { all } else { named };
        (options.control, options.target) =
            (options.control.read_only(), options.target.map(cluster::Cluster::read_only));
        let loops = Loops::start(options).await?;
        let scheduling =
            loops.scheduling.clone().ok_or_else(|| Error::Refused("the scheduler did not start".into()))?;
        let this = Self { loops, served, scheduling, published, catalogue };
        this.assume_catalogues();
        Ok(this)
    }

    /// For the classes as they are now.
    fn assume_catalogues(&self) {
        for class in self.loops.context.classes.cache.all() {
            let offered =
                class.spec.as_ref().map_err(ToString::to_string).and_then(|spec| self.offered(class.key(), spec));
            let trouble =
                |problem| Trouble::new(engine::Reason::BadClass, format!("MachineClass {}: {problem}", class.name()));
            let flaw =
                self.loops.context.classes.flaw(class.key()).map(|flaw| Trouble::new(engine::Reason::BadClass, flaw));
            self.scheduling.catalogues.assume(class.key(), flaw.map_or(offered.map_err(trouble), Err));
        }
    }

    /// A class that is new or edited is taken to offer what it did before, or what another of its driver does.
    fn offered(&self, key: &Key, spec: &ClassSpec) -> Result<InstanceTypesResponse, String> {
        let (classes, hash) = (&self.loops.context.classes.cache, spec.hash());
        let is_kin = |other: &&Published| {
            let other = classes.get(&other.class).filter(|other| other.key().namespace == key.namespace);
            other.is_some_and(|other| other.spec.as_ref().is_ok_and(|other| other.provider == spec.provider))
        };
        let known = self
            .published
            .iter()
            .filter(|other| !other.offered.instance_types.is_empty())
            .filter(is_kin)
            .min_by_key(|other| (other.class_hash != hash, other.class != *key));
        if let (None, Some(exact)) = (&self.catalogue, known.filter(|known| known.class_hash == hash)) {
            return Ok(exact.offered.clone());
        }
        let offered = self.catalogue.as_ref().or(known.map(|known| &known.offered));
        let mut offered =
            offered.cloned().ok_or("no manager has published its instance types; --catalogue gives some")?;
        let given = serde_json::json!(spec.provider_spec);
        let said = |fields: [&str; 2], promised: Option<&String>| {
            fields.iter().find_map(|field| given.pointer(field)?.as_str()).map(String::from).or(promised.cloned())
        };
        let promised = spec.node_template.as_ref();
        let usual = self.catalogue.as_ref().map(|catalogue| catalogue.default_type.clone());
        offered.default_type =
            said(TYPE_FIELDS, promised.map(|node| &node.instance_type)).or(usual).unwrap_or_default();
        offered.default_zone = said(ZONE_FIELDS, promised.map(|node| &node.zone)).unwrap_or_default();
        Ok(offered)
    }

    fn catalogue(&self, class: Option<&Key>) -> Option<Arc<Catalogue>> {
        self.scheduling.catalogues.get(class?).ok()
    }

    fn apis(&self) -> impl Iterator<Item = &dyn Inspected> {
        let Loops { gardener, cluster_api, karpenter, .. } = &self.loops;
        let all: [Option<&dyn Inspected>; 3] = [
            gardener.as_deref().map(|api| api as _),
            cluster_api.as_deref().map(|api| api as _),
            karpenter.as_deref().map(|api| api as _),
        ];
        all.into_iter().flatten()
    }

    fn deployments(&self, wanted: &dyn Fn(&Key) -> bool) -> Vec<Deployment> {
        let mut all: Vec<_> = self.apis().flat_map(|api| api.deployments(wanted)).collect();
        all.sort_by(|one, other| one.subject.cmp(&other.subject));
        all
    }

    fn provisioners(&self) -> Vec<Provisioner> {
        self.apis().flat_map(Inspected::provisioners).collect()
    }

    fn machines(&self) -> Vec<Machine> {
        self.apis().flat_map(Inspected::machines).collect()
    }

    /// A Provisioner's machine has the price of its launch, and any other that of its class's catalogue.
    fn price(&self, machine: &Machine) -> Option<u64> {
        machine.shape.price.or_else(|| {
            self.catalogue(machine.class.as_ref())?.price(&machine.shape.instance_type, &machine.shape.zone)
        })
    }

    /// The one object of these `kinds` with the name. A name without a namespace is looked for in all that are read.
    pub fn find(&self, kinds: &[(Kind, Option<Api>)], namespace: Option<&str>, name: &str) -> Result<Subject, Error> {
        let is_it = |key: &Key| {
            *key.name == *name && (key.namespace.is_empty() || namespace.is_none_or(|given| *key.namespace == *given))
        };
        let target = &self.scheduling.target;
        let of_kind = |&(kind, api): &(Kind, Option<Api>)| {
            let plain = |key: &Key| Subject { kind, api: None, key: key.clone() };
            let all: Vec<Subject> = match kind {
                Kind::Pod => {
                    target.pods.all().iter().map(|pod| &pod.id.key).filter(|key| is_it(key)).map(plain).collect()
                }
                Kind::Node => target.nodes.get(&Key::global(name)).iter().map(|node| plain(&node.id.key)).collect(),
                Kind::Machine => self.machines().into_iter().map(|machine| machine.subject).collect(),
                Kind::Deployment => self.deployments(&is_it).into_iter().map(|deployment| deployment.subject).collect(),
                Kind::Provisioner => self.provisioners().into_iter().map(|provisioner| provisioner.subject).collect(),
                Kind::Set => Vec::new(),
            };
            all.into_iter().filter(move |found| is_it(&found.key) && api.is_none_or(|api| found.api == Some(api)))
        };
        let mut found: Vec<Subject> = kinds.iter().flat_map(of_kind).collect();
        if found.len() > 1 {
            let choices: Vec<String> = found.iter().map(Subject::in_full).collect();
            return Err(Error::Refused(format!("which {name} do you mean? There are {}", choices.join(" and "))));
        }
        let is_namespaced = kinds.iter().any(|(kind, _)| !matches!(kind, Kind::Node | Kind::Provisioner));
        let place = namespace
            .filter(|_| is_namespaced)
            .map(|namespace| format!(" in the namespace {namespace}"))
            .unwrap_or_default();
        let kinds: Vec<&str> = kinds.iter().map(|(kind, _)| kind.word()).collect();
        found.pop().ok_or_else(|| Error::Refused(format!("there is no {} {name}{place}", kinds.join(" or "))))
    }
}
