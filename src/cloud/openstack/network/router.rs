//! The router, its gateway, and its interface to the nodes' subnet.

use http::Method;
use serde_json::{Value, json};

use super::{NetworkSpec, Site, misconfigured};
use crate::api::openstack::given;
use crate::api::openstack::infrastructure::field;
use crate::cloud::ErrorKind;
use crate::cloud::openstack::api::resources::{Port, Router, Subnet};
use crate::cloud::openstack::{Failure, Project};

impl Port {
    pub(super) fn is_in(&self, subnet: &Subnet) -> bool {
        self.fixed_ips.iter().any(|address| address.subnet_id == subnet.id)
    }

    pub(super) fn is_router_interface(&self) -> bool {
        let owners = [
            "network:router_interface",
            "network:router_interface_distributed",
            "network:ha_router_replicated_interface",
        ];
        owners.contains(&self.device_owner.as_str())
    }
}

/// Returns the router that the config names, or else finds or creates ours and corrects its drift.
pub(super) async fn ensure(site: &mut Site<'_>, subnet: &Subnet, spec: &NetworkSpec<'_>) -> Result<Router, Failure> {
    let id = &spec.config.networks.router.id;
    if let Some(former) = site.recorded::<Router>()
        && site.is_replaced::<Router>(id)
        && is_attached(site.project, former, subnet).await?
    {
        return Err(misconfigured(
            "networks.router.id",
            format!("cannot change while the subnet is on the router {former}"),
        ));
    }
    if let Some(id) = given(id) {
        let router =
            site.use_given::<Router>(id).await.map_err(|failure| failure.context(field("networks.router.id")))?;
        if router.external_gateway_info.external_fixed_ips.is_empty() {
            return Err(misconfigured("networks.router.id", format!("the router {id} has no external address")));
        }
        return Ok(router);
    }
    let router = match site.existing::<Router>().await? {
        Some(router) => router,
        None => site.create(json!({})).await?,
    };
    let gateway = &router.external_gateway_info;
    let router = if gateway.network_id != spec.floating_pool.id {
        set_gateway(site.project, &router, spec).await?
    } else if spec.snat.is_some_and(|snat| gateway.enable_snat.is_some_and(|actual| actual != snat)) {
        site.project.update(&router.id, gateway_fields(spec, None)).await?
    } else {
        router
    };
    let fields = vec![("admin_state_up", json!(true), !router.admin_state_up)];
    site.correct_drift(router, fields).await
}

/// Sets the router's external gateway. Tries each subnet that the `spec` allows, until one has a free address.
async fn set_gateway(project: &Project, router: &Router, spec: &NetworkSpec<'_>) -> Result<Router, Failure> {
    let Some(pattern) = &spec.gateway_subnets else {
        return project.update(&router.id, gateway_fields(spec, None)).await;
    };
    let subnets = project.list::<Subnet>(&[("network_id", &spec.floating_pool.id)]).await?;
    let mut failure = misconfigured("floatingPoolSubnetName", "matches no subnet of the floating pool");
    for subnet in subnets.iter().filter(|subnet| pattern.matches(&subnet.name)) {
        match project.update(&router.id, gateway_fields(spec, Some(subnet))).await {
            Err(full) if full.kind == ErrorKind::Exhausted || full.is_not_found() => failure = full,
            outcome => return outcome,
        }
    }
    Err(failure)
}

async fn is_attached(project: &Project, router: &str, subnet: &Subnet) -> Result<bool, Failure> {
    let ports = project.list::<Port>(&[("device_id", router), ("network_id", &subnet.network_id)]).await?;
    Ok(ports.iter().any(|port| port.device_id == router && port.is_router_interface() && port.is_in(subnet)))
}

pub(super) async fn attach(project: &Project, router: &Router, subnet: &Subnet) -> Result<(), Failure> {
    if is_attached(project, &router.id, subnet).await? {
        return Ok(());
    }
    project.act::<Router>(Method::PUT, &router.id, "add_router_interface", json!({"subnet_id": subnet.id})).await
}

fn gateway_fields(spec: &NetworkSpec, subnet: Option<&Subnet>) -> Value {
    let mut gateway = json!({"network_id": spec.floating_pool.id});
    // Most clouds let only an administrator send these two fields, so they are sent only if they are asked for.
    if let Some(snat) = spec.snat {
        gateway["enable_snat"] = snat.into();
    }
    if let Some(subnet) = subnet {
        gateway["external_fixed_ips"] = json!([{"subnet_id": subnet.id}]);
    }
    json!({"external_gateway_info": gateway})
}
