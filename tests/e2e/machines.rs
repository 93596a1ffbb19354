use base64::prelude::*;
use machinist::cluster::Cluster;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, class, condition, is_deleted, machine, name, pool, says, secret};
use crate::harness::tap::Tap;
use crate::harness::{World, until, until_some};

async fn tokens(world: &World) -> Vec<Value> {
    world.list_in("kube-system", "Secret").await
}

/// Creates the class `boot`, whose user data is `NAME TOKEN` and whose VMs never join by themselves.
async fn class_with_user_data(world: &World) -> std::sync::Arc<Tap> {
    let tap = Tap::start(world).await;
    let class = tap.class("boot", json!({"fault": "NeverJoins"})).with(json!({"secretRef": {"name": "boot"}}));
    world.create_all([secret("boot", json!({"userData": "<<MACHINE_NAME>> <<BOOTSTRAP_TOKEN>>"})), class]).await;
    tap
}

/// Registers a Node as a kubelet without a cloud provider does: with no provider ID and no zone.
async fn register_node(world: &World, name: &str) {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    world.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status})).await;
}

#[tokio::test]
async fn the_token_in_the_user_data_gets_a_kubelet_its_certificate() {
    let world = World::full().await;
    for (binding, role) in [
        ("kubeadm:kubelet-bootstrap", "system:node-bootstrapper"),
        ("kubeadm:node-autoapprove-bootstrap", "system:certificates.k8s.io:certificatesigningrequests:nodeclient"),
    ] {
        let group = "system:bootstrappers:kubeadm:default-node-token";
        world.kubectl(&format!("create clusterrolebinding {binding} --clusterrole={role} --group={group}")).await;
    }
    let tap = class_with_user_data(&world).await;
    world.create_all([machine("one", "boot"), machine("two", "boot")]).await;
    world.until_phase("one", "Pending").await;
    world.until_phase("two", "Pending").await;
    let [one, two] = ["one", "two"]
        .map(|name| tap.user_data_of(name).unwrap().strip_prefix(&format!("{name} ")).unwrap().to_owned());
    assert_ne!(one[..6], two[..6]);

    let mut subject = rcgen::CertificateParams::default();
    subject.distinguished_name.push(rcgen::DnType::CommonName, "system:node:one");
    subject.distinguished_name.push(rcgen::DnType::OrganizationName, "system:nodes");
    let request = subject.serialize_request(&rcgen::KeyPair::generate().unwrap()).unwrap().pem().unwrap();
    let request = json!({
        "metadata": {"name": "one"},
        "spec": {
            "request": BASE64_STANDARD.encode(request),
            "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
            "usages": ["digital signature", "client auth"],
        },
    });
    let kubeconfig = world.sandbox.write_kubeconfig("kubelet", &one).unwrap();
    let kubelet = until_some("the token is accepted", async || Cluster::connect(Some(&kubeconfig)).await.ok()).await;
    let post =
        http::Request::post("/apis/certificates.k8s.io/v1/certificatesigningrequests").body(request.to_string().into());
    kubelet.client().request_text(post.unwrap()).await.unwrap();
    world
        .until_object("CertificateSigningRequest", "one", |request| request["status"]["certificate"].is_string())
        .await;

    register_node(&world, "one").await;
    world.until_phase("one", "Running").await;
    assert_eq!(tokens(&world).await.iter().map(name).collect::<Vec<_>>(), [format!("bootstrap-token-{}", &two[..6])]);
    world.delete("Machine", "two").await;
    world.until_gone("Machine", "two").await;
    assert!(tokens(&world).await.is_empty());
}

#[tokio::test]
async fn a_token_id_that_is_taken_is_never_shared() {
    let mut world = World::unmanaged().await;
    world.start_manager(&["--bootstrap-token-auth-extra-groups=system:bootstrappers:ours"]).await;
    let tap = class_with_user_data(&world).await;
    tap.script().slow = true;
    world.create(machine("one", "boot")).await;
    until("the driver was asked twice", async || tap.script().creates.len() >= 2).await;
    let user_data: Vec<_> = tap.script().creates.iter().map(|create| create.user_data.clone()).collect();
    assert_eq!(user_data[0], user_data[1]);
    let first = tokens(&world).await.remove(0);
    assert_eq!(first["data"]["auth-extra-groups"], BASE64_STANDARD.encode("system:bootstrappers:ours"));

    let taken = format!("kube-system/{}", name(&first));
    world.patch("Secret", &taken, json!({"metadata": {"annotations": {"machinist/machine-uid": "another"}}})).await;
    until("it has another token", async || tokens(&world).await.len() == 2).await;
    tap.script().slow = false;
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    assert_eq!(tokens(&world).await.iter().map(name).collect::<Vec<_>>(), [name(&first)]);
}

#[tokio::test]
async fn the_node_template_is_kept_on_the_node() {
    let world = World::new().await;
    let template = json!({
        "metadata": {"labels": {"team": "web"}, "annotations": {"note": "1"}},
        "spec": {"unschedulable": true, "taints": [{"key": "ours", "value": "1", "effect": "NoSchedule"}]},
    });
    world.create_all([class("silent", json!({"fault": "NeverJoins", "zone": "zone-b"}))]).await;
    world.create(machine("one", "silent").with(json!({"spec": {"nodeTemplate": template}}))).await;
    register_node(&world, "one").await;
    world.until_phase("one", "Running").await;
    let applied = |node: &Value| {
        let metadata = &node["metadata"];
        let spec = &node["spec"];
        [
            metadata["labels"]["team"] == "web",
            metadata["annotations"]["note"] == "1",
            says(&spec["taints"], "ours"),
            spec["unschedulable"] == true,
        ]
    };
    let node = world.get("Node", "one").await;
    assert_eq!(applied(&node), [true; 4]);
    assert_eq!(
        node["metadata"]["labels"],
        json!({
            "team": "web",
            "node.gardener.cloud/machine-name": "one",
            "node.kubernetes.io/instance-type": "m-4",
            "topology.kubernetes.io/region": "region-1",
            "topology.kubernetes.io/zone": "zone-b",
        })
    );

    let theirs = json!([{"key": "theirs", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"}]);
    let labels = json!({"team": "other", "topology.kubernetes.io/zone": "theirs"});
    let drift = json!({"metadata": {"labels": labels, "annotations": {"note": null}}, "spec": {"taints": theirs, "unschedulable": null}});
    world.patch("Node", "one", drift).await;
    world.until_object("Node", "one", |node| applied(node) == [true; 4]).await;
    world.patch("Machine", "one", json!({"spec": {"nodeTemplate": null}})).await;
    let node = world.until_object("Node", "one", |node| applied(node) == [false; 4]).await;
    assert_eq!(
        (&node["spec"]["taints"], &node["metadata"]["labels"]["topology.kubernetes.io/zone"]),
        (&theirs, &json!("theirs"))
    );
}

#[tokio::test]
async fn an_edited_node_label_takes_no_other_node_down() {
    let world = World::new().await;
    register_node(&world, "bystander").await;
    world.create(machine("one", "a")).await;
    world.until_phase("one", "Running").await;
    world.patch("Machine", "one", json!({"metadata": {"labels": {"node": "bystander"}}})).await;
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    assert_eq!(world.names("Node").await, ["bystander"]);
    assert!(world.get("Node", "bystander").await["spec"]["unschedulable"].is_null());
}

#[tokio::test]
async fn a_machine_that_does_not_join_in_time_fails_and_is_replaced() {
    let world = World::new().await;
    let _tap = class_with_user_data(&world).await;
    let hasty = json!({"creationTimeout": "1s"});
    world.create_all([class("full", json!({"fault": "OutOfCapacity"}))]).await;
    world.create_all(["boot", "full"].map(|class| machine(class, class).with(json!({"spec": hasty})))).await;
    assert!(says(
        &world.until_phase("boot", "Failed").await["status"]["lastOperation"],
        "failed to join the cluster in 1s"
    ));
    assert!(tokens(&world).await.is_empty());
    assert_eq!(world.until_phase("full", "Failed").await["status"]["lastOperation"]["errorCode"], "ResourceExhausted");
    world.until_warning("full", "out of capacity").await;

    let template = json!({"spec": hasty.with(json!({"class": {"name": "boot"}}))});
    world.create(pool(1, 1, 0).with(json!({"spec": {"template": template}}))).await;
    until("its first VM was replaced", async || {
        let vms: Vec<_> = world.vms().await.into_iter().filter(|vm| vm.name.starts_with("pool")).collect();
        vms.len() >= 2 && vms[0].deleted
    })
    .await;
}

#[tokio::test]
async fn a_class_and_its_secrets_outlive_their_machines() {
    let world = World::new().await;
    let refs =
        json!({"secretRef": {"name": "data"}, "credentialsSecretRef": {"name": "login", "namespace": "default"}});
    world.create_all([machine("one", "kept"), class("kept", json!({})).with(refs)]).await;
    world.until_last_operation("one", "Secret default/data does not exist").await;
    world.until_warning("kept", "Secret default/data does not exist").await;
    world.create_all([secret("data", json!({})), secret("login", json!({}))]).await;
    assert!(condition(&world.until_phase("one", "Running").await, "Held").is_null());

    let kept = [("MachineClass", "kept"), ("Secret", "data"), ("Secret", "login")];
    for (kind, name) in kept {
        world.delete(kind, name).await;
    }
    world.let_the_manager_work().await;
    for (kind, name) in kept {
        assert!(is_deleted(&world.get(kind, name).await), "{name} is gone");
    }
    world.delete("Machine", "one").await;
    for (kind, name) in kept {
        world.until_gone(kind, name).await;
    }
    assert_eq!(world.live_vms().await, 0);
}

#[tokio::test]
async fn a_class_may_use_another_namespaces_secret_only_by_flag() {
    let mut world = World::new().await;
    let elsewhere = json!({"name": "login", "namespace": "kube-public"});
    let login = secret("login", json!({})).with(json!({"metadata": elsewhere}));
    world
        .create_all([login, class("far", json!({})).with(json!({"secretRef": elsewhere})), machine("one", "far")])
        .await;
    world.until_last_operation("one", "--secret-namespace kube-public").await;
    assert!(world.get("Secret", "kube-public/login").await["metadata"]["finalizers"].is_null());

    world.configure("secretNamespaces={kube-public}").await;
    world.start_manager(&[]).await;
    world.until_phase("one", "Running").await;
    world.create(machine("ignored", "a").with(json!({"metadata": {"namespace": "kube-public"}}))).await;
    world.let_the_manager_work().await;
    assert!(world.get("Machine", "kube-public/ignored").await["status"].is_null());
}

#[tokio::test]
async fn a_recorded_vm_is_adopted_only_by_its_owner() {
    let mut world = World::unmanaged().await;
    world.start_manager(&["--installation=first"]).await;
    let unmarked = world.sim_vm("create", "restored").await;
    world.create(machine("restored", "a").with(json!({"spec": {"providerID": unmarked["providerID"]}}))).await;
    world.create(machine("one", "a")).await;
    world.until_phase("restored", "Running").await;
    let spec = world.until_phase("one", "Running").await["spec"].take();

    world.create(machine("copy", "a").with(json!({"spec": spec}))).await;
    world.until_last_operation("copy", "belongs to the Machine default/one").await;

    world.create(machine("another", "a").with(json!({"spec": {"providerID": unmarked["providerID"]}}))).await;
    world.until_last_operation("another", "belongs to the Machine default/restored").await;

    world.start_manager(&["--installation=second"]).await;
    let held = world.until_object("Machine", "one", |one| says(&condition(one, "Held"), "--installation first")).await;
    assert_eq!(condition(&held, "Held")["reason"], "ForeignVM");
    world.delete("Machine", "one").await;
    world.until_phase("one", "Terminating").await;
    assert!(world.get("Node", "one").await["spec"]["unschedulable"].is_null());
    assert_eq!((world.vms().await.len(), world.live_vms().await), (2, 2));

    world.start_manager(&["--installation=first"]).await;
    world.until_gone("Machine", "one").await;
    assert_eq!(world.live_vms().await, 1);
}
