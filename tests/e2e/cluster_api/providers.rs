//! The provider contract, and workload clusters.

use serde_json::{Value, json};

use super::health_checks::check;
use crate::harness::cluster_api::{self, crds, deployment, object};
use crate::harness::objects::{Merge, condition, name, says, secret};
use crate::harness::provider::{Contract, Provider, provider_deployment, reference, template};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

pub async fn management(crds: &str, contract: Contract) -> World {
    let mut world = World::unmanaged_cluster_api(&(crds.to_owned() + &contract.crds())).await;
    world.delete("RoleBinding", "machinist:default:gardener").await;
    world.configure("controllers={cluster-api}").await;
    world.start_manager(&[]).await;
    let sized = |name| template("BoxMachineTemplate", name, json!({"size": name}));
    world.create_all([template("BootConfigTemplate", "boot", json!({})), sized("small"), sized("large")]).await;
    world
}

/// Starts a workload cluster, in which the manager has the rights that the chart gives it there.
pub async fn workload() -> World {
    let mut world = World::plain("").await;
    world.configure("target.rbacOnly=true").await;
    world
}

pub fn cluster(name: &str) -> Value {
    object("Cluster", name, json!({"paused": false}))
}

pub async fn clones(world: &World) -> [Vec<String>; 2] {
    [world.names("BootConfig").await, world.names("BoxMachine").await]
}

async fn until_ready(world: &World, deployment: &str, replicas: u32) {
    let is_done = |status: &Value| status["availableReplicas"] == replicas && status["phase"] == "Running";
    world.until_object("MachineDeployment", deployment, |deployment| is_done(&deployment["status"])).await;
}

pub async fn machines_are_made_rolled_and_deleted_by_the_contract(crds: &str, contract: Contract) {
    let (world, main) = tokio::join!(management(crds, contract), workload());
    world.create_all([cluster("main"), main.kubeconfig_secret("main", "manager").await]).await;
    let test = async {
        world.create(provider_deployment("pool", "main", 2)).await;
        let pool = world.until_rolled_out().await;
        assert_eq!(pool["metadata"]["ownerReferences"][0]["kind"], "Cluster");
        let names = world.names("Machine").await;
        assert_eq!(clones(&world).await, [names.clone(), names.clone()]);
        let own = &names[0];
        let host = format!("host-{}", names[0]);
        let machine = world.until_phase(own, "Running").await;
        let spec = &machine["spec"];
        let status = &machine["status"];
        assert_eq!(
            [&spec["providerID"], &spec["bootstrap"]["dataSecretName"]],
            [&format!("box:///{own}"), &format!("{own}-data")]
        );
        assert!(spec["failureDomain"] == "rack-1" && spec["infrastructureRef"]["kind"] == "BoxMachine");
        assert!(
            status["nodeRef"]["name"] == host
                && says(&status["addresses"], "192.0.2.1")
                && condition(&machine, "Ready")["status"] == "True"
        );
        assert!(!says(&main.get("Node", &host).await["spec"], "uninitialized") && world.names("Node").await.is_empty());

        world.edit_pool(json!({"template": {"metadata": {"labels": {"team": "x"}}}})).await;
        let clone = world.until_object("BoxMachine", own, |clone| clone["metadata"]["labels"]["team"] == "x").await;
        let metadata = &clone["metadata"];
        let owners = clone["metadata"]["ownerReferences"].as_array().unwrap();
        assert!(clone["spec"]["size"] == "small" && metadata["labels"]["from"] == "template");
        assert_eq!(
            metadata["annotations"]["cluster.x-k8s.io/cloned-from-groupkind"],
            "BoxMachineTemplate.infrastructure.cluster.x-k8s.io"
        );
        assert!(owners.len() == 1 && owners[0]["uid"] == machine["metadata"]["uid"]);

        world.roll_to("large").await;
        world.until_rolled_out().await;
        let rolled = world.names("Machine").await;
        assert_eq!(clones(&world).await, [rolled.clone(), rolled.clone()]);
        assert_eq!(main.names("Node").await, rolled.iter().map(|own| format!("host-{own}")).collect::<Vec<_>>());

        world.create(template("BoxMachineTemplate", "broken", json!({"fail": "no such image"}))).await;
        world.roll_to("broken").await;
        world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "no such image").await;
        let failed = world.list("Machine").await.into_iter().find(|machine| !rolled.contains(&name(machine))).unwrap();
        let in_v1beta2 = failed["status"].pointer("/deprecated/v1beta1");
        let failure =
            in_v1beta2.filter(|_| failed["apiVersion"] == "cluster.x-k8s.io/v1beta2").unwrap_or(&failed["status"]);
        assert!(failure["failureReason"] == "CreateError" && says(&failure["failureMessage"], "no such image"));

        // The Cluster has no control plane, and its Nodes are drained all the same.
        let host = format!("host-{}", rolled[0]);
        main.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        main.create(
            crate::harness::objects::evictable_pod("guest", &host)
                .with(json!({"spec": {"terminationGracePeriodSeconds": 0}})),
        )
        .await;
        world.kubectl("delete md pool --timeout=120s").await;
        assert_eq!(clones(&world).await, [[""; 0]; 2]);
        assert!(main.names("Node").await.is_empty() && main.names("Pod").await.is_empty());
    };
    Provider { contract, management: &world, workloads: &[("main", &main)] }.during(test).await;
}

#[tokio::test]
async fn the_v1beta1_contract_is_kept() {
    machines_are_made_rolled_and_deleted_by_the_contract(&crds(), Contract::V1beta1).await;
}

#[tokio::test]
async fn the_v1beta2_contract_is_kept() {
    cluster_api::speak_v1beta2();
    machines_are_made_rolled_and_deleted_by_the_contract(&crds(), Contract::V1beta2).await;
}

#[tokio::test]
async fn a_cluster_that_is_unreachable_or_paused_holds_up_no_other() {
    let crds = crds();
    let (world, main, edge) = tokio::join!(management(&crds, Contract::V1beta1), workload(), workload());
    let proxy = Proxy::start(&edge).await;
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let through_proxy = std::fs::read_to_string(edge.sandbox.kubeconfig("proxy")).unwrap();
    let mut hanging: Value = serde_json::from_str(&through_proxy).unwrap();
    hanging["clusters"][0]["cluster"]["server"] = format!("http://{}", silent.local_addr().unwrap()).into();
    world.create_all(["main", "edge", "silent"].map(cluster)).await;
    world.create(main.kubeconfig_secret("main", "manager").await).await;
    world.create(secret("edge-kubeconfig", json!({"value": through_proxy}))).await;
    world.create(secret("silent-kubeconfig", json!({"value": hanging.to_string()}))).await;
    let test = async {
        world
            .create_all([
                provider_deployment("silent", "silent", 1),
                provider_deployment("far", "edge", 2),
                provider_deployment("pool", "main", 1),
            ])
            .await;
        until_ready(&world, "far", 2).await;
        let far = edge.names("Node").await;
        let watching = json!({"clusterName": "edge", "maxUnhealthy": "100%", "selector": {"matchLabels": {"cluster.x-k8s.io/deployment-name": "far"}}});
        world.create(check(watching)).await;

        proxy.set_down(true);
        world.until_object("MachineDeployment", "far", |far| far["status"]["phase"] == "Unknown").await;
        world.until_condition("MachineHealthCheck", "check", "RemediationAllowed", "cannot be reached").await;
        world.patch("MachineDeployment", "far", json!({"spec": world.of_class("large")})).await;
        world.roll_to("large").await;
        world.until_rolled_out().await;
        assert!(far.iter().all(|node| node.starts_with("host-far")) && main.names("Node").await.len() == 1);
        for node in &far {
            assert!(world.get("Machine", &node["host-".len()..]).await["metadata"]["deletionTimestamp"].is_null());
        }

        world.patch("Cluster", "main", json!({"spec": {"paused": true}})).await;
        proxy.set_down(false);
        world.until_object("MachineDeployment", "far", |far| far["status"]["phase"] != "Unknown").await;
        world.edit_pool(json!({"replicas": 0})).await;
        until("the far machines are replaced", async || {
            !edge.names("Node").await.iter().any(|node| far.contains(node))
        })
        .await;
        until_ready(&world, "far", 2).await;
        assert_eq!(main.names("Node").await.len(), 1);
        world.patch("Cluster", "main", json!({"spec": {"paused": false}})).await;
        until("the Node has gone", async || main.names("Node").await.is_empty()).await;
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[("main", &main), ("edge", &edge)] }
        .during(test)
        .await;
}

/// Binds a local volume on the `node`, and waits until the Machine `own` has recorded it.
async fn bind_local_volume(world: &World, own: &str, main: &World, node: &str) {
    let here = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let spec = json!({
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "local": {"path": "/disk"},
        "claimRef": {"namespace": "default", "name": "data"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    });
    main.create(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}, "spec": spec}))
        .await;
    main.patch("PersistentVolume", "disk", json!({"status": {"phase": "Bound"}})).await;
    let is_pinned = |machine: &Value| machine["metadata"]["annotations"]["machinist/volume-pins"].is_string();
    world.until_object("Machine", own, is_pinned).await;
}

#[tokio::test]
async fn a_vm_that_its_provider_has_deleted_needs_no_consent_once_its_node_is_down() {
    let crds = crds();
    let (world, main) = tokio::join!(management(&crds, Contract::V1beta1), workload());
    world.create_all([cluster("main"), main.kubeconfig_secret("main", "manager").await]).await;
    let test = async {
        world.create(provider_deployment("pool", "main", 1)).await;
        world.until_rolled_out().await;
        let own = &world.names("Machine").await[0];
        let node = &main.names("Node").await[0];
        bind_local_volume(&world, own, &main, node).await;
        world.create(check(json!({"clusterName": "main", "maxUnhealthy": "100%"}))).await;

        world.delete("BoxMachine", own).await;
        until("it is replaced beside", async || main.names("Node").await.len() == 2).await;
        let kept = world.get("Machine", own).await;
        assert!(kept["metadata"]["name"] == *own && kept["metadata"]["deletionTimestamp"].is_null());

        main.patch("Node", node, json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}})).await;
        world.until_gone("Machine", own).await;
        assert!(!main.names("Node").await.contains(node));
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[("main", &main)] }.during(test).await;
}

#[tokio::test]
async fn an_outage_is_no_consent_to_lose_a_local_volume() {
    let crds = crds();
    let (world, main) = tokio::join!(management(&crds, Contract::V1beta1), workload());
    world.create_all([cluster("main"), main.kubeconfig_secret("main", "manager").await]).await;
    let test = async {
        let hasty = json!({"spec": {"template": {"spec": {"nodeDrainTimeout": "1ms"}}}});
        world.create(provider_deployment("pool", "main", 1).with(hasty)).await;
        world.until_rolled_out().await;
        let own = &world.names("Machine").await[0];
        let node = &main.names("Node").await[0];
        bind_local_volume(&world, own, &main, node).await;

        world.delete("Secret", "main-kubeconfig").await;
        world.until_object("MachineDeployment", "pool", |pool| pool["status"]["phase"] == "Unknown").await;
        let given_up = json!({"type": "OwnerRemediated", "status": "False", "severity": "Warning", "lastTransitionTime": jiff::Timestamp::now()});
        let mut conditions = world.get("Machine", own).await["status"]["conditions"].take();
        conditions.as_array_mut().unwrap().push(given_up);
        world.patch("Machine", own, json!({"status": {"conditions": conditions}})).await;
        until("it is replaced beside", async || world.names("Machine").await.len() == 2).await;
        assert!(world.get("Machine", own).await["metadata"]["deletionTimestamp"].is_null());

        world.delete("MachineDeployment", "pool").await;
        world.until_condition("Machine", own, "Held", "had local volumes when its cluster was last seen").await;
        assert!(world.names("BoxMachine").await.contains(own));
        world.annotate("Machine", own, "machinist/discard-local-volumes", "true").await;
        until("its VM has gone", async || !world.names("BoxMachine").await.contains(own)).await;
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[("main", &main)] }.during(test).await;
}

#[tokio::test]
async fn what_is_missing_is_named_and_leaves_no_clone() {
    let mut world = management(&crds(), Contract::V1beta1).await;
    let until_it_lacks = async |world: &World, said: &str| {
        world.until_condition("MachineDeployment", "pool", "ReplicaFailure", said).await;
        assert_eq!(clones(world).await, [[""; 0]; 2], "{said}");
    };
    world.create(provider_deployment("pool", "main", 0).with(json!({"spec": world.of_class("absent")}))).await;
    until_it_lacks(&world, "Cluster default/main does not exist").await;
    world.create(cluster("main")).await;
    until_it_lacks(&world, "BoxMachineTemplate default/absent does not exist").await;
    world.edit_pool(json!({"template": {"spec": {"infrastructureRef": {"kind": "TinMachineTemplate"}}}})).await;
    until_it_lacks(&world, "its CRD is not installed").await;
    world
        .edit_pool(json!({"template": {"spec": {"infrastructureRef": reference("BoxMachineTemplate", "small")}}}))
        .await;
    until_it_lacks(&world, "Secret default/main-kubeconfig does not exist").await;

    let trap = world.sandbox.path("ran");
    let exec = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [trap]}});
    let own: Value = serde_json::from_slice(&std::fs::read(world.sandbox.kubeconfig("admin")).unwrap()).unwrap();
    for (user, said) in [(exec, "exec: it may neither"), (json!({"tokenFile": trap}), "tokenFile: it may neither")] {
        let mut config = own.clone();
        config["users"][0]["user"] = user;
        world.apply(&secret("main-kubeconfig", json!({"value": config.to_string()}))).await;
        until_it_lacks(&world, said).await;
    }
    assert!(!trap.exists());
    world.apply(&world.kubeconfig_secret("main", "admin").await).await;

    // The Machine is refused after both clones were made.
    let probe = world.sandbox.write("probe.json", &cluster_api::machine("probe", "a").to_string()).unwrap();
    world.forbid("CREATE", "machines", &format!("create --filename={}", probe.display())).await;
    world.edit_pool(json!({"replicas": 1})).await;
    world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "MachineCreationFailed").await;
    world.edit_pool(json!({"replicas": 0})).await;
    world.until_rolled_out().await;
    until("no clone is left", async || clones(&world).await == [[""; 0]; 2]).await;

    world.configure("controllers={cluster-api},providerGroups={bootstrap.cluster.x-k8s.io}").await;
    let may = "auth can-i get boxmachinetemplates --kubeconfig=manager.kubeconfig".split(' ').collect::<Vec<_>>();
    until("the right is gone", async || world.sandbox.kubectl(&may, "").await.is_err()).await;
    world.edit_pool(json!({"replicas": 1})).await;
    until_it_lacks(&world, "add infrastructure.cluster.x-k8s.io to the chart's providerGroups").await;
}

#[tokio::test]
async fn our_own_vms_join_a_cluster_with_a_providers_bootstrap_data_and_remediation() {
    let crds = crds();
    let (mut world, main) = tokio::join!(management(&crds, Contract::V1beta1), workload());
    world.start_cloud(&[&format!("--target-kubeconfig={}", main.sandbox.kubeconfig("cloud").display())]).await;
    world.create_all([cluster("main"), main.kubeconfig_secret("main", "manager").await]).await;
    let test = async {
        let bootstrap = json!({"bootstrap": {"configRef": reference("BootConfigTemplate", "boot")}});
        world.create(deployment("pool", 1).with(json!({"spec": {"template": {"spec": bootstrap}}}))).await;
        world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "-data").await;
        let machine = world.names("Machine").await.remove(0);
        world.create(secret(&format!("{machine}-data"), json!({"value": "join"}))).await;
        world.until_rolled_out().await;
        assert_eq!(main.names("Node").await, [machine.as_str()]);

        let remediation = json!({"remediationTemplate": reference("BoxRemediationTemplate", "reboot")});
        world.create_all([template("BoxRemediationTemplate", "reboot", json!({"tries": 1})), check(remediation)]).await;
        main.set_condition(&machine, "Smoke", "True").await;
        world.until_object("BoxRemediation", &machine, |request| request["spec"]["tries"] == 1).await;
        world.until_condition("Machine", &machine, "HealthCheckSucceeded", "UnhealthyNode").await;
        // While the remediation request exists, a reconcile has nothing to confirm and lists no Nodes.
        let lists = || {
            let log = std::fs::read_to_string(main.sandbox.path("audit.log")).unwrap();
            let marks =
                [r#""requestURI":"/api/v1/nodes?"#, r#""verb":"list""#, r#""userAgent":"machinist/"#, "limit=100"];
            log.lines().filter(|line| marks.iter().all(|mark| line.contains(mark))).count()
        };
        let before = lists();
        let name = world.names("MachineHealthCheck").await.remove(0);
        let edited = world.patch("MachineHealthCheck", &name, json!({"spec": {"nodeStartupTimeout": "11m"}})).await;
        let is_seen = |check: &Value| check["status"]["observedGeneration"] == edited["metadata"]["generation"];
        world.until_object("MachineHealthCheck", &name, is_seen).await;
        assert_eq!(lists(), before);
        world.delete("BoxRemediation", &machine).await;
        world.patch("MachineHealthCheck", &name, json!({"spec": {"nodeStartupTimeout": "12m"}})).await;
        world.until_object("BoxRemediation", &machine, |request| !request.is_null()).await;
        assert!(lists() > before);
        main.set_condition(&machine, "Smoke", "False").await;
        world.until_gone("BoxRemediation", &machine).await;
        assert_eq!(world.vms().await.len(), 1);
        world.kubectl("delete md pool --timeout=120s").await;
        assert!(world.live_vms().await == 0 && clones(&world).await == [[""; 0]; 2]);
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[] }.during(test).await;
}

#[tokio::test]
async fn a_machine_in_any_state_can_be_deleted_and_skips_no_step() {
    let crds = crds();
    let (world, main) = tokio::join!(management(&crds, Contract::V1beta1), workload());
    world.create_all([cluster("main"), main.kubeconfig_secret("main", "manager").await]).await;
    let hook = "pre-drain.delete.hook.machine.cluster.x-k8s.io/test";
    let machine = |name, kind| {
        let spec = json!({"bootstrap": {"dataSecretName": "data"}, "infrastructureRef": reference(kind, name)});
        cluster_api::machine(name, "").with(json!({"spec": spec}))
    };
    world.create(machine("typo", "BoxMashine")).await;
    world.until_object("Machine", "typo", |typo| says(&typo["metadata"]["finalizers"], "machine")).await;
    world.kubectl("delete ma typo --timeout=120s").await;

    // This Machine's Node has joined, but its BoxMachine was never ready, and reports that it is being deleted.
    let spec = json!({"providerID": "box:///early"});
    let metadata = json!({"name": "early"});
    let version = "infrastructure.cluster.x-k8s.io/v1";
    world.create(json!({"apiVersion": version, "kind": "BoxMachine", "metadata": metadata, "spec": spec})).await;
    let going = json!([{"type": "Ready", "status": "False", "reason": "Deleting"}]);
    world.patch("BoxMachine", "early", json!({"status": {"conditions": going}})).await;
    main.create(json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": spec})).await;
    world.create(machine("early", "BoxMachine").with(json!({"metadata": {"annotations": {hook: ""}}}))).await;
    world.until_condition("Machine", "early", "InfrastructureReady", "Delet").await;
    world.delete("Machine", "early").await;
    world.until_condition("Machine", "early", "PreDrainDeleteHookSucceeded", hook).await;
    world.annotate("Machine", "early", hook, Value::Null).await;
    world.until_gone("Machine", "early").await;
    assert!(main.names("Node").await.is_empty() && world.names("BoxMachine").await.is_empty());

    let test = async {
        world.create(provider_deployment("pool", "main", 1)).await;
        world.until_rolled_out().await;
        let own = world.names("Machine").await.remove(0);
        world.until_phase(&own, "Running").await;
        world.delete("Secret", "main-kubeconfig").await;
        world.until_pool(|pool| pool["status"]["phase"] == "Unknown").await;
        world.delete("MachineDeployment", "pool").await;
        world.until_condition("Machine", &own, "Held", "exclude-node-draining").await;
        let set = world.names("MachineSet").await.remove(0);
        let timeouts = json!({"nodeDrainTimeout": "1s", "nodeDeletionTimeout": "1s"});
        world.patch("MachineSet", &set, json!({"spec": {"template": {"spec": timeouts}}})).await;
        world.until_gone("MachineDeployment", "pool").await;
        assert_eq!(clones(&world).await, [[""; 0]; 2]);
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[("main", &main)] }.during(test).await;
}
