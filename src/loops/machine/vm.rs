//! The steps that call the machine's infrastructure provider.

use std::ops::Deref;

use engine::lifecycle::{Stage, VmView};
use machinist::api::names;
use machinist::cluster::{Error, Key};
use serde_json::json;
use tracing::info;

use super::node;
use super::pass::Pass;
use crate::adapters::driver::DriverProvider;
use crate::fleet::machine::{InfrastructureProvider, TerminalFailure, VmStatus};

/// Dereferences to the machine's external provider if it has one, and otherwise to the driver of its class.
pub struct Provider<'a>(DriverProvider<'a>);

impl<'a> Deref for Provider<'a> {
    type Target = dyn InfrastructureProvider + 'a;

    fn deref(&self) -> &Self::Target {
        match self.0.machine.external_provider() {
            Some(external) => external,
            None => &self.0,
        }
    }
}

pub fn provider<'a>(pass: &'a Pass) -> Provider<'a> {
    Provider(DriverProvider {
        api: pass.api,
        tokens: &pass.machine_loop.tokens,
        machine: &pass.machine,
        desired: &pass.desired,
        connection: &pass.connection,
        now: pass.now,
    })
}

pub async fn add_finalizer(pass: &mut Pass<'_>, if_class_works: bool) -> Result<(), Error> {
    let checked = if if_class_works { provider(pass).check().await } else { Ok(()) };
    match checked {
        Ok(()) => {
            pass.machine =
                pass.api.machines.set_finalizer(&pass.machine, pass.api.machine_kind.finalizer, true).await?;
        }
        Err(trouble) => pass.vm = VmView::Trouble(trouble),
    }
    Ok(())
}

pub async fn create(pass: &mut Pass<'_>) -> Result<(), Error> {
    let status = provider(pass).ensure().await?;
    accept(pass, status).await
}

pub async fn observe(pass: &mut Pass<'_>) -> Result<(), Error> {
    let status = provider(pass).observe().await?;
    accept(pass, status).await?;

    // The next step may destroy something because the Node is missing or not Ready, so a cache's word is not enough.
    let node = pass.node();
    let is_in_service = !pass.stage().is_unhealthy() && node.as_ref().is_some_and(|node| node.is("Ready"));
    let name = node.as_ref().map(|node| node.name()).or(pass.node_name());
    if let Some((name, target)) = name.zip(pass.connection.target()).filter(|_| !is_in_service) {
        target.nodes.refresh(&Key::global(name)).await?;
    }
    Ok(())
}

/// Reads the objects of external providers. That is due in every pass, since a change of them is what triggers one.
pub async fn follow_external_providers(pass: &mut Pass<'_>) -> Result<(), Error> {
    if pass.machine.deleted && !pass.has_finalizer() {
        return Ok(());
    }
    if let Some(bootstrap) = pass.machine.bootstrap_provider().filter(|_| !pass.machine.deleted) {
        let status = bootstrap.ensure().await?;
        pass.amend(status.patch).await?;
        pass.report.provider_conditions.push(status.condition);
        if let Some(failure) = status.failure {
            fail(pass, failure).await?;
        }
    }
    if let Some(external) = pass.machine.external_provider() {
        let status = if pass.machine.deleted { external.observe().await? } else { external.ensure().await? };
        let is_recorded = external.is_recorded(status.found.as_ref());
        accept(pass, status).await?;
        if !is_recorded {
            record(pass).await?;
        }
    }
    Ok(())
}

/// Takes in what the provider has said.
async fn accept(pass: &mut Pass<'_>, status: VmStatus) -> Result<(), Error> {
    let report = &mut pass.report;
    report.addresses = status.addresses.or(report.addresses.take());
    report.driver_state = status.driver_state.or(report.driver_state.take());
    report.provider_conditions.extend(status.condition);
    pass.found_vm = status.found.or(pass.found_vm.take());
    pass.vm = status.view;

    if !status.node_labels.is_empty() && pass.stage() != Stage::Creating {
        node::change(pass, |settings| settings.labels.extend(status.node_labels)).await?;
    }
    match status.failure {
        Some(failure) => fail(pass, failure).await,
        None => Ok(()),
    }
}

/// Records a failure that the machine never recovers from, unless it has one already.
pub async fn fail(pass: &mut Pass<'_>, failure: TerminalFailure) -> Result<(), Error> {
    if pass.stage() != Stage::Failed {
        let message = failure.message.clone();
        pass.report.terminal_failure = Some(failure);
        pass.write_status().await?;
        pass.warn("MachineFailed", &message);
    }
    Ok(())
}

pub async fn record(pass: &mut Pass<'_>) -> Result<(), Error> {
    let Some(found) = pass.found_vm.clone() else { return Ok(()) };
    // A new machine asks for its VM again until it leaves this stage, so its status can wait for that write.
    if pass.stage() != Stage::Creating {
        pass.write_status().await?;
    }
    let kind = pass.api.machine_kind;
    let mut patch = provider(pass).record_patch(&found);
    if let Some(state) = pass.report.driver_state.take_if(|_| !kind.has_driver_state_field) {
        patch["metadata"]["annotations"][names::DRIVER_STATE] = state.into();
    }
    // `managedFields` are a third of a Machine. Once they are cleared, the API server keeps none until someone applies.
    if pass.machine.writers.is_only_ours && kind.rival_controller.is_none() {
        patch["metadata"]["managedFields"] = json!([{}]);
    }
    pass.amend(Some(patch)).await?;
    info!(provider_id = found.provider_id, "recorded the VM");
    Ok(())
}
