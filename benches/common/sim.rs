//! A simulated cloud, and a manager that uses it.
#![allow(dead_code, reason = "only some of the benchmarks that share this file start these")]

use anyhow::Result;
use machinist::cloud::remote;
use machinist::sandbox::sim::console::console_client::ConsoleClient;
use machinist::sandbox::sim::console::{Entry, HistoryRequest};
use machinist::sandbox::{Process, Sandbox, free_port};
use serde_json::{Value, json};

pub struct Simulation {
    _programs: [Process; 2],
    console: ConsoleClient<tonic::transport::Channel>,
}

impl Simulation {
    /// Starts both with these further flags, and creates the MachineClass `a` with the `provider_spec`.
    pub async fn start(sandbox: &Sandbox, [cloud, manager]: [&str; 2], provider_spec: &Value) -> Result<Self> {
        let address = format!("127.0.0.1:{}", free_port());
        let serve = format!("sim serve --kubeconfig=cloud.kubeconfig --listen={address} {cloud}");
        let cloud = super::start(sandbox, "cloud", serve.trim_end(), "is listening").await?;
        let run = format!("run --kubeconfig=manager.kubeconfig --driver=sim={address} {manager}");
        let manager = super::start(sandbox, "manager", run.trim_end(), "leading").await?;
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        sandbox.kubectl(&["create", "--filename=-"], &format!("{}{account}", class("a", provider_spec))).await?;
        let channel =
            remote::channel(&address.parse().map_err(anyhow::Error::msg)?, None).map_err(anyhow::Error::msg)?;
        Ok(Self { _programs: [cloud, manager], console: ConsoleClient::new(channel) })
    }

    /// Returns every VM that there has been.
    pub async fn vms(&self) -> Result<Vec<Entry>> {
        Ok(self.console.clone().history(HistoryRequest {}).await?.into_inner().entries)
    }
}

pub fn class(name: &str, provider_spec: &Value) -> Value {
    json!({
        "apiVersion": "machine.sapcloud.io/v1alpha1",
        "kind": "MachineClass",
        "metadata": {"name": name},
        "provider": "sim",
        "providerSpec": provider_spec,
    })
}
