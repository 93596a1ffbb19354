//! A cluster that machines join.

use std::sync::Arc;

use engine::lifecycle::{NodeView, Trouble};
use machinist::cluster::kinds::{Attachment, Budget, Node, Pod};
use machinist::cluster::{Cache, Cluster, Error, Lookup, patch};

use super::machine::Record;

pub struct Target {
    pub cluster: Cluster,
    pub nodes: Arc<Cache<Node>>,
    pub pods: Arc<Cache<Pod>>,
    pub budgets: Arc<Cache<Budget>>,
    pub attachments: Arc<Cache<Attachment>>,
}

impl Target {
    pub async fn start(cluster: Cluster) -> Result<Arc<Self>, Error> {
        let (nodes, pods, budgets, attachments) = tokio::try_join!(
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
            Cache::start(&cluster, &[]),
        )?;
        Ok(Arc::new(Self { cluster, nodes, pods, budgets, attachments }))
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

    /// For a Node whose VM is gone.
    pub async fn remove_node(&self, node: &Node, finalizer: &str) -> Result<(), Error> {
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
