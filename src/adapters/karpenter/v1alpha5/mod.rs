//! `karpenter.sh/v1alpha5`: Karpenter's Provisioners and their Machines.

mod inline_class;
mod machine;
mod machine_status;
mod provisioner;

use std::sync::Arc;

use engine::disrupt::Spelling;
use machinist::api::condition::READY;
use machinist::api::crds::Api;

use machinist::api::karpenter::{self as wire, names};
use machinist::api::names::ADOPTS;

use machinist::cluster::{Cache, Error, Key, Stored, Subscribers};

use super::v1::NodePools;
use crate::fleet::machine::MachineKind;
use crate::fleet::{Adapted, Adapter, Affected, Context, PoolEvents, PoolKind, ServedApi, Target};

type KarpenterMachine = Adapted<Stored<wire::Machine>, Karpenter>;
type KarpenterProvisioner = Adapted<Stored<wire::Provisioner>, Karpenter>;

static MACHINE_KIND: MachineKind = MachineKind {
    loop_name: "provisioner-machine",
    is_namespaced: false,
    finalizer: names::FINALIZER,
    node_finalizer: names::FINALIZER,
    crds: &["machines.karpenter.sh", "provisioners.karpenter.sh"],
    has_driver_state_field: false,
    rival_controller: None,
};

static POOL_KIND: PoolKind = PoolKind {
    spelling: Spelling::PROVISIONER,

    default_labels: &wire::ProvisionerSpec::DEFAULT_LABELS,
    is_well_known_label: wire::ProvisionerSpec::is_well_known,
    has_size_labels: false,
    events: PoolEvents {
        terminating: "DeprovisioningTerminating",
        blocked: "DeprovisioningBlocked",
        undone: "DeprovisioningUndone",
        unsatisfiable: "Unsatisfiable",
    },
};

pub struct Karpenter {
    context: Arc<Context>,
    target: Arc<Target>,
    machines: Arc<Cache<Stored<wire::Machine>>>,
    pub provisioners: Arc<Cache<Stored<wire::Provisioner>>>,
    /// This is there if NodePools are served, which may adopt a Provisioner's Machines.
    node_pools: Option<Arc<NodePools>>,
}

impl Karpenter {
    pub async fn start(
        context: &Arc<Context>,
        target: Arc<Target>,
        node_pools: Option<Arc<NodePools>>,
    ) -> Result<Arc<Self>, Error> {
        let (provisioners, machines) =
            tokio::try_join!(Cache::start(&context.control, &[]), Cache::start(&context.control, &[]))?;
        Ok(Arc::new(Self { context: context.clone(), target, machines, provisioners, node_pools }))
    }

    pub fn served_api(self: &Arc<Self>) -> ServedApi {
        let machines = KarpenterMachine::view(&self.machines, self, |machine| machine as _);
        ServedApi {
            provisioners: Some(KarpenterProvisioner::view(&self.provisioners, self, |provisioner| provisioner as _)),
            ..ServedApi::new(Api::Provisioner, &self.context, self.clone(), &MACHINE_KIND, machines)
        }
    }

    /// Puts the class that the Provisioner has inline into the cache, as if it had been stored. Only a preview does
    /// that.
    pub fn assume_inline_class(self: &Arc<Self>, provisioner: &Key) -> Result<(), machinist::api::Invalid> {
        match self.provisioners.get(provisioner) {
            Some(provisioner) => inline_class::assume(&KarpenterProvisioner::new(provisioner, self)),
            None => Ok(()),
        }
    }

    fn resolve_class(&self, field: &str, class: &wire::ClassRef) -> Result<Key, machinist::api::Invalid> {
        let (namespace, name) = class.resolve(field, &self.context.settings.default_class_namespace)?;
        Ok(Key::new(namespace, name))
    }
}

impl Adapter for Karpenter {
    fn watch_references(self: Arc<Self>, affected: &Arc<Subscribers<Affected>>) {
        let Some(node_pools) = self.node_pools.clone() else { return };
        let affected = affected.clone();
        node_pools.pools.subscribe(move |change| {
            let adopts = change.versions().any(|pool| pool.annotation(ADOPTS).is_some());
            if adopts && change.affects(|pool| (pool.annotation(ADOPTS), pool.status.conditions.is(READY, "True"))) {
                self.context.catalogues.announce_change();
                for machine in self.machines.all().iter().filter(|machine| machine.deleted) {
                    affected.notify(&Affected::Machine(machine.key().clone()));
                }
            }
        });
    }
}
