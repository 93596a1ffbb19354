//! What can be checked only with programs that the sandbox does not install.

use std::path::Path;

use serde_json::{Value, json};

use crate::extensions::{built, roll_out, with_inputs, without_machines};
use crate::gitops::{MISTAKES, fleet_world, make_mistake, protected_pool, states};
use crate::harness::World;
use crate::harness::chart::CHART;
use crate::harness::objects::{Merge, is_deleted, pool};
use crate::harness::openstack::all_crds;
use crate::harness::openstack::objects::worker;

fn read(file: &str) -> String {
    std::fs::read_to_string(format!("{CHART}/{file}")).unwrap()
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alerts_fire_when_they_should_and_the_dashboards_queries_parse() {
    let world = World::plain("").await;
    let promtool = async |arguments: &[&str]| {
        world.run(world.sandbox.command(Path::new("promtool")).args(arguments)).await.unwrap()
    };
    promtool(&["check", "rules", &format!("{CHART}/files/alerts.yaml")]).await;
    promtool(&["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/alerts.yaml")]).await;

    let dashboard: Value = serde_json::from_str(&read("files/dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(index, target): (usize, &Value)| json!({"record": format!("query:{index}"), "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "5m")});
    let rules: Vec<Value> = targets.enumerate().map(rule).collect();
    world
        .sandbox
        .write("queries.yaml", &json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string())
        .unwrap();
    assert!(promtool(&["check", "rules", "queries.yaml"]).await.contains(&format!("{} rules found", rules.len())));
}

fn lua(value: &Value) -> String {
    match value {
        Value::Null => "nil".into(),
        Value::Array(items) => format!("{{{}}}", items.iter().map(lua).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => format!(
            "{{{}}}",
            fields.iter().map(|(key, value)| format!("[{key:?}]={}", lua(value))).collect::<Vec<_>>().join(",")
        ),
        scalar => scalar.to_string(),
    }
}

#[tokio::test]
#[ignore = "needs lua5.1"]
async fn argo_cds_health_check_turns_red_on_a_stuck_rollout() {
    let world = World::new().await;
    let patch: Value = serde_saphyr::from_str(&read("gitops/argocd-cm.yaml")).unwrap();
    let check = patch["data"]["resource.customizations.health.machine.sapcloud.io_MachineDeployment"].as_str().unwrap();
    let unseen = (json!({"metadata": {"generation": 1}, "spec": {}}), "Progressing");
    for (pool, health) in states(&world).await.into_iter().chain([unseen]) {
        let script = format!("obj = {}\nio.write((function()\n{check}\nend)().status)", lua(&pool));
        assert_eq!(world.run(world.sandbox.command(Path::new("lua5.1")).args(["-e", &script])).await.unwrap(), health);
    }
}

#[tokio::test]
#[ignore = "needs jq"]
async fn the_restore_script_undoes_each_mistake_with_the_same_vms() {
    let mut world = fleet_world("allNamespaces=true").await;
    protected_pool(&world).await;
    let machines = world.names("Node").await;

    for (index, mistake) in MISTAKES.into_iter().enumerate() {
        make_mistake(&world, mistake).await;
        world.manager = None;
        // The second run checks that the script can be repeated after an interruption.
        for _ in 0..2 {
            restore(&world, "fleet", &format!("backup-{index}.json")).await;
        }
        assert!(
            world
                .list_in("fleet", "Machine")
                .await
                .iter()
                .all(|machine| machine["status"]["lastKnownState"].is_string())
        );
        // The manifest's owner can change it again without a conflict.
        let resized = pool(3, 1, 0).with(json!({"metadata": {"namespace": "fleet"}})).to_string();
        let apply = ["apply", "--server-side", "--field-manager=test", "--dry-run=server", "--filename=-"];
        world.sandbox.kubectl(&apply, &resized).await.unwrap();
        world.start_manager(&[]).await;
        let pool = world
            .until_object("MachineDeployment", "fleet/pool", |pool| pool["status"]["availableReplicas"] == 2)
            .await;
        assert!(!is_deleted(&pool) && pool["status"]["updatedReplicas"] == 2);
        let vms = world.vms().await.into_iter().filter(|vm| vm.name.starts_with("pool"));
        assert_eq!(vms.map(|vm| vm.deleted).collect::<Vec<_>>(), [false; 2], "{mistake}");
        assert_eq!(world.names("Node").await, machines);
    }
}

#[tokio::test]
#[ignore = "needs jq"]
async fn the_restore_script_brings_a_worker_back_with_what_it_remembered() {
    let mut world = with_inputs(without_machines(&all_crds()).await).await;
    world.create(worker(&[json!({})]).with(built())).await;
    let remembered = roll_out(&world).await["status"]["providerStatus"].take();
    world.manager = None;
    world.delete("Worker", "pools").await;
    restore(&world, "default", "backup.json").await;
    let restored = world.get("Worker", "pools").await;
    assert!(!is_deleted(&restored) && restored["status"]["providerStatus"] == remembered, "{restored}");
}

async fn restore(world: &World, namespace: &str, backup: &str) {
    let folder = world.sandbox.programs().path("kubectl").parent().unwrap().to_owned();
    let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
    let mut restore = world.sandbox.command(&Path::new(CHART).join("restore"));
    world.run(restore.env("PATH", path).env("KUBECONFIG", "admin.kubeconfig").args([namespace, backup])).await.unwrap();
}
