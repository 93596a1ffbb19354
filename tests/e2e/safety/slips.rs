//! A single mistake by the user deletes no fleet.

use http::Method;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{bind_local_volume, cli_output, for_every_api, has_vm, is_cordoned, pool_kind, world_with_pool};
use crate::harness::cluster_api::{for_both_apis, template};
use crate::harness::objects::{Merge, class, name, set};
use crate::harness::rest::path;
use crate::harness::{World, until};

for_every_api!(the_sweep_leaves_a_vm_whose_node_is_ready, deleting_the_pools_crd_deletes_no_vm);

async fn the_sweep_leaves_a_vm_whose_node_is_ready(api: Api) {
    let (mut world, machines) = world_with_pool(api, 2, &[]).await;
    bind_local_volume(&world, &machines[1]).await;
    world.manager = None;
    world.remove_machine_only(&machines[0]).await;
    world.orphan_vm(&machines[1]).await;
    world.annotate("MachineClass", "a", "machinist/allow-sweep", "9").await;
    world.start_manager(&["--machine-safety-orphan-vms-period=300ms", "--orphan-min-age=0"]).await;
    world.until_metric("machinist_orphans{state=\"in-use\"} 2").await;
    world.until_event("a", "OrphanInUse", &format!("PersistentVolume disk-{}", machines[1])).await;
    let advice = world.until_warning("a", &format!("its Node {} is Ready. To adopt it", machines[0])).await;
    assert!(has_vm(&world, &machines[0]).await);

    for command in advice.split_once("run: ").unwrap().1.trim_end_matches('"').split(" && ") {
        world.kubectl(command.trim_start_matches("kubectl ")).await;
    }
    until("it is swept", async || !has_vm(&world, &machines[0]).await).await;
    assert!(has_vm(&world, &machines[1]).await);
}

async fn deleting_the_pools_crd_deletes_no_vm(api: Api) {
    let (world, machines) = world_with_pool(api, 2, &[]).await;
    world.kubectl(&format!("delete crd {}s.{} --wait=false", pool_kind(&world).to_lowercase(), api.group())).await;
    if api == Api::Provisioner {
        // The garbage collector gives up on an owner whose kind has gone, and may not have come this far.
        world.until_gone("Provisioner", "pool").await;
        world.delete("Machine", "").await;
    }
    for machine in &machines {
        world.until_condition("Machine", machine, "Held", "CRDDeleted").await;
        assert!(has_vm(&world, machine).await && !is_cordoned(&world, machine).await);
    }
    world.annotate("Machine", &machines[0], "machinist/protect", "false").await;
    world.until_gone("Machine", &machines[0]).await;
    assert!(has_vm(&world, &machines[1]).await);
}

mod deployments {
    use super::*;

    for_both_apis!(deleting_a_namespace_deletes_no_vm, an_apply_that_leaves_replicas_out_keeps_the_size);

    async fn deleting_a_namespace_deletes_no_vm(api: Api) {
        let mut world = World::of(api).await;
        world.configure("allNamespaces=true").await;
        world.start_manager(&[]).await;
        world.sandbox.start_controllers().await.unwrap();
        world.kubectl("create namespace team").await;
        let mut objects = vec![class("a", json!({})), world.pool(2, 1, 0)];
        if api == Api::ClusterApi {
            objects.push(template("a"));
        }
        world
            .create_all(objects.into_iter().map(|object| object.with(json!({"metadata": {"namespace": "team"}}))))
            .await;
        world.until_object("MachineDeployment", "team/pool", |pool| pool["status"]["availableReplicas"] == 2).await;
        let machines: Vec<String> = world.list_in("team", "Machine").await.iter().map(name).collect();

        world.delete("Namespace", "team").await;
        for machine in &machines {
            world.until_condition("Machine", &format!("team/{machine}"), "Held", "NamespaceDeleted").await;
        }
        // The hold works without the right to read the namespace too, which Gardener's role lacks.
        world.kubectl(r#"patch clusterrole machinist:default:cluster --type=json --patch=[{"op":"replace","path":"/rules/0/resourceNames","value":["kube-system"]}]"#).await;
        let may_read = ["auth", "can-i", "get", "namespace/team", "--as", crate::harness::chart::ACCOUNT];
        until("the right is gone", async || world.sandbox.kubectl(&may_read, "").await.is_err()).await;
        world.start_manager(&[]).await;
        world.let_the_manager_work().await;
        for machine in &machines {
            world.until_condition("Machine", &format!("team/{machine}"), "Held", "NamespaceDeleted").await;
            assert!(has_vm(&world, machine).await && !is_cordoned(&world, machine).await);
        }

        world
            .kubectl(&format!("annotate machines.{} --all --namespace=team machinist/protect=false", api.group()))
            .await;
        world.until_gone("Namespace", "team").await;
        assert_eq!(world.live_vms().await, 0);
    }

    async fn an_apply_that_leaves_replicas_out_keeps_the_size(api: Api) {
        let world = World::of(api).await;
        for (own, side) in [("client", "--server-side=false"), ("server", "--server-side")] {
            let mut manifest = world.pool(2, 1, 0).with(json!({"metadata": {"name": own}}));
            if api == Api::Gardener {
                let labels = json!({"name": own});
                manifest = manifest.with(json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}));
            }
            apply_and_leave_replicas_out(&world, manifest, side).await;
        }
        if api == Api::Gardener {
            apply_and_leave_replicas_out(&world, set("alone", 2), "--server-side").await;
        }
        assert!(world.vms().await.iter().all(|vm| !vm.deleted));
    }

    #[tokio::test]
    async fn a_replace_that_leaves_replicas_out_keeps_the_size() {
        for first in ["apply", "create --field-manager=helm-controller"] {
            let world = World::of(Api::Gardener).await;
            let manifest = world.pool(2, 1, 0);
            world.sandbox.write("pool.yaml", &manifest.to_string()).unwrap();
            world.kubectl(&format!("{first} --filename=pool.yaml")).await;
            world.until_rolled_out().await;
            world.sandbox.write("pool.yaml", &manifest.with(json!({"spec": {"replicas": null}})).to_string()).unwrap();
            world.kubectl("replace --filename=pool.yaml").await;
            world.until_object("MachineDeployment", "pool", |pool| pool["spec"]["replicas"] == 2).await;
            assert!(world.vms().await.iter().all(|vm| !vm.deleted), "{first}");
        }
    }

    async fn apply_and_leave_replicas_out(world: &World, manifest: Value, side: &str) {
        let kind = manifest["kind"].as_str().unwrap();
        let own = name(&manifest);
        let apply = async |manifest: &Value| {
            world.sandbox.kubectl(&["apply", side, "--filename=-"], &manifest.to_string()).await.unwrap()
        };
        apply(&manifest).await;
        let before = world.until_object(kind, &own, |stored| stored["status"]["availableReplicas"] == 2).await;
        let without = manifest.clone().with(json!({"spec": {"replicas": null}}));
        if kind == "MachineDeployment" {
            world.sandbox.write("edit.yaml", &without.to_string()).unwrap();
            assert!(cli_output(world, "plan -f edit.yaml").await.contains("No machine would change"));
        }
        apply(&without).await;
        let is_restored = |stored: &Value| {
            stored["metadata"]["generation"].as_u64() > before["metadata"]["generation"].as_u64()
                && stored["spec"]["replicas"] == 2
                && stored["status"]["observedGeneration"] == stored["metadata"]["generation"]
        };
        world.until_object(kind, &own, is_restored).await;
    }
}

#[tokio::test]
async fn from_a_go_client_no_replicas_means_none() {
    let world = World::new().await;
    let pool = path(Api::Gardener, "MachineDeployment", "pool");
    for made_by in ["create", "apply"] {
        if made_by == "create" {
            world.create(world.pool(1, 1, 0)).await;
        } else {
            world.sandbox.kubectl(&["apply", "--filename=-"], &world.pool(1, 1, 0).to_string()).await.unwrap();
        }
        world.until_rolled_out().await;
        until("the update meets no newer status", async || {
            let updated = world.get("MachineDeployment", "pool").await.with(json!({"spec": {"replicas": null}}));
            world.send(Method::PUT, &format!("{pool}?fieldManager=gardener-extension"), &updated).await.is_ok()
        })
        .await;
        until("the machine goes", async || world.live_vms().await == 0).await;
        assert!(world.until_rolled_out().await["spec"]["replicas"].is_null());
    }
}
