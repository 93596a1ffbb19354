//! The steps that call the driver.

use std::collections::BTreeMap;

use engine::Reason;
use engine::lifecycle::{Note, Stage, Trouble, VmView};
use jiff::Timestamp;
use machinist::api::labels;
use machinist::cloud::protocol::{Owner, Vm, VmStatus};
use machinist::cloud::{ClassDriver, VmRef};
use machinist::cluster::{Error, Key, Lookup, Requeue, Stored};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::info;

use super::pass::{Flow, Pass};
use super::{MachineKind, MachineLoop, Wishes, node_setup, token, user_data};

/// The annotation that holds a [`VerifiedVm`].
const VERIFIED_VM: &str = "machinist/vm";

/// Written once the driver has said that the VM is the Machine's own.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VerifiedVm {
    installation: String,
    #[serde(rename = "providerID")]
    provider_id: String,
    /// Where the VM is, for a Node that nothing else tells.
    #[serde(default)]
    pub node_labels: BTreeMap<String, String>,
    /// The Machine named the VM before we had made one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
}

impl<K: MachineKind> MachineLoop<K> {
    /// `None` for a Machine that was restored, copied or edited since it was last verified, or never was.
    pub fn verified_vm(&self, machine: &Stored<K>) -> Option<VerifiedVm> {
        let verified: VerifiedVm = machine.json_annotation(VERIFIED_VM)?;
        let same_vm = K::record(machine).provider_id == Some(&verified.provider_id);
        (same_vm && verified.installation == self.context.installation).then_some(verified)
    }
}

impl<K: MachineKind> Pass<'_, K> {
    pub fn verified_vm(&self) -> Option<VerifiedVm> {
        self.parent.verified_vm(&self.machine)
    }

    pub async fn ask(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let Some(provider) = self.provider(wishes).await? else { return Ok(()) };
        match provider.get(self.vm_ref()).await {
            Ok(Some((vm, state))) => {
                self.keep_state(state);
                self.found(vm);
            }
            Ok(None) => self.answer = self.absent_or_misnamed(&provider).await,
            Err(error) => self.answer = VmView::Trouble(error.into()),
        }
        // What follows may destroy something because the Node is missing or not Ready, so that is confirmed.
        let node = self.node().map(|(_, node)| node);
        let in_service = !self.progress().stage.is_ailing() && node.as_ref().is_some_and(|node| node.is("Ready"));
        let name = node.as_ref().map(|node| node.name()).or(self.node_name());
        if let (false, Some(name), Some(target)) = (in_service, name, self.reach.target()) {
            target.nodes.refresh(&Key::global(name)).await?;
        }
        Ok(())
    }

    /// Deleting goes by the owner's marks too, so a wrong provider ID would get the real VM deleted with no drain.
    async fn absent_or_misnamed(&self, provider: &ClassDriver) -> VmView {
        if K::record(&self.machine).provider_id.is_none() || self.verified_vm().is_some() {
            return VmView::Absent;
        }
        match provider.get(VmRef { provider_id: String::new(), ..self.vm_ref() }).await {
            Ok(None) => VmView::Absent,
            Ok(Some((vm, _))) => {
                let message = format!("spec.providerID: there is no such VM, and this Machine's is {}", vm.provider_id);
                VmView::Trouble(Trouble::new(Reason::InvalidSpec, message))
            }
            Err(error) => VmView::Trouble(error.into()),
        }
    }

    /// Whether anything says that the driver was ever asked for a VM.
    pub fn may_have_vm(&self) -> bool {
        let record = K::record(&self.machine);
        record
            .provider_id
            .or(record.driver_state)
            .or(record.node_name)
            .or(self.machine.annotation(VERIFIED_VM))
            .is_some()
    }

    /// Another Machine with a better claim to a VM that has no marks.
    fn rival(&self, vm: &Vm) -> Option<Key> {
        let rank =
            |machine: &Stored<K>| (machine.annotation(VERIFIED_VM).is_none(), machine.created, machine.key().clone());
        let claimants = self.parent.machines.find(&Lookup::vm(&vm.provider_id)?);
        let (.., best) = claimants.iter().map(|machine| rank(machine)).min()?;
        (best != *self.machine.key()).then_some(best)
    }

    pub async fn create(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let Some(provider) = self.provider(wishes).await? else { return Ok(()) };
        let provider = match self.context.classes.protect(&wishes.class).await?.and(self.equip(provider, wishes).await)
        {
            Ok(provider) => provider,
            Err(trouble) => {
                self.answer = VmView::Trouble(trouble);
                return Ok(());
            }
        };
        let defaults = &self.context.defaults;
        let token = match self.reach.target() {
            Some(target) if user_data::wants_token(provider.user_data()) => {
                let lifetime = wishes.creation_timeout.unwrap_or(defaults.creation_timeout);
                Some(
                    self.parent
                        .tokens
                        .issue(&target.cluster, &self.machine.id, &defaults.token_groups, lifetime)
                        .await?,
                )
            }
            _ => None,
        };
        let text = token.as_ref().map(token::Token::text);
        let user_data = user_data::render(
            provider.user_data(),
            self.machine.name(),
            text.as_deref(),
            node_setup::placeholders(wishes),
        );
        let Ok(user_data) = user_data.map_err(|trouble| self.answer = VmView::Trouble(trouble)) else { return Ok(()) };
        let secret = token.as_ref().map_or("", token::Token::secret);
        let (placement, node) = (wishes.placement.clone(), node_setup::for_driver(wishes));
        match provider.create(self.vm_ref(), &user_data, secret.as_bytes(), placement, node).await {
            Ok(response) => {
                self.keep_state(response.state);
                self.answer = VmView::Unfinished;
                response.vm.into_iter().for_each(|vm| self.found(vm));
            }
            Err(error) => self.answer = VmView::Trouble(error.into()),
        }
        Ok(())
    }

    /// With the Machine's own user data, if it has any, and only if that can be filled in.
    async fn equip(&self, mut provider: ClassDriver, wishes: &Wishes) -> Result<ClassDriver, Trouble> {
        if let Some(key) = &wishes.user_data {
            provider = provider.with_user_data(self.context.classes.user_data(key).await?);
        }
        match self.reach.trouble() {
            Some(trouble) if user_data::wants_token(provider.user_data()) => Err(trouble.clone()),
            _ => Ok(provider),
        }
    }

    pub async fn record_vm(&mut self, wishes: &Wishes) -> Result<(), Error> {
        let Some(vm) = self.vm.clone() else { return Ok(()) };
        // A new machine asks again until it leaves this stage, so its status can wait for that write.
        if self.progress().stage != Stage::Creating {
            self.save().await?;
        }
        let verified = VerifiedVm {
            installation: self.context.installation.clone(),
            provider_id: K::record(&self.machine).provider_id.unwrap_or(&vm.provider_id).to_owned(),
            node_labels: self.placement_labels(wishes, &vm),
            adopted: K::record(&self.machine).provider_id.is_some() && self.progress().stage == Stage::Creating,
        };
        let mut patch = K::claim_vm(&self.machine, &vm);
        patch["metadata"]["annotations"][VERIFIED_VM] = json!(verified).to_string().into();
        if let (Some(key), Some(state)) = (K::STATE_ANNOTATION, self.driver_state.take()) {
            patch["metadata"]["annotations"][key] = state.into();
        }
        // They are a third of a Machine, and the API server keeps none from here on unless someone applies to it.
        if self.machine.writers.only_we && !K::WATCHES_WRITERS {
            patch["metadata"]["managedFields"] = json!([{}]);
        }
        self.machine = self.parent.machines.patch(&self.machine, patch).await?;
        info!(provider_id = vm.provider_id, "recorded the VM");
        Ok(())
    }

    /// The common steps go on once it is gone.
    pub async fn delete_vm(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        if self.discard_vm(wishes).await? {
            return Ok(Flow::Common);
        }
        if matches!(self.answer, VmView::Trouble(_) | VmView::NoClass(_)) {
            return Ok(Flow::Again);
        }
        self.report(Stage::Deleting, &Note::DeletingVm).await?;
        Ok(Flow::Until(Requeue::At(self.progress().next_poll(Timestamp::now()))))
    }

    /// Whether nothing is left. A failure becomes the pass's answer.
    pub async fn discard_vm(&mut self, wishes: &Wishes) -> Result<bool, Error> {
        let Some(provider) = self.provider(wishes).await? else { return Ok(false) };
        match provider.delete(self.vm_ref(), false).await {
            Ok(response) if response.done => return Ok(true),
            Ok(response) => self.keep_state(response.state),
            Err(error) => self.answer = VmView::Trouble(error.into()),
        }
        Ok(false)
    }

    async fn provider(&mut self, wishes: &Wishes) -> Result<Option<ClassDriver>, Error> {
        let classes = &self.context.classes;
        let exists = !wishes.class.name.is_empty()
            && (classes.cache.get(&wishes.class).is_some() || classes.cache.refresh(&wishes.class).await?.is_some());
        match classes.provider(&wishes.class).await {
            Ok(provider) => return Ok(Some(provider)),
            Err(trouble) if exists => self.answer = VmView::Trouble(trouble),
            Err(trouble) => self.answer = VmView::NoClass(trouble),
        }
        Ok(None)
    }

    fn owner(&self) -> Owner {
        Owner {
            installation: self.context.installation.clone(),
            api_group: K::group(&()).into(),
            kind: String::new(),
            namespace: self.machine.key().namespace.to_string(),
            name: self.machine.name().into(),
        }
    }

    fn vm_ref(&self) -> VmRef {
        let record = K::record(&self.machine);
        let text = |text: Option<&str>| text.unwrap_or_default().to_owned();
        VmRef { owner: self.owner(), provider_id: text(record.provider_id), state: text(record.driver_state) }
    }

    fn keep_state(&mut self, state: String) {
        if !state.is_empty() {
            self.driver_state = K::STATE_ANNOTATION.map(|_| state.clone());
            K::report_driver_state(&mut self.status, state);
        }
    }

    fn found(&mut self, vm: Vm) {
        let ours = self.owner();
        let whose = match &vm.owner {
            Some(Owner { installation, .. }) if *installation != ours.installation => {
                format!("another installation; a manager with --installation {installation} would claim it")
            }
            Some(owner) if *owner != ours => {
                format!("the Machine {}/{} of {}", owner.namespace, owner.name, owner.api_group)
            }
            None if vm.foreign => "someone else: it does not have this Machine's marks".into(),
            None if let Some(rival) = self.rival(&vm) => format!("the Machine {rival}"),
            _ => {
                self.answer =
                    VmView::Present { stopped: matches!(vm.status(), VmStatus::Stopped | VmStatus::Deleting) };
                K::report_vm(&mut self.status, &vm);
                self.vm = Some(vm);
                return;
            }
        };
        let message = format!("the VM {} belongs to {whose}", vm.provider_id);
        self.answer = VmView::Trouble(Trouble::new(Reason::ForeignVm, message));
    }

    fn placement_labels(&self, wishes: &Wishes, vm: &Vm) -> BTreeMap<String, String> {
        let class = self.context.classes.cache.get(&wishes.class);
        let promised = class.as_ref().and_then(|class| class.spec.as_ref().ok()?.node_template.as_ref());
        let placement = vm.placement.as_ref();
        let sources = [
            (labels::ZONE, placement.map(|actual| &actual.zone), promised.map(|class| &class.zone)),
            (labels::REGION, Some(&vm.region), promised.map(|class| &class.region)),
            (
                labels::INSTANCE_TYPE,
                placement.map(|actual| &actual.instance_type),
                promised.map(|class| &class.instance_type),
            ),
        ];
        let label = |(key, actual, promised): (&str, Option<&String>, Option<&String>)| {
            let value =
                actual.into_iter().chain(promised).find(|value| !value.is_empty() && labels::is_value(value))?;
            Some((key.to_owned(), value.clone()))
        };
        sources.into_iter().filter_map(label).collect()
    }
}
