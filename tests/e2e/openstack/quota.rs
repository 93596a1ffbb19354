//! Planning within a project's quotas.

use http::Method;
use serde_json::json;

use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::node_class;
use crate::harness::openstack::rig::Tenant;
use crate::harness::provisioner::pending;
use crate::harness::until;

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn what_fits_is_launched_nothing_is_refused_and_each_quota_is_named() {
    let Stack { world, tenant, gateway } = &Stack::with_node_classes(&[]).await;
    let admin = Tenant::admin();
    let project = &tenant.project;
    let set_ports = async |port: i32| {
        admin.call(Method::PUT, &format!("neutron/quotas/{project}"), json!({"quota": {"port": port}})).await
    };
    let set_volumes = async |volumes: i32| {
        Tenant::admin_with_project()
            .await
            .call(Method::PUT, &format!("cinder/os-quota-sets/{project}"), json!({"quota_set": {"volumes": volumes}}))
            .await
    };
    tenant.set_quotas(json!({"cores": 4})).await;
    let class = node_class("a", json!({"flavors": ["c2-m4"], "dataVolumes": [{"name": "data", "sizeGiB": 1}]}));
    world.create_all([class, node_pool("own", json!({}), never_consolidated())]).await;
    let pods: Vec<String> = (0..7).map(|index| format!("web-{index}")).collect();
    world.create_all(pods.iter().map(|pod| pending(pod, "2", json!({})))).await;
    let until_blocked = async |servers: usize, quota: &str| {
        let words = format!("another machine would exceed the cloud's quota of {quota}");
        world.until_event_about_one_of(&pods, "FailedScheduling", &words).await;
        world.until_claims("own", &vec!["c2-m4"; servers]).await;
        until("status names the quota", async || world.inspect("status").await.contains(&words)).await;
    };
    until_blocked(2, "4 cores").await;

    set_ports(3).await;
    tenant.set_quotas(json!({"cores": 99})).await;
    until_blocked(3, "3 ports").await;
    set_volumes(4).await;
    set_ports(99).await;
    until_blocked(4, "4 volumes").await;
    let refused: Vec<_> = gateway.log("POST").into_iter().filter(|exchange| exchange.status >= 400).collect();
    assert!(refused.iter().all(|exchange| exchange.status == 401), "{refused:?}");
    assert!(world.events_with_reason("InsufficientCapacityError").await.is_empty());
}
