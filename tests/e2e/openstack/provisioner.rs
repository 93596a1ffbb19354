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
    // The second would fit the nominal memory of the smallest flavor, and not what a VM reports of it.
    let wishes = [("fits", "1400Mi", "zone-b", "c1-m2"), ("tight", "1680Mi", "zone-a", "c2-m4")];
    for (name, memory, zone, _) in wishes {
        world
            .create(pending(name, "1", json!({"containers": containers("500m", memory), "nodeSelector": {ZONE: zone}})))
            .await;
    }
    for (name, _, zone, flavor) in wishes {
        let node = world.until_placed(name).await;
        assert_eq!([TYPE, ZONE].map(|key| label(&node, key)), [flavor, zone]);
        let id = node["spec"]["providerID"].as_str().unwrap().strip_prefix("openstack:///").unwrap();
        let server = tenant.get(&format!("nova/servers/{id}")).await["server"].take();
        assert!(says(&server["flavor"], flavor) && server["OS-EXT-AZ:availability_zone"] == zone, "{server}");
    }

    // A full quota is no capacity, and leaves nothing behind.
    tenant.limit(json!({"instances": 2})).await;
    world.create(pending("more", "1500m", json!({"nodeSelector": {TYPE: "c2-m4", ZONE: "zone-b"}}))).await;
    world.until_warning("more", "out of capacity").await;
    world.delete("Provisioner", "general").await;
    // They have no controller, and so keep their nodes.
    for (name, ..) in wishes {
        world.delete("Pod", name).await;
    }
    until("the Machines are gone", async || world.names("Machine").await.is_empty()).await;
    assert_eq!(tenant.list("servers").await.len(), 0);
}
