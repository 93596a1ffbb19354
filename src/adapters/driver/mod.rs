//! A class's driver as the [`InfrastructureProvider`] of one machine.

mod node_setup;
mod token;
mod user_data;

use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::{Stage, Trouble, VmView};
use jiff::Timestamp;
use machinist::api::labels::{self, Labels};
use machinist::api::names;
use machinist::api::state::VerifiedVm;
use machinist::cloud::protocol::{self, Owner, Vm};
use machinist::cloud::{ClassDriver, VmRef};
use machinist::cluster::{Error, Key, Lookup};
use serde_json::{Value, json};

use self::token::Token;
pub use self::token::Tokens;
use crate::fleet::machine::{Deletion, DesiredMachine, FoundVm, InfrastructureProvider, Machine, VmStatus};
use crate::fleet::{Connection, ServedApi};

pub struct DriverProvider<'a> {
    pub api: &'a ServedApi,
    pub tokens: &'a Tokens,
    pub machine: &'a Arc<dyn Machine>,
    pub desired: &'a DesiredMachine,
    pub connection: &'a Connection,
    pub now: Timestamp,
}

#[async_trait::async_trait]
impl InfrastructureProvider for DriverProvider<'_> {
    async fn check(&self) -> Result<(), Trouble> {
        self.api.context.classes.check(&self.class()).await
    }

    async fn ensure(&self) -> Result<VmStatus, Error> {
        let driver = match self.driver_for_new_vm().await {
            Ok(driver) => driver,
            Err(trouble) => return self.unavailable(trouble).await.map(Into::into),
        };
        self.api.context.classes.add_finalizers(&self.class()).await?;
        let token = self.issue_token(&driver).await?;
        let token_text = token.as_ref().map(Token::text);
        let placeholders = node_setup::placeholders(self.desired);
        let user_data =
            match user_data::render(driver.user_data(), self.machine.name(), token_text.as_deref(), placeholders) {
                Ok(user_data) => user_data,
                Err(trouble) => return Ok(VmView::Trouble(trouble).into()),
            };

        let secret = token.as_ref().map_or("", Token::secret).as_bytes();
        let placement = self.desired.placement.clone();
        Ok(
            match driver
                .create(self.vm_ref(), &user_data, secret, placement, node_setup::for_driver(self.desired))
                .await
            {
                Ok(response) => {
                    let status = response.vm.map_or(VmView::Unfinished.into(), |vm| self.status_of(&vm));
                    VmStatus { driver_state: non_empty(response.state), ..status }
                }
                Err(error) => VmView::Trouble(error.into()).into(),
            },
        )
    }

    async fn observe(&self) -> Result<VmStatus, Error> {
        let driver = match self.driver().await {
            Ok(driver) => driver,
            Err(trouble) => return self.unavailable(trouble).await.map(Into::into),
        };
        Ok(match driver.get(self.vm_ref()).await {
            Ok(Some((vm, state))) => VmStatus { driver_state: non_empty(state), ..self.status_of(&vm) },
            Ok(None) => self.absent_or_misnamed(&driver).await.into(),
            Err(error) => VmView::Trouble(error.into()).into(),
        })
    }

    async fn delete(&self) -> Result<Deletion, Error> {
        let driver = match self.driver().await {
            Ok(driver) => driver,
            Err(trouble) => return self.unavailable(trouble).await.map(Deletion::Failed),
        };
        Ok(match driver.delete(self.vm_ref(), false).await {
            Ok(response) if response.done => Deletion::Done,
            Ok(response) => Deletion::Unfinished(non_empty(response.state)),
            Err(error) => Deletion::Failed(VmView::Trouble(error.into())),
        })
    }

    fn is_recorded(&self, _: Option<&FoundVm>) -> bool {
        self.machine.verified_vm(self.installation()).is_some()
    }

    fn record_patch(&self, found: &FoundVm) -> Value {
        let observed = self.machine.observed();
        // A provider ID that the user wrote keeps its spelling.
        let provider_id = observed.provider_id.unwrap_or(&found.provider_id).to_owned();
        let mut patch = self.machine.vm_patch(&FoundVm { provider_id: provider_id.clone(), ..found.clone() });
        let verified = VerifiedVm {
            installation: self.installation().into(),
            provider_id,
            node_labels: found.placement.clone(),
            adopted: observed.provider_id.is_some() && observed.progress.stage == Stage::Creating,
            image_id: found.image_id.clone(),
        };
        patch["metadata"]["annotations"][names::VERIFIED_VM] = json!(verified).to_string().into();
        patch
    }

    async fn revoke_join_credentials(&self) -> Result<(), Error> {
        match self.connection.target() {
            Some(target) => self.tokens.revoke(&target.cluster, &self.machine.id).await,
            None => Ok(()),
        }
    }
}

impl DriverProvider<'_> {
    fn installation(&self) -> &str {
        &self.api.context.settings.installation
    }

    fn class(&self) -> Key {
        self.machine.class().unwrap_or_default()
    }

    async fn driver(&self) -> Result<ClassDriver, Trouble> {
        let classes = &self.api.context.classes;
        classes.get_or_refresh(&self.class()).await?;
        classes.driver(&self.class()).await
    }

    /// Returns the driver with the machine's own user data, if it has any, and only if that can be filled in.
    async fn driver_for_new_vm(&self) -> Result<ClassDriver, Trouble> {
        let classes = &self.api.context.classes;
        let driver = if let Some(secret) = &self.desired.user_data {
            self.driver().await?.with_user_data(classes.user_data(secret).await?)
        } else {
            classes.get_or_refresh(&self.class()).await?;
            classes.driver_for_new_vm(&self.class()).await?
        };
        match self.connection.outage() {
            Some(outage) if user_data::wants_token(driver.user_data()) => Err(outage.clone()),
            _ => Ok(driver),
        }
    }

    /// Tells a class that does not exist, by the API server's own word, from any other reason for having no driver.
    async fn unavailable(&self, trouble: Trouble) -> Result<VmView, Error> {
        let exists = self.api.context.classes.get_or_refresh(&self.class()).await?.is_some();
        Ok(if exists { VmView::Trouble(trouble) } else { VmView::NoClass(trouble) })
    }

    async fn issue_token(&self, driver: &ClassDriver) -> Result<Option<Token>, Error> {
        let Some(target) = self.connection.target().filter(|_| user_data::wants_token(driver.user_data())) else {
            return Ok(None);
        };
        let defaults = &self.api.context.settings.defaults;
        let lifetime = self.desired.creation_timeout.unwrap_or(defaults.creation_timeout);
        self.tokens.issue(&target.cluster, &self.machine.id, &defaults.token_groups, lifetime, self.now).await.map(Some)
    }

    fn owner(&self) -> Owner {
        let resource = self.api.machines.resource();
        // A VM keeps the marks of the machine that it was made for.
        let kind = self.machine.state().adopted.as_ref().map_or(&resource.kind, |adopted| &adopted.kind);
        Owner::new(self.installation(), &resource.group, kind, self.machine.key())
    }

    fn vm_ref(&self) -> VmRef {
        let observed = self.machine.observed();
        VmRef {
            owner: self.owner(),
            provider_id: observed.provider_id.unwrap_or_default().into(),
            state: observed.driver_state.unwrap_or_default().into(),
        }
    }

    /// A driver deletes by the owner marks too, so a wrong provider ID would get the real VM deleted with no drain.
    async fn absent_or_misnamed(&self, driver: &ClassDriver) -> VmView {
        if self.machine.observed().provider_id.is_none() || self.is_recorded(None) {
            return VmView::Absent;
        }
        match driver.get(VmRef { provider_id: String::new(), ..self.vm_ref() }).await {
            Ok(None) => VmView::Absent,
            Ok(Some((vm, _))) => {
                let message = format!("spec.providerID: there is no such VM, and this Machine's is {}", vm.provider_id);
                VmView::Trouble(Trouble::new(Reason::InvalidSpec, message))
            }
            Err(error) => VmView::Trouble(error.into()),
        }
    }

    fn status_of(&self, vm: &Vm) -> VmStatus {
        if let Some(owner) = self.other_owner(vm) {
            let message = format!("the VM {} belongs to {owner}", vm.provider_id);
            return VmView::Trouble(Trouble::new(Reason::ForeignVm, message)).into();
        }
        let stopped = matches!(vm.status(), protocol::VmStatus::Stopped | protocol::VmStatus::Deleting);
        let found = FoundVm {
            provider_id: vm.provider_id.clone(),
            node_name: non_empty(vm.node_name.clone()),
            placement: self.placement_labels(vm),
            image_id: protocol::optional_id(&vm.image_id),
        };
        VmStatus { found: Some(found), addresses: Some(vm.node_addresses()), ..VmView::Present { stopped }.into() }
    }

    /// Says whose the VM is, unless it is this machine's.
    fn other_owner(&self, vm: &Vm) -> Option<String> {
        match &vm.owner {
            Some(Owner { installation, .. }) if installation != self.installation() => {
                Some(format!("another installation; a manager with --installation {installation} would claim it"))
            }
            Some(owner) if *owner == self.owner() => None,
            Some(owner) => {
                Some(format!("the {} {}/{} of {}", owner.machine_kind(), owner.namespace, owner.name, owner.api_group))
            }
            None if vm.foreign => Some("someone else: it does not have this Machine's marks".into()),
            None => self.better_claimant(vm).map(|machine| format!("the Machine {machine}")),
        }
    }

    /// Of the machines that name one VM without marks, it belongs to the one that has verified it, or else the oldest.
    fn better_claimant(&self, vm: &Vm) -> Option<Key> {
        let rank = |machine: &Arc<dyn Machine>| {
            (machine.annotation(names::VERIFIED_VM).is_none(), machine.created, machine.key().clone())
        };
        let claimants = self.api.machines.find(&Lookup::vm(&vm.provider_id)?);
        let (.., best) = claimants.iter().map(rank).min()?;
        (best != *self.machine.key()).then_some(best)
    }

    /// Returns where the driver says that the VM is, and otherwise where the class does.
    fn placement_labels(&self, vm: &Vm) -> Labels {
        let of_class = self.api.context.classes.node_template(&self.class()).labels;
        let placement = vm.placement.as_ref();
        let of_driver = [
            (labels::ZONE, placement.map(|placement| &placement.zone)),
            (labels::REGION, Some(&vm.region)),
            (labels::INSTANCE_TYPE, placement.map(|placement| &placement.instance_type)),
        ];
        let label = |(key, reported): (&str, Option<&String>)| {
            let mut values = reported.into_iter().chain(of_class.get(key));
            Some((key.to_owned(), values.find(|value| !value.is_empty() && labels::is_value(value))?.clone()))
        };
        of_driver.into_iter().filter_map(label).collect()
    }
}

fn non_empty(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}
