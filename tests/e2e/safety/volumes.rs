//! A local volume's data goes only with consent.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{
    bind_local_volume, cli_output, create_health_check, for_every_api, has_vm, is_cordoned, is_untouched, pool_kind,
    replace_all, settle, world_with_pool,
};
use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{condition, name};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

const DISCARD: &str = "machinist/discard-local-volumes";

for_every_api!(
    a_replacement_takes_the_others_and_then_waits_for_consent,
    healing_keeps_the_vm_and_replaces_it_beside_until_it_is_gone,
    deleting_the_machine_is_consent_and_deleting_its_pool_or_node_is_not,
);

async fn until_pinned(world: &World, machine: &str, pins: &str) {
    let is_pinned = |machine: &Value| machine["metadata"]["annotations"]["machinist/volume-pins"] == pins;
    world.until_object("Machine", machine, is_pinned).await;
}

async fn a_replacement_takes_the_others_and_then_waits_for_consent(api: Api) {
    let (world, machines) = world_with_pool(api, 2, &[]).await;
    let kept = &machines[0];
    bind_local_volume(&world, kept).await;
    replace_all(&world).await;
    world.until_gone("Machine", &machines[1]).await;
    let reason = if api == Api::Provisioner { "DeprovisioningBlocked" } else { "LocalVolume" };
    world.until_event(kept, reason, &format!("PersistentVolume disk-{kept} of the claim default/disk-{kept}")).await;
    if api != Api::Provisioner {
        world.until_condition("MachineDeployment", "pool", "Progressing", DISCARD).await;
    }
    settle(&world).await;
    assert!(is_untouched(&world, "Machine", kept).await && !is_cordoned(&world, kept).await);
    for (command, words) in [
        ("plan".to_owned(), format!("keeps the local volume disk-{kept}")),
        ("status".into(), format!("PersistentVolume disk-{kept}")),
        (format!("explain node/{kept}"), format!("{DISCARD}=true")),
    ] {
        let said = cli_output(&world, &command).await;
        assert!(said.contains(&words), "{command}: {said}");
    }
    let version = world.get("Machine", kept).await["apiVersion"].take();
    let metadata = json!({"name": kept, "annotations": {DISCARD: "true"}});
    let consent = json!({"apiVersion": version, "kind": "Machine", "metadata": metadata});
    world.sandbox.write("consent.yaml", &consent.to_string()).unwrap();
    let refusal = world.machinist(&["--kubeconfig=admin.kubeconfig", "plan", "-f", "consent.yaml"]).await.unwrap_err();
    assert!(refusal.contains("cannot be previewed"), "{refusal}");

    // The Machine's own annotation wins over its pool's.
    world.annotate("Machine", kept, DISCARD, "false").await;
    world.annotate(pool_kind(&world), "pool", DISCARD, "true").await;
    settle(&world).await;
    assert!(is_untouched(&world, "Machine", kept).await);
    world.annotate("Machine", kept, DISCARD, json!(null)).await;
    world.until_gone("Machine", kept).await;
}

async fn healing_keeps_the_vm_and_replaces_it_beside_until_it_is_gone(api: Api) {
    let (world, machines) = world_with_pool(api, 1, &["--machine-health-timeout=1s"]).await;
    let kept = &machines[0];
    if api != Api::Provisioner {
        world.edit_pool(json!({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}})).await;
    }
    create_health_check(&world).await;
    bind_local_volume(&world, kept).await;
    world.sim_vm("stop", kept).await;
    world.until_event(kept, "LocalVolume", "The machine is kept").await;
    if api == Api::Provisioner {
        // Kubernetes would evict the stopped node's pod only after five minutes.
        world.kubectl("delete pods --all --force").await;
    }
    until("it has been replaced", async || world.names("Node").await.len() == 2).await;
    settle(&world).await;
    assert!(is_untouched(&world, "Machine", kept).await && has_vm(&world, kept).await);

    world.sim_vm("delete", kept).await;
    world.until_gone("Machine", kept).await;
    assert_eq!(world.live_vms().await, 1);
}

async fn deleting_the_machine_is_consent_and_deleting_its_pool_or_node_is_not(api: Api) {
    let (world, machines) = world_with_pool(api, 3, &[]).await;
    world.label("Node", &machines[1], "kubernetes.io/hostname", "short").await;
    for machine in &machines {
        bind_local_volume(&world, machine).await;
    }
    until_pinned(&world, &machines[1], "kubernetes.io/hostname=short").await;
    world.delete("Machine", &machines[0]).await;
    world.until_gone("Machine", &machines[0]).await;

    world.delete("Node", &machines[1]).await;
    // In Cluster API, deleting a Node does not by itself delete its Machine.
    if api != Api::ClusterApi {
        world.until_condition("Machine", &machines[1], "Held", "LocalVolume").await;
    }
    world.delete(pool_kind(&world), "pool").await;
    for machine in &machines[1..] {
        world.until_condition("Machine", machine, "Held", &format!("PersistentVolume disk-{machine}")).await;
    }
    if api != Api::Provisioner {
        // This is what deleting its set with `--cascade=orphan` does.
        world.patch("Machine", &machines[2], json!({"metadata": {"ownerReferences": null}})).await;
    }
    world.label("Machine", &machines[2], "force-deletion", "True").await;
    settle(&world).await;
    assert!(has_vm(&world, &machines[1]).await && has_vm(&world, &machines[2]).await);
    assert!(!is_cordoned(&world, &machines[2]).await);

    world.annotate("Node", &machines[2], DISCARD, "true").await;
    world.delete("PersistentVolumeClaim", &format!("disk-{}", machines[1])).await;
    until("all are gone", async || world.live_vms().await == 0).await;
}

#[tokio::test]
async fn a_provisioner_takes_no_node_with_a_volume_for_empty_and_its_consent_outlasts_it() {
    let (world, machines) = world_with_pool(Api::Provisioner, 2, &["--consolidate-after=0s"]).await;
    let kept = &machines[0];
    bind_local_volume(&world, kept).await;
    world.delete("Deployment", "anchor").await;
    world.patch("Provisioner", "pool", json!({"spec": {"ttlSecondsAfterEmpty": 0}})).await;
    world.until_gone("Machine", &machines[1]).await;
    for (policy, due) in [
        (json!({}), "MachineEmpty"),
        (json!({"ttlSecondsAfterEmpty": null, "ttlSecondsUntilExpired": 1}), "MachineExpired"),
    ] {
        world.patch("Provisioner", "pool", json!({"spec": policy})).await;
        let is_kept =
            |machine: &_| !condition(machine, due).is_null() && condition(machine, "Stays")["reason"] == "LocalVolume";
        world.until_object("Machine", kept, is_kept).await;
    }
    world.patch("Provisioner", "pool", json!({"spec": {"ttlSecondsUntilExpired": null}})).await;
    world.until_object("Machine", kept, |machine| condition(machine, "Stays").is_null()).await;
    world.patch("Provisioner", "pool", json!({"spec": {"consolidation": {"enabled": true}}})).await;
    world.until_condition("Machine", kept, "Stays", "LocalVolume").await;

    world.annotate("Provisioner", "pool", "machinist/paused", "true").await;
    world.annotate("Provisioner", "pool", DISCARD, "true").await;
    let copy = "machinist/pool-discards-local-volumes";
    world.until_object("Machine", kept, |machine| machine["metadata"]["annotations"][copy] == "true").await;
    world.delete("Provisioner", "pool").await;
    world.until_gone("Machine", kept).await;
}

#[tokio::test]
async fn a_machine_that_is_set_aside_does_not_use_up_max_unhealthy() {
    let (world, machines) = world_with_pool(Api::ClusterApi, 2, &[]).await;
    create_health_check(&world).await;
    let check = name(&world.list_in("default", "MachineHealthCheck").await[0]);
    world.patch("MachineHealthCheck", &check, json!({"spec": {"maxUnhealthy": 1}})).await;
    bind_local_volume(&world, &machines[0]).await;
    world.sim_vm("stop", &machines[0]).await;
    until("it has been replaced", async || world.names("Node").await.len() == 3).await;
    world.sim_vm("stop", &machines[1]).await;
    world.until_gone("Machine", &machines[1]).await;
    assert!(has_vm(&world, &machines[0]).await);
}

#[tokio::test]
async fn a_volume_that_no_watch_has_shown_yet_keeps_its_vm() {
    let (mut world, machines) = world_with_pool(Api::Gardener, 1, &[]).await;
    let proxy = Proxy::before_manager(&mut world).await;
    proxy.freeze_watches(&["persistentvolumes"]);
    bind_local_volume(&world, &machines[0]).await;
    world.edit_pool(json!({"replicas": 0})).await;
    world.until_condition("Machine", &machines[0], "Held", "LocalVolume").await;
    assert!(has_vm(&world, &machines[0]).await);
}

mod autoscaled {
    use super::*;

    for_both_apis!(the_autoscaler_takes_no_node_with_a_volume_for_empty);

    async fn the_autoscaler_takes_no_node_with_a_volume_for_empty(api: Api) {
        let mut world = World::for_groups(api, "").await;
        world.sandbox.start_controllers().await.unwrap();
        world.start_manager(&[]).await;
        world.create(world.group("pool", "a", [0, 2, 2])).await;
        world.until_rolled_out().await;
        let machines = world.names("Machine").await;
        bind_local_volume(&world, &machines[0]).await;
        world.start_manager(&NO_SCALE_DOWN_DELAY).await;
        world.until_gone("Machine", &machines[1]).await;
        world.until_metric("cluster_autoscaler_unremovable_nodes_count{reason=\"LocalVolume\"} 1\n").await;
        world.annotate("MachineDeployment", "pool", DISCARD, "true").await;
        world.until_gone("Machine", &machines[0]).await;
    }
}
