//! The calls that no loop makes for a Gardener Machine, sent to the driver itself.

use std::time::Duration;

use machinist::cloud::openstack::OpenStack;
use machinist::cloud::protocol::{
    Class, CreateRequest, DeleteRequest, InstanceTypesRequest, ListRequest, Owner, Placement,
};
use machinist::cloud::{Driver, ErrorKind};
use serde_json::json;

use crate::harness::objects::Merge;
use crate::harness::openstack::gateway::{Fault, Gateway};
use crate::harness::openstack::objects;
use crate::harness::openstack::rig::Tenant;
use crate::harness::{extend_timeout, until, until_some};

async fn class(tenant: &Tenant, gateway: &Gateway) -> Class {
    extend_timeout();
    let (network, subnet) = tenant.network().await;
    let secret = tenant.credentials().with(json!({"authURL": gateway.keystone()}));
    let secret = secret.as_object().unwrap().iter().map(|(key, value)| (key.clone(), value.as_str().unwrap().into()));
    let provider_spec =
        objects::class("", json!({"networkID": network, "subnetID": subnet}))["providerSpec"].to_string();
    Class { provider_spec, secret_data: secret.collect(), ..Class::default() }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn flavors_are_instance_types_and_requests_keep_their_pace() {
    let tenant = Tenant::new().await;
    let gateway = Gateway::start(None).await;
    let driver = OpenStack::new(4.try_into().unwrap());
    let mut class = class(&tenant, &gateway).await;
    let gpu = format!("gpu-{}", tenant.name);
    Tenant::make_flavor(&gpu, json!({"resources:VGPU": "2"})).await;
    let annotations = [
        ("machinist/flavors", format!("c2-*, {gpu}")),
        ("machinist/zones", "zone-a,zone-b".into()),
        ("machinist/flavor-overrides", "c2-m8: {price: 0.5, capacity: {memory: 7Gi}}".into()),
    ];
    class.annotations = annotations.map(|(key, value)| (key.to_owned(), value)).into();
    let kinds =
        driver.instance_types(InstanceTypesRequest { class: Some(class.clone()) }).await.unwrap().instance_types;
    let seen = kinds
        .iter()
        .map(|kind| (&*kind.name, &*kind.capacity["memory"], kind.offerings.len(), kind.offerings[1].price_micros));
    // The flavor without a disk is left out, since it could not boot.
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [("c2-m4", "4096Mi", 2, 76_000), ("c2-m8", "7Gi", 2, 500_000), (&*gpu, "4096Mi", 2, 2_076_000)]
    );
    assert_eq!(kinds[2].capacity["nvidia.com/gpu"], "2");

    class.annotations.insert("machinist/zones".into(), "zone-x".into());
    let error = driver.instance_types(InstanceTypesRequest { class: Some(class.clone()) }).await.unwrap_err();
    assert!(error.kind == ErrorKind::BadClass && error.message.contains("machinist/zones"), "{error}");

    // A busy host can only delay requests, so this bound cannot fail by chance.
    let began = std::time::Instant::now();
    let before = gateway.log("").len();
    let list = || driver.list(ListRequest { class: Some(class.clone()), installation: "any".into() });
    futures::future::try_join_all([list(), list(), list(), list()]).await.unwrap();
    let requests = gateway.log("").split_off(before);
    assert!(
        requests.len() >= 12
            && requests.iter().map(|request| request.at).max().unwrap() - began >= Duration::from_millis(2500)
    );
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn another_apis_machine_is_placed_listed_and_deleted() {
    let tenant = Tenant::new().await;
    let gateway = Gateway::start(None).await;
    let driver = OpenStack::new(50.try_into().unwrap());
    let class = Some(class(&tenant, &gateway).await);
    let owner = |name: &str| {
        Some(Owner {
            installation: "a/b".into(),
            api_group: "karpenter.sh".into(),
            kind: String::new(),
            namespace: String::new(),
            name: name.into(),
        })
    };
    let placement = Some(Placement {
        instance_type: "c2-m8".into(),
        zone: "zone-b".into(),
        capacity_type: "on-demand".into(),
        ..Placement::default()
    });
    let mut request = CreateRequest {
        class: class.clone(),
        owner: owner("placed"),
        placement: placement.clone(),
        ..CreateRequest::default()
    };
    let vm = until_some("the server is built", async || {
        let response = driver.create(request.clone()).await.unwrap();
        request.state = response.state;
        response.vm
    })
    .await;
    assert_eq!(vm.provider_id, format!("openstack:///{}", tenant.list("servers").await[0]["id"].as_str().unwrap()));
    assert_eq!(vm.placement, placement);

    // This creation gets as far as its port, and makes no server.
    let mut cut_short = CreateRequest { owner: owner("cut-short"), state: String::new(), ..request.clone() };
    cut_short.state = driver.create(cut_short.clone()).await.unwrap().state;
    gateway.once("POST /nova/v2.1/servers", Fault::Refused(503));
    assert_eq!(driver.create(cut_short.clone()).await.unwrap_err().kind, ErrorKind::Transient);
    let too_long = driver.create(CreateRequest { user_data: vec![b'x'; 50_000], ..cut_short }).await.unwrap_err();
    assert!(
        too_long.kind == ErrorKind::BadClass && too_long.message.contains("userData: has 50000 bytes"),
        "{too_long}"
    );

    let list = async |installation: &str| {
        driver.list(ListRequest { class: class.clone(), installation: installation.into() }).await.unwrap()
    };
    let ours = list("a/b").await;
    let theirs = list("other").await;
    assert_eq!((ours.vms.len(), &ours.vms[0].provider_id), (1, &vm.provider_id));
    assert_eq!(
        ours.leftovers.iter().map(|left| (&*left.kind, left.owner.clone())).collect::<Vec<_>>(),
        [("port", owner("cut-short"))]
    );
    assert!(theirs.vms.is_empty() && theirs.leftovers.is_empty());

    let delete = |name, provider_id: &str| {
        driver.delete(DeleteRequest {
            class: class.clone(),
            owner: owner(name),
            provider_id: provider_id.into(),
            ..DeleteRequest::default()
        })
    };
    assert!(delete("cut-short", &vm.provider_id).await.unwrap_err().message.contains("is left alone"));
    for name in ["cut-short", "placed"] {
        until("it is gone", async || delete(name, "").await.unwrap().done).await;
    }
    assert_eq!(tenant.inventory().await, ["networks nodes", "subnets nodes"]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_list_starts_over_if_its_marker_is_refused_and_a_silent_cloud_is_given_up_on() {
    let tenant = Tenant::new().await;
    let gateway = Gateway::start(None).await;
    let driver = OpenStack::new(50.try_into().unwrap());
    let class = Some(class(&tenant, &gateway).await);
    gateway.once("GET /nova/v2.1/flavors/detail?marker", Fault::Refused(400));
    let kinds = driver.instance_types(InstanceTypesRequest { class: class.clone() }).await.unwrap().instance_types;
    assert!(["c1-m2", "c8-m32", "too-big"].iter().all(|name| kinds.iter().any(|kind| kind.name == *name)), "{kinds:?}");
    assert!(gateway.log("marker").iter().any(|page| page.status == 400));

    gateway.once("GET /nova/v2.1/servers", Fault::Ignored);
    let error = driver.list(ListRequest { class, installation: "any".into() }).await.unwrap_err();
    assert!(error.kind == ErrorKind::Transient && error.message.contains("no answer from Nova"), "{error}");
}
