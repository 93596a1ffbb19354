use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::chart::CHART;
use crate::harness::objects::{Merge, class, condition, deployment, pool, secret};

#[tokio::test]
async fn a_repeated_apply_changes_nothing() {
    let world = World::new().await;
    let template = json!({"spec": {"drainTimeout": "90m", "nodeTemplate": {"metadata": {"labels": {"a": "1"}}}}});
    let manifests = [
        secret("boot", json!({"userData": "x"})),
        class("a", json!({})).with(json!({"secretRef": {"name": "boot"}})),
        deployment("pool", 2).with(json!({"spec": {"template": template}})),
    ];
    let manifests: String = manifests.iter().map(Value::to_string).collect();
    let apply = async || world.sandbox.kubectl(&["apply", "--server-side", "--filename=-"], &manifests).await.unwrap();
    apply().await;
    world.until_rolled_out().await;
    let before = world.until_pool(|pool| !pool["metadata"]["annotations"].is_null()).await;
    apply().await;
    // `kubectl diff` exits with an error if there is a difference.
    world.sandbox.kubectl(&["diff", "--server-side", "--filename=-"], &manifests).await.unwrap();
    world.let_the_manager_work().await;
    assert_eq!(world.get("MachineDeployment", "pool").await, before);
}

/// Each way of deleting the deployment `pool` by mistake.
pub const MISTAKES: [&str; 3] = [
    "delete mcd pool --namespace=fleet --wait=false",
    "delete mcd pool --namespace=fleet --wait=false --cascade=foreground",
    "delete namespace fleet --wait=false",
];

/// Starts a world whose manager runs outside the namespace `fleet` and serves it, with these chart values.
pub async fn fleet_world(values: &str) -> World {
    let mut world = World::unmanaged().await;
    world.sandbox.start_controllers().await.unwrap();
    world.kubectl("create namespace fleet").await;
    world.configure(values).await;
    world.start_manager(&[]).await;
    world
}

/// Applies a protected deployment of two machines in `fleet`, and waits until both are available.
pub async fn protected_pool(world: &World) {
    let place = json!({"metadata": {"namespace": "fleet"}});
    for object in [
        secret("boot", json!({"userData": "x"})),
        class("a", json!({})).with(json!({"secretRef": {"name": "boot"}})),
        pool(2, 1, 0).with(json!({
            "metadata": {"annotations": {"machinist/protect": "true"}},
            "spec": {"template": {"metadata": {"labels": {"force-deletion": "True"}}}},
        })),
    ] {
        world.apply(&object.with(place.clone())).await;
    }
    world.until_object("MachineDeployment", "fleet/pool", |pool| pool["status"]["availableReplicas"] == 2).await;
}

pub async fn make_mistake(world: &World, mistake: &str) {
    world.kubectl(mistake).await;
    world
        .until_object("MachineDeployment", "fleet/pool", |pool| condition(pool, "Protected")["status"] == "True")
        .await;
    if mistake != MISTAKES[0] {
        for machine in world.names("Node").await {
            world
                .until_object("Machine", &format!("fleet/{machine}"), |machine| {
                    condition(machine, "Held")["reason"] == "Protected"
                })
                .await;
        }
    }
    world.let_the_manager_work().await;
    assert_eq!(world.live_vms().await, 2, "{mistake}");
    assert!(world.list("Node").await.iter().all(|node| node["spec"]["unschedulable"].is_null()));
}

#[tokio::test]
async fn a_protected_deployment_keeps_its_machines_until_the_annotation_goes() {
    let world = fleet_world("allNamespaces=true").await;
    protected_pool(&world).await;
    // Deleting one machine on purpose still works.
    let one = format!("fleet/{}", world.names("Node").await[0]);
    world.delete("Machine", &one).await;
    world.until_gone("Machine", &one).await;

    for mistake in MISTAKES {
        protected_pool(&world).await;
        make_mistake(&world, mistake).await;
        world.kubectl("annotate mcd pool --namespace=fleet machinist/protect-").await;
        world.until_gone("MachineDeployment", "fleet/pool").await;
        assert_eq!(world.live_vms().await, 0);
    }
    world.until_gone("Namespace", "fleet").await;
}

#[tokio::test]
async fn a_namespace_that_takes_the_managers_role_with_it_keeps_its_vms_and_stops_no_other() {
    let mut world = fleet_world("namespaces={fleet}").await;
    protected_pool(&world).await;
    world.kubectl(MISTAKES[2]).await;
    world
        .until_object("Namespace", "fleet", |fleet| {
            condition(fleet, "NamespaceFinalizersRemaining")["status"] == "True"
        })
        .await;
    world.let_the_manager_work().await;
    world.start_manager(&[]).await;
    assert!(world.manager.as_ref().unwrap().log().contains("not serving the namespace fleet"));
    world.let_the_manager_work().await;
    assert_eq!(world.live_vms().await, 2);
}

/// Returns the deployment `pool` as a real manager leaves it in each state, with Argo CD's health status for that
/// state.
pub async fn states(world: &World) -> Vec<(Value, &'static str)> {
    let reason = |reason| move |pool: &Value| condition(pool, "Progressing")["reason"] == reason;
    world.create_all([class("silent", json!({"fault": "NeverJoins"})), pool(1, 1, 0)]).await;
    let mut states = vec![(world.until_rolled_out().await, "Healthy")];
    world.roll_to("silent").await;
    states.push((world.until_pool(reason("NewMachineSetCreated")).await, "Progressing"));
    world.edit_pool(json!({"progressDeadlineSeconds": 0})).await;
    states.push((world.until_pool(reason("ProgressDeadlineExceeded")).await, "Degraded"));
    world.edit_pool(json!({"progressDeadlineSeconds": null, "paused": true})).await;
    states.push((world.until_pool(reason("DeploymentPaused")).await, "Suspended"));
    world.edit_pool(json!({"paused": false, "template": {"spec": {"class": {"name": "absent"}}}})).await;
    states.push((world.until_pool(|pool| !condition(pool, "ReplicaFailure").is_null()).await, "Degraded"));
    states
}

#[tokio::test]
async fn fluxs_health_check_turns_red_on_a_stuck_rollout() {
    let mut world = World::new().await;
    let states = states(&world).await;
    world.manager = None;

    // The API server evaluates the CEL expression, and puts the result into its refusal.
    let patch: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(format!("{CHART}/gitops/flux-kustomization.yaml")).unwrap())
            .unwrap();
    let [failed, current] = ["failed", "current"].map(|check| {
        let expression = patch["spec"]["healthCheckExprs"][0][check].as_str().unwrap();
        format!("[object.status].all(status, {expression})")
    });
    let verdict = format!("{failed} ? 'is Degraded' : {current} ? 'is Healthy' : 'is Progressing'");
    let probe = r#"patch mcd pool --subresource=status --type=merge --patch={"status":{"replicas":9}}"#;
    world.refuse_with("UPDATE", "machinedeployments/status", &verdict, probe).await;
    for (pool, health) in states {
        let patch = json!([{"op": "replace", "path": "/status", "value": pool["status"]}]).to_string();
        let refusal = world
            .sandbox
            .kubectl(&["patch", "mcd", "pool", "--subresource=status", "--type=json", "--patch", &patch], "")
            .await;
        // Flux has no health status for a paused object.
        let expected = format!("is {}", health.replace("Suspended", "Healthy"));
        assert!(refusal.as_ref().unwrap_err().to_string().ends_with(&expected), "{refusal:?}");
    }
}

/// CI selects the tests that need other programs by this module's name.
mod with_tools {
    use serde_json::{Value, json};

    use crate::harness::chart::CHART;
    use crate::harness::objects::{Merge, class, condition, is_deleted, name};
    use crate::harness::{World, cluster_api, until};

    async fn restore(world: &World) -> Result<String, String> {
        let folder = world.sandbox.programs().path("kubectl").parent().unwrap().to_owned();
        let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
        let mut restore = world.sandbox.command(format!("{CHART}/restore").as_ref());
        world.run(restore.env("PATH", path).env("KUBECONFIG", "admin.kubeconfig").args(["fleet", "backup.json"])).await
    }

    #[tokio::test]
    #[ignore = "needs jq"]
    async fn the_restore_script_brings_back_cluster_apis_machines() {
        let mut world = World::unmanaged_cluster_api(&cluster_api::crds()).await;
        world.sandbox.start_controllers().await.unwrap();
        world.kubectl("create namespace fleet").await;
        world.configure("allNamespaces=true").await;
        world.start_manager(&[]).await;
        let place = json!({"metadata": {"namespace": "fleet"}});
        let template = cluster_api::template("a").with(place.clone());
        let pool = cluster_api::deployment("pool", 2).with(place.clone());
        world.create_all([class("a", json!({})).with(place.clone()), template.clone(), pool]).await;
        let until_available = async |world: &World| {
            let is_available = |pool: &Value| pool["status"]["availableReplicas"] == 2;
            world.until_object("MachineDeployment", "fleet/pool", is_available).await
        };
        until_available(&world).await;
        let machines = world.names("Node").await;

        world.manager = None;
        let of_a_provider = json!({
            "metadata": {"namespace": "fleet", "finalizers": ["machine.cluster.x-k8s.io"]},
            "spec": {
                "bootstrap": {"dataSecretName": "boot"},
                "infrastructureRef": {"apiVersion": "infrastructure.cluster.x-k8s.io/v1", "kind": "Box"},
            },
        });
        world.create(cluster_api::machine("boxed", "a").with(of_a_provider)).await;
        world.kubectl("delete namespace fleet --wait=false").await;
        let is_held = |fleet: &Value| condition(fleet, "NamespaceFinalizersRemaining")["status"] == "True";
        world.until_object("Namespace", "fleet", is_held).await;

        let complaint = restore(&world).await.unwrap_err();
        assert!(complaint.contains("Machine.cluster.x-k8s.io/boxed"), "{complaint}");
        world.patch("Machine", "fleet/boxed", json!({"metadata": {"finalizers": null}})).await;
        // The second run checks that the script can be repeated after an interruption.
        for _ in 0..2 {
            restore(&world).await.unwrap();
        }

        // A MachineTemplate has no finalizer, so it went with the namespace. The Machines run without it.
        world.start_manager(&[]).await;
        for machine in &machines {
            world.until_phase(&format!("fleet/{machine}"), "Running").await;
        }
        world.create(template).await;
        let pool = until_available(&world).await;
        assert!(!is_deleted(&pool) && pool["status"]["updatedReplicas"] == 2, "{pool}");
        until("the set has adopted its Machines", async || {
            let restored = world.list_in("fleet", "Machine").await;
            restored.iter().all(|machine| machine["metadata"]["ownerReferences"][0]["kind"] == "MachineSet")
        })
        .await;
        world.until_idle().await;
        assert_eq!(world.list_in("fleet", "Machine").await.iter().map(name).collect::<Vec<_>>(), machines);
        assert_eq!(world.vms().await.iter().map(|vm| vm.deleted).collect::<Vec<_>>(), [false; 2]);
    }
}
