use serde_json::json;

use crate::harness::objects::says;
use crate::harness::openstack::Stack;
use crate::harness::provisioner::{TYPE, ZONE, containers, label, pending};
use crate::harness::until;

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn pending_pods_bring_up_servers_of_the_right_flavor_and_zone() {
    let Stack { mut world, tenant, .. } = Stack::provisioning(json!({})).await;
    world.sandbox.start_controllers().await.unwrap();
    // The second pod would fit the smallest flavor's nominal memory, but not the memory that such a VM reports.
    let cases = [("fits", "1400Mi", "zone-b", "c1-m2"), ("tight", "1680Mi", "zone-a", "c2-m4")];
    for (name, memory, zone, _) in cases {
        world
            .create(pending(name, "1", json!({"containers": containers("500m", memory), "nodeSelector": {ZONE: zone}})))
            .await;
    }
    for (name, _, zone, flavor) in cases {
        let node = world.until_placed(name).await;
        assert_eq!([TYPE, ZONE].map(|key| label(&node, key)), [flavor, zone]);
        let id = node["spec"]["providerID"].as_str().unwrap().strip_prefix("openstack:///").unwrap();
        let server = tenant.get(&format!("nova/servers/{id}")).await["server"].take();
        assert!(says(&server["flavor"], flavor) && server["OS-EXT-AZ:availability_zone"] == zone, "{server}");
    }

    // A quota that was lowered since the last launch is read again, or else counts as a lack of capacity.
    tenant.set_quotas(json!({"instances": 2})).await;
    world.create(pending("more", "1500m", json!({"nodeSelector": {TYPE: "c2-m4", ZONE: "zone-b"}}))).await;
    world.until_warning("more", "quota of 2 instances").await;
    world.delete("Provisioner", "general").await;
    // The pods have no controller, so they block the drain of their nodes.
    for (name, ..) in cases {
        world.delete("Pod", name).await;
    }
    until("the Machines are gone", async || world.names("Machine").await.is_empty()).await;
    assert_eq!(tenant.list("servers").await.len(), 0);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_node_pool_adopts_a_server_launches_another_and_deletes_both() {
    let Stack { mut world, tenant, .. } = Stack::provisioning(json!({})).await;
    world.start_manager(&["--machine-safety-orphan-vms-period=2s", "--orphan-min-age=0s"]).await;
    world.sandbox.start_controllers().await.unwrap();
    let in_zone = |zone: &str| pending(zone, "500m", json!({"nodeSelector": {ZONE: zone}}));
    world.create(in_zone("zone-a")).await;
    world.until_placed("zone-a").await;
    world.sandbox.write("old.yaml", &world.kubectl("get provisioner general --output=yaml").await).unwrap();
    let converted = world.machinist(&["convert", "--filename=old.yaml"]).await.unwrap();
    world.sandbox.kubectl(&["apply", "--filename=-"], &converted).await.unwrap();
    world.until_claims("general", &["c1-m2"]).await;
    world.create(in_zone("zone-b")).await;
    world.until_claims("general", &["c1-m2"; 2]).await;
    world.until_swept().await;
    assert_eq!(tenant.list("servers").await.len(), 2);

    world.delete("Pod", "").await;
    world.delete("NodePool", "general").await;
    until("the claims are gone", async || world.names("NodeClaim").await.is_empty()).await;
    assert_eq!(tenant.list("servers").await.len(), 0);
    assert!(world.events_with_reason("OrphanDeleted").await.is_empty());
}
