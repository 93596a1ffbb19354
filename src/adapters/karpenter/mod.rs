//! `karpenter.sh/v1alpha5`: Karpenter's Provisioners and their Machines.

mod inline_class;
mod machine;
mod machine_status;
mod provisioner;

use std::sync::Arc;

use machinist::api::crds::Api;
use machinist::api::karpenter::{self as wire, names};
use machinist::cluster::{Cache, Error, Key, Stored};

use crate::fleet::machine::MachineKind;
use crate::fleet::{Adapted, Adapter, Context, ServedApi, Suspension, Target};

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

pub struct Karpenter {
    context: Arc<Context>,
    target: Arc<Target>,
    machines: Arc<Cache<Stored<wire::Machine>>>,
    pub provisioners: Arc<Cache<Stored<wire::Provisioner>>>,
}

impl Karpenter {
    pub async fn start(context: &Arc<Context>, target: Arc<Target>) -> Result<Arc<Self>, Error> {
        let (provisioners, machines) =
            tokio::try_join!(Cache::start(&context.control, &[]), Cache::start(&context.control, &[]))?;
        Ok(Arc::new(Self { context: context.clone(), target, machines, provisioners }))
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

    /// These kinds have no namespace, so several managers may see one object. It belongs to the manager of its class.
    fn suspension(&self, class_namespace: Option<&str>) -> Option<Suspension> {
        class_namespace.filter(|namespace| !self.context.settings.serves(namespace)).map(|_| Suspension::OtherManager)
    }

    fn resolve_class(&self, field: &str, class: &wire::ClassRef) -> Result<Key, machinist::api::Invalid> {
        let (namespace, name) = class.resolve(field, &self.context.settings.default_class_namespace)?;
        Ok(Key::new(namespace, name))
    }
}

impl Adapter for Karpenter {}
