//! Taking over machine-controller-manager's servers, and sweeping up after it and after ourselves.

use serde_json::{Value, json};

use crate::harness::objects::{Merge, machine};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::server_id;
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::until;

async fn names(tenant: &Tenant, kind: &str) -> Vec<String> {
    let all = tenant.list(kind).await;
    let mut names: Vec<String> = all.iter().filter_map(|each| each["name"].as_str()).map(String::from).collect();
    names.retain(|name| !name.is_empty());
    names.sort();
    names
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn upstreams_servers_become_ours_and_what_has_no_machine_is_swept() {
    let mut stack = Stack::new().await;
    let class = stack.class("a", json!({})).await;
    let (network, _) = stack.tenant.network().await;
    let Stack { world, tenant, .. } = &mut stack;
    let tags = &class["providerSpec"]["spec"]["tags"];
    let image = id(&tenant.get("glance/images?name=node-image").await["images"][0]);
    let flavor = Tenant::make_flavor(&format!("plain-{}", tenant.name), json!({})).await;
    let make_port = async |name: &str, tags: &Value| {
        let port = id(&tenant.create("neutron/ports", "port", json!({"name": name, "network_id": network})).await);
        let tags = json!({"tags": tags.as_object().unwrap().keys().collect::<Vec<_>>()});
        tenant.call(http::Method::PUT, &format!("neutron/ports/{port}/tags"), tags).await;
        port
    };
    let make_server = async |name: &str, tags: &Value| {
        let networks = json!([{"port": make_port(name, tags).await}]);
        let server =
            json!({"name": name, "networks": networks, "metadata": tags, "imageRef": image, "flavorRef": flavor});
        id(&tenant.create("nova/servers", "server", server).await)
    };
    let recorded = make_server("recorded", tags).await;
    let begun = make_server("begun", tags).await;
    let lost = make_server("lost", tags).await;
    make_server("neighbour", &json!({"kubernetes.io-cluster-another": "1", "kubernetes.io-role-node": "1"})).await;
    make_port("leaked", tags).await;
    for name in ["recorded", "leaked"] {
        tenant.create("cinder/volumes", "volume", json!({"name": name, "size": 1, "metadata": tags})).await;
    }
    until("they are built", async || tenant.list("servers").await.iter().all(|server| server["status"] == "ACTIVE"))
        .await;

    let broken = json!({"os-resetState": {"state": "error"}});
    Tenant::admin().call(http::Method::POST, &format!("nova/servers/{lost}/action"), broken).await;

    world.manager = None;
    let provider_id = json!({"spec": {"providerID": format!("openstack:///RegionOne/{recorded}")}});
    world.create_all([class.clone(), machine("recorded", "a").with(provider_id), machine("begun", "a")]).await;
    world.configure("takeOver=true").await;
    world.start_manager(&["--orphan-min-age=1s"]).await;
    assert_eq!(server_id(&world.until_phase("recorded", "Running").await), recorded);
    assert_eq!(server_id(&world.until_phase("begun", "Running").await), begun);
    world.until_metric("machinist_orphans_deleted_total 2").await;
    for kind in ["servers", "ports"] {
        assert_eq!(names(tenant, kind).await, ["begun", "neighbour", "recorded"], "{kind}");
    }
    assert_eq!(names(tenant, "volumes").await, ["recorded"]);
    let metadata = tenant.get(&format!("nova/servers/{recorded}")).await["server"]["metadata"].take();
    assert_eq!(metadata.clone().with(tags.clone()), metadata);

    world.delete("Machine", "recorded").await;
    world.until_gone("Machine", "recorded").await;
    assert_eq!(
        (names(tenant, "ports").await, names(tenant, "volumes").await.len()),
        (vec!["begun".into(), "neighbour".into()], 0)
    );

    // The servers keep our owner marks, so a manager without --take-over sweeps them too.
    world.manager = None;
    world.orphan_vm("begun").await;
    world.configure("installation=default").await;
    world.start_manager(&["--orphan-min-age=0"]).await;
    world.until_metric("machinist_orphans_deleted_total 1").await;
    assert_eq!([names(tenant, "servers").await, names(tenant, "ports").await], [["neighbour"]; 2]);
}
