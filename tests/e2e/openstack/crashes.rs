//! A creation that is cut short after any of its writes ends with one of everything, or with nothing.

use machinist::cloud::Driver;
use machinist::cloud::openstack::OpenStack;
use machinist::cloud::protocol::{Class, CreateRequest, DeleteRequest, ListRequest, Owner, Placement};
use serde_json::json;

use crate::harness::objects::Merge;
use crate::harness::openstack::gateway::{Fault, Gateway};
use crate::harness::openstack::objects::node_class;
use crate::harness::openstack::rig::Tenant;
use crate::harness::{extend_timeout, until};

/// A new driver has forgotten all but the request's state, as a manager has after a crash.
fn restarted() -> OpenStack {
    OpenStack::new(50.try_into().unwrap())
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn every_write_may_be_the_last() {
    extend_timeout();
    let tenant = Tenant::new().await;
    let gateway = Gateway::start(None).await;
    tenant.route(&tenant.network().await.1).await;
    let spec = json!({
        "networks": [{"name": "nodes", "floatingIPNetwork": "public"}, {"name": "nodes"}],
        "dataVolumes": [{"name": "a", "sizeGiB": 1}, {"name": "b", "sizeGiB": 1}],
    });
    let class = Some(Class {
        provider_spec: node_class("a", spec)["spec"]["openstack"].take().with(json!({"kind": "NodeClass"})).to_string(),
        secret_data: [("clouds.yaml".into(), tenant.clouds_yaml(&gateway.keystone()).into())].into(),
        ..Class::default()
    });
    let owner = Some(Owner { installation: "i".into(), api_group: "g".into(), name: "one".into(), ..Owner::default() });
    let placement = Some(Placement { instance_type: "c1-m2".into(), zone: "zone-a".into(), ..Placement::default() });
    let empty = tenant.inventory().await;
    let made = ["floatingips ", "ports one", "ports one-1", "servers one", "volumes one-a", "volumes one-b"];

    let writes =
        ["POST /neutron/v2.0/ports", "POST /neutron/v2.0/floatingips", "POST /cinder", "POST /nova/v2.1/servers"];
    for (write, is_resumed) in writes.into_iter().flat_map(|write| [(write, true), (write, false)]) {
        gateway.once(write, Fault::Dropped);
        let mut request = CreateRequest {
            class: class.clone(),
            owner: owner.clone(),
            placement: placement.clone(),
            ..CreateRequest::default()
        };
        let mut driver = restarted();
        until("the write is cut short", async || {
            driver.create(request.clone()).await.map(|response| request.state = response.state).is_err()
        })
        .await;
        driver = restarted();
        if is_resumed {
            until("the server is built", async || {
                let response = driver.create(request.clone()).await.unwrap();
                request.state = response.state;
                response.done
            })
            .await;
            let mut expected: Vec<String> = made.into_iter().map(String::from).chain(empty.clone()).collect();
            expected.sort();
            assert_eq!(tenant.inventory().await, expected, "{write}");
        } else {
            // The Machine is lost with its state, so only the marks are left to go by.
            request.state.clear();
            let found = driver.list(ListRequest { class: class.clone(), installation: "i".into() }).await.unwrap();
            assert!(found.vms.len() + found.leftovers.len() > 0, "{write}");
        }
        let delete = DeleteRequest {
            class: class.clone(),
            owner: owner.clone(),
            state: request.state,
            ..DeleteRequest::default()
        };
        until("all is deleted", async || driver.delete(delete.clone()).await.is_ok_and(|response| response.done)).await;
        assert_eq!(tenant.inventory().await, empty, "{write}");
    }
}
