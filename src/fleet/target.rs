//! A cluster that machines join.

use std::sync::{Arc, OnceLock};

use engine::disrupt::balanced::DisruptionCost;
use engine::keep::{self, EvictionPreference};
use engine::lifecycle::{NodeView, Trouble};
use engine::schedule::Resources;
use jiff::Timestamp;
use machinist::cluster::kinds::{Attachment, Budget, Node, Pod, Volume};
use machinist::cluster::{Cache, Cluster, Error, Key, Lookup, SharedRead, patch};
use tokio::sync::OnceCell;

use super::machine::ObservedMachine;
use super::pacer::Pacer;
use super::snapshot::Inputs;

/// Objects that say how a drain treats some pods, such as MachineDrainRules.
pub trait DrainRules: Send + Sync {
    fn rule_for(&self, target: &Target, pod: &Pod) -> Option<DrainRule>;

    /// Whether a rule goes by the labels of a pod's namespace, which only [`Target::inputs`] has.
    fn selects_namespaces(&self) -> bool;
}

#[derive(Clone, Copy)]
pub enum DrainRule {
    /// The pods of one order must be gone before those of a higher one are evicted.
    Evict {
        order: i32,
    },
    Prefer(EvictionPreference),
}

pub struct Target {
    pub cluster: Cluster,
    pub nodes: Arc<Cache<Node>>,
    pub pods: Arc<Cache<Pod>>,
    pub budgets: Arc<Cache<Budget>>,
    pub attachments: Arc<Cache<Attachment>>,
    pub volumes: Arc<Cache<Volume>>,
    pub pacer: Pacer,
    pub drain_rules: OnceLock<Arc<dyn DrainRules>>,
    inputs: OnceCell<Arc<Inputs>>,
    volume_listing: SharedRead<()>,
}

impl Target {
    pub async fn start(cluster: Cluster) -> Result<Arc<Self>, Error> {
        let (nodes, pods, budgets, attachments, volumes) = tokio::try_join!(
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
        )?;
        Ok(Arc::new(Self {
            cluster,
            nodes,
            pods,
            budgets,
            attachments,
            volumes,
            pacer: Pacer::default(),
            drain_rules: OnceLock::new(),
            inputs: OnceCell::new(),
            volume_listing: SharedRead::default(),
        }))
    }

    /// The first call starts their watches. A manager without pools needs them only to roll nodes that have pods.
    pub async fn inputs(&self) -> Result<&Arc<Inputs>, Error> {
        self.inputs.get_or_try_init(|| Box::pin(Inputs::start(self))).await
    }

    pub fn started_inputs(&self) -> Option<&Arc<Inputs>> {
        self.inputs.get()
    }

    pub fn pods_on(&self, node: &Node) -> Vec<Arc<Pod>> {
        self.pods.find(&Lookup::OnNode(node.name().into()))
    }

    /// Lists the Node's pods from the API server itself.
    pub async fn live_pods_on(&self, node: &Node) -> Result<Vec<Arc<Pod>>, Error> {
        self.pods.refresh_where(&format!("spec.nodeName={}", node.name())).await
    }

    /// Returns the pods that would need another node if this one went.
    pub fn workload_of(&self, node: &Node) -> Vec<Arc<Pod>> {
        self.pods_on(node).into_iter().filter(|pod| pod.is_workload()).collect()
    }

    /// Returns what it costs to disturb the pods of a machine that has this `node`, or none yet.
    pub fn disruption_cost(&self, node: Option<&Node>) -> DisruptionCost {
        let pods = node.into_iter().flat_map(|node| self.workload_of(node));
        DisruptionCost::of_node(pods.map(|pod| (pod.deletion_cost, pod.needs.priority)))
    }

    /// Returns what the Node's static pods ask for.
    pub fn static_requests(&self, node: &Node) -> Resources {
        self.requests_on(node, Pod::is_static)
    }

    /// Returns what those of the Node's pods ask for that `count`.
    pub fn requests_on(&self, node: &Node, counts: impl Fn(&Pod) -> bool) -> Resources {
        let mut total = Resources::default();
        for pod in self.pods_on(node).iter().filter(|pod| !pod.is_finished() && counts(pod)) {
            total.add(&pod.needs.requests);
        }
        total
    }

    pub fn budgets_of(&self, pod: &Pod) -> Vec<Arc<Budget>> {
        let mut budgets = self.budgets.find(&Lookup::InNamespace(pod.id.key.namespace.clone()));
        budgets.retain(|budget| budget.covers(pod));
        budgets
    }

    /// What a pod says of itself wins over any rule.
    fn drain_rule(&self, pod: &Pod, own: EvictionPreference) -> Option<DrainRule> {
        let is_decided =
            pod.belongs_to_node() || matches!(own, EvictionPreference::Skip | EvictionPreference::Protected(_));
        self.drain_rules.get().filter(|_| !is_decided)?.rule_for(self, pod)
    }

    fn eviction_preference(&self, pod: &Pod) -> EvictionPreference {
        let own = pod.eviction_preference_at(Timestamp::now());
        if let Some(DrainRule::Prefer(ruled)) = self.drain_rule(pod, own) { ruled } else { own }
    }

    /// Whether a drain leaves the pod to end with its node.
    pub fn skips(&self, pod: &Pod) -> bool {
        self.eviction_preference(pod) == EvictionPreference::Skip
    }

    pub fn drain_order(&self, pod: &Pod) -> i32 {
        if let Some(DrainRule::Evict { order }) = self.drain_rule(pod, pod.eviction_preference) { order } else { 0 }
    }

    /// Returns the pod as the engine needs it to say whether it blocks the removal of its node. For a voluntary
    /// removal, see [`successors::eviction_view`](super::successors::eviction_view).
    pub fn eviction_view(&self, pod: &Pod) -> keep::Pod {
        keep::Pod {
            name: pod.id.key.to_string(),
            controller: pod.controller_kind,
            eviction_preference: self.eviction_preference(pod),
            phase: pod.phase,
            terminating: pod.ends_at.is_some(),
            ready: pod.ready,
            budgets: self.budgets_of(pod).iter().map(|budget| budget.state.clone()).collect(),
            succession: if pod.release().is_some() {
                keep::Succession::Started
            } else {
                keep::Succession::AfterEviction
            },
        }
    }

    pub fn has_local_volumes(&self) -> bool {
        self.volumes.any(&Lookup::LocalVolume)
    }

    /// Lists the PersistentVolumes from the API server itself.
    pub async fn catch_up_on_volumes(&self) -> Result<(), Error> {
        self.volume_listing.get(self.volumes.catch_up()).await
    }

    /// Calls `subscriber` with each Node on which a local volume comes or goes.
    pub fn subscribe_to_local_volumes(&self, subscriber: impl Fn(&Node) + Send + Sync + 'static) {
        let nodes = self.nodes.clone();
        self.volumes.subscribe(move |change| {
            if !change.affects(|volume| (&volume.bound_to, &volume.pins)) {
                return;
            }
            for (key, value) in
                change.versions().filter(|volume| volume.bound_to.is_some()).flat_map(|volume| &volume.pins)
            {
                // Most pins give the Node's name, which spares a scan.
                if let Some(node) = nodes.get(&Key::global(value)) {
                    subscriber(&node);
                    continue;
                }
                for node in nodes.all().iter().filter(|node| node.label(key) == Some(value)) {
                    subscriber(node);
                }
            }
        });
    }

    /// Removes a Node whose VM is gone, with its pods. Only now may a pod that never ended be started elsewhere.
    pub async fn remove_node(&self, node: &Node, finalizer: &str) -> Result<(), Error> {
        for pod in self.pods_on(node).iter().filter(|pod| !pod.belongs_to_node()) {
            match self.pods.delete_now(pod).await {
                // Kubernetes collects such a pod a minute after the Node.
                Err(error) if error.is_refusal() => {}
                outcome => outcome?,
            }
        }
        for attachment in self.attachments.find(&Lookup::OnNode(node.name().into())) {
            self.attachments.delete_now(&attachment).await?;
        }
        if let Some(patch) = patch::finalizer(&node.finalizers, finalizer, false) {
            self.nodes.patch(node, patch).await?;
        }
        self.nodes.delete_now(node).await
    }
}

/// The connection to the cluster that a machine's Node is in.
#[derive(Clone)]
pub enum Connection {
    /// The machine joins no cluster.
    NoCluster,
    Up(Arc<Target>),
    /// The first try is not over, so there is nothing to say yet.
    Connecting,
    Down(Trouble),
}

impl Connection {
    pub fn target(&self) -> Option<&Arc<Target>> {
        if let Self::Up(target) = self { Some(target) } else { None }
    }

    pub fn outage(&self) -> Option<&Trouble> {
        if let Self::Down(trouble) = self { Some(trouble) } else { None }
    }

    pub fn is_connecting(&self) -> bool {
        matches!(self, Self::Connecting)
    }

    pub fn node(&self, machine: &ObservedMachine) -> Option<Arc<Node>> {
        self.target()?.nodes.of_vm(machine.provider_id, machine.node_name)
    }

    pub fn node_view(&self, node: Option<&Node>) -> NodeView {
        match self {
            Self::NoCluster => NodeView::NotExpected,
            Self::Up(_) => node.map_or(NodeView::Absent, Node::view),
            Self::Connecting | Self::Down(_) => NodeView::Unseen,
        }
    }
}
