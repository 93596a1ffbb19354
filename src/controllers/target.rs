//! A cluster that machines join.

use std::sync::Arc;

use engine::keep;
use engine::lifecycle::{NodeView, Trouble};
use machinist::cluster::kinds::{Attachment, Budget, Node, Pod, Volume};
use machinist::cluster::{Cache, Cluster, Error, Key, Lookup, SharedRead, patch};

use super::machine::Record;

pub struct Target {
    pub cluster: Cluster,
    pub nodes: Arc<Cache<Node>>,
    pub pods: Arc<Cache<Pod>>,
    pub budgets: Arc<Cache<Budget>>,
    pub attachments: Arc<Cache<Attachment>>,
    pub volumes: Arc<Cache<Volume>>,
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
            volume_listing: SharedRead::default(),
        }))
    }

    pub fn pods_on(&self, node: &Node) -> Vec<Arc<Pod>> {
        self.pods.find(&Lookup::OnNode(node.name().into()))
    }

    /// By the API server's own word.
    pub async fn live_pods_on(&self, node: &Node) -> Result<Vec<Arc<Pod>>, Error> {
        self.pods.refresh_where(&format!("spec.nodeName={}", node.name())).await
    }

    pub fn workload_of(&self, node: &Node) -> Vec<Arc<Pod>> {
        self.pods_on(node).into_iter().filter(|pod| pod.is_workload()).collect()
    }

    pub fn budgets_of(&self, pod: &Pod) -> Vec<Arc<Budget>> {
        let mut budgets = self.budgets.find(&Lookup::InNamespace(pod.id.key.namespace.clone()));
        budgets.retain(|budget| budget.covers(pod));
        budgets
    }

    /// The pod as the engine needs it to say whether it keeps its node.
    pub fn weigh(&self, pod: &Pod) -> keep::Pod {
        keep::Pod {
            name: pod.id.key.to_string(),
            controller: pod.controller_kind,
            eviction_preference: pod.eviction_preference,
            phase: pod.phase,
            terminating: pod.ends_at.is_some(),
            ready: pod.ready,
            budgets: self.budgets_of(pod).iter().map(|budget| budget.state.clone()).collect(),
        }
    }

    pub fn has_local_volumes(&self) -> bool {
        self.volumes.any(&Lookup::LocalVolume)
    }

    /// Lists the volumes live.
    pub async fn catch_up_on_volumes(&self) -> Result<(), Error> {
        self.volume_listing.get(self.volumes.catch_up()).await
    }

    /// Calls `subscriber` with each Node on which a local volume comes or goes.
    pub fn subscribe_to_local_volumes(&self, subscriber: impl Fn(&Node) + Send + Sync + 'static) {
        let nodes = self.nodes.clone();
        self.volumes.subscribe(move |change| {
            let pins = change.versions().filter(|volume| volume.bound_to.is_some()).flat_map(|volume| &volume.pins);
            for (key, value) in pins.filter(|_| change.affects(|volume| (&volume.bound_to, &volume.pins))) {
                // Most pins give the Node's name, which spares a scan.
                match nodes.get(&Key::global(value)) {
                    Some(node) => subscriber(&node),
                    None => nodes
                        .all()
                        .iter()
                        .filter(|node| node.label(key) == Some(value))
                        .for_each(|node| subscriber(node)),
                }
            }
        });
    }

    /// For a Node whose VM is gone. Only now may a pod that never ended be started elsewhere.
    pub async fn remove_node(&self, node: &Node, finalizer: &str) -> Result<(), Error> {
        for pod in self.pods_on(node).iter().filter(|pod| !pod.belongs_to_node()) {
            match self.pods.delete_now(pod).await {
                // Kubernetes collects it a minute after the Node.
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

/// The way to a machine's Node.
#[derive(Clone)]
pub enum Reach {
    /// It joins no cluster.
    Nowhere,
    Up(Arc<Target>),
    /// The first try is not over, so there is nothing to say yet.
    Connecting,
    Down(Trouble),
}

impl Reach {
    pub fn target(&self) -> Option<Arc<Target>> {
        if let Self::Up(target) = self { Some(target.clone()) } else { None }
    }

    pub fn trouble(&self) -> Option<&Trouble> {
        if let Self::Down(trouble) = self { Some(trouble) } else { None }
    }

    pub fn node(&self, record: &Record) -> Option<Arc<Node>> {
        self.target()?.nodes.of_vm(record.provider_id, record.node_name)
    }

    pub fn view(&self, node: Option<&Node>) -> NodeView {
        match self {
            Self::Nowhere => NodeView::NotExpected,
            Self::Up(_) => node.map_or(NodeView::Absent, Node::view),
            Self::Connecting | Self::Down(_) => NodeView::Unseen,
        }
    }
}
