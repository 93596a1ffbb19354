use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::objects::{Merge, condition, is_deleted, machine, name, pool, says, set};
use crate::harness::{World, until};

async fn until_ready(world: &World, replicas: u32) -> Value {
    world
        .until_object("MachineSet", "lone", |set| {
            set["status"]["replicas"] == replicas && set["status"]["readyReplicas"] == replicas
        })
        .await
}

#[tokio::test]
async fn a_set_adopts_and_releases_machines() {
    let world = World::new().await;
    world.create(machine("stray", "b").with(json!({"metadata": {"labels": {"name": "lone"}}}))).await;
    world.until_phase("stray", "Running").await;
    let template = json!({"metadata": {"labels": {"extra": "1"}}, "spec": null});
    world.create(set("lone", 2).with(json!({"spec": {"machineClass": {"name": "a"}, "template": template}}))).await;

    let status = until_ready(&world, 2).await["status"].take();
    assert_eq!((&status["fullyLabeledReplicas"], &status["lastOperation"]["state"]), (&json!(1), &json!("Successful")));
    let machines = world.list("Machine").await;
    assert_eq!(machines.iter().map(|machine| &machine["spec"]["class"]["name"]).collect::<Vec<_>>(), ["a", "b"]);
    assert!(machines.iter().all(|machine| machine["metadata"]["ownerReferences"][0]["name"] == "lone"));

    world.patch("Machine", "stray", json!({"metadata": {"labels": {"name": null}}})).await;
    world.until_object("MachineSet", "lone", |set| set["status"]["fullyLabeledReplicas"] == 2).await;
    world.delete("MachineSet", "lone").await;
    world.until_gone("MachineSet", "lone").await;
    assert_eq!((world.names("Machine").await, world.live_vms().await), (vec!["stray".to_owned()], 1));
}

#[tokio::test]
async fn a_set_that_has_lost_its_next_ordinal_uses_no_name_twice() {
    let world = World::new().await;
    world.create(set("lone", 2)).await;
    until_ready(&world, 2).await;
    let first = world.names("Machine").await;
    world.annotate("MachineSet", "lone", "machinist/next-ordinal", Value::Null).await;
    world
        .until_object("MachineSet", "lone", |set| set["metadata"]["annotations"]["machinist/next-ordinal"] == "2")
        .await;
    world.patch("MachineSet", "lone", json!({"spec": {"replicas": 0}})).await;
    until("the machines are gone", async || world.names("Machine").await.is_empty()).await;
    world.patch("MachineSet", "lone", json!({"spec": {"replicas": 1}})).await;
    until_ready(&world, 1).await;
    assert!(!first.contains(&world.names("Machine").await[0]));
}

#[tokio::test]
async fn managed_fields_are_dropped_only_from_machines_that_no_one_else_has_written() {
    let world = World::new().await;
    let apply = async |machine: Value| {
        let apply = ["apply", "--server-side", "--field-manager=theirs", "--filename=-"];
        world.sandbox.kubectl(&apply, &machine.to_string()).await.unwrap();
    };
    let writers = async |name: &str| {
        let get = format!("get machine {name} --output=jsonpath={{.metadata.managedFields[*].manager}}");
        world.kubectl(&get).await.split_whitespace().map(str::to_owned).collect::<BTreeSet<_>>()
    };
    world.create(set("lone", 1)).await;
    until_ready(&world, 1).await;
    let own = world.names("Machine").await.remove(0);
    apply(machine("applied", "a")).await;
    world.until_phase("applied", "Running").await;
    assert_eq!(writers(&own).await, [].into());
    assert_eq!(writers("applied").await, ["machinist", "theirs"].map(str::to_owned).into());

    // An apply still owns what it sets.
    let labelled = |labels| machine(&own, "a").with(json!({"metadata": {"labels": labels}, "spec": null}));
    for (labels, value) in [(json!({"team": "red"}), json!("red")), (json!({}), Value::Null)] {
        apply(labelled(labels)).await;
        assert_eq!(world.get("Machine", &own).await["metadata"]["labels"]["team"], value);
    }
}

#[tokio::test]
async fn a_set_deletes_in_upstreams_order_and_never_reuses_a_name() {
    let mut world = World::new().await;
    world.create(set("lone", 4)).await;
    until_ready(&world, 4).await;
    let names = world.names("Machine").await;
    let priority = |value| json!({"metadata": {"annotations": {"machinepriority.machine.sapcloud.io": value}}});
    world.patch("Machine", &names[0], priority("4")).await;
    world.patch("Machine", &names[3], priority("1")).await;
    world.sim_vm("stop", &names[2]).await;
    world.until_object("MachineSet", "lone", |set| set["status"]["readyReplicas"] == 3).await;

    for replicas in [3, 2, 1] {
        world.kubectl(&format!("scale mcs lone --replicas={replicas}")).await;
        world.until_gone("Machine", &names[replicas]).await;
        assert_eq!(world.names("Machine").await, names[..replicas]);
    }

    world.start_manager(&[]).await;
    world.kubectl("scale mcs lone --replicas=4").await;
    until_ready(&world, 4).await;
    assert_eq!(world.vms().await.into_iter().map(|vm| vm.name).collect::<BTreeSet<_>>().len(), 7);
}

#[tokio::test]
async fn a_deployment_deleted_with_orphans_gets_them_back() {
    let world = World::full().await;
    world.create(pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    world.kubectl("delete mcd pool --cascade=orphan --timeout=120s").await;
    let orphan = name(&world.list("MachineSet").await[0]);
    world.kubectl(&format!("delete mcs {orphan} --cascade=orphan --timeout=120s")).await;

    world.create(pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (2, 2));
}

#[tokio::test]
async fn a_refused_create_shows_on_the_set_and_the_deployment() {
    let world = World::full().await;
    world.kubectl("create quota few --hard=count/machines.machine.sapcloud.io=1").await;
    world.until_object("ResourceQuota", "few", |quota| says(&quota["status"]["used"], "machines")).await;
    world.create(pool(3, 1, 0)).await;
    let failed = world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), "exceeded quota")).await;
    assert_eq!(condition(&failed, "ReplicaFailure")["reason"], "FailedCreate");
    world.until_warning(&world.names("MachineSet").await[0], "exceeded quota").await;

    world.delete("ResourceQuota", "few").await;
    world.until_rolled_out().await;
    until("the failure is gone", async || {
        condition(&world.get("MachineDeployment", "pool").await, "ReplicaFailure").is_null()
    })
    .await;
}

#[tokio::test]
async fn a_refused_update_shows_and_freezes_no_status() {
    let world = World::new().await;
    world.create(set("lone", 1)).await;
    until_ready(&world, 1).await;
    let only = world.names("Machine").await.remove(0);
    world.forbid("UPDATE", "machines", &format!("annotate machine {only} probe=1")).await;
    world.patch("MachineSet", "lone", json!({"spec": {"template": {"spec": {"drainTimeout": "1h"}}}})).await;
    let set = world.until_object("MachineSet", "lone", |set| set["status"]["observedGeneration"] == 2).await;
    assert_eq!(condition(&set, "ReplicaFailure")["reason"], "FailedUpdate");
    world.until_warning("lone", "FailedUpdate").await;
}

#[tokio::test]
async fn too_many_machines_freeze_a_set_and_a_scale_down_does_not() {
    let world = World::new().await;
    let lingering = json!({"spec": {"template": {"metadata": {"finalizers": ["test/stuck"]}}}});
    world.create(pool(5, 1, 0).with(lingering)).await;
    world.until_rolled_out().await;
    world.edit_pool(json!({"replicas": 1})).await;
    world.until_pool(|pool| pool["status"]["readyReplicas"] == 1 && pool["status"]["replicas"] == 5).await;
    world.let_the_manager_work().await;
    let set = world.list("MachineSet").await.remove(0);
    assert!(!says(&set, "Frozen") && set["metadata"]["labels"]["freeze"].is_null(), "{set}");

    let is_frozen = |object: &Value| {
        (
            object["metadata"]["labels"]["freeze"] == "True",
            condition(object, "Frozen")["reason"] == "OverShootingReplicaCount",
        )
    };
    let until_frozen = async |frozen| {
        world
            .until_object("MachineSet", &name(&set), |set| {
                is_frozen(set) == (frozen, frozen) && !says(&set["metadata"]["annotations"], "unfreeze")
            })
            .await;
        world
            .until_pool(|pool| {
                is_frozen(pool) == (frozen, frozen) && !says(&pool["metadata"]["annotations"], "unfreeze")
            })
            .await;
    };
    let intrude = async |name| {
        world.create(machine(name, "a").with(json!({"metadata": set["spec"]["template"]["metadata"]}))).await
    };
    intrude("extra").await;
    until_frozen(true).await;
    world.until_warning(&name(&set), "FrozeMachineSet").await;
    world.annotate("MachineDeployment", "pool", "safety.machine.sapcloud.io/unfreeze", "True").await;
    until_frozen(false).await;

    intrude("another").await;
    until_frozen(true).await;
    for machine in world.list("Machine").await.iter().filter(|machine| is_deleted(machine)) {
        world
            .until_object("Machine", &name(machine), |machine| {
                machine["metadata"]["finalizers"] == json!(["test/stuck"])
            })
            .await;
        world.patch("Machine", &name(machine), json!({"metadata": {"finalizers": null}})).await;
    }
    until_frozen(false).await;
}

#[tokio::test]
async fn a_fleet_that_is_restored_without_status_or_owners_gets_no_new_vm() {
    let mut world = World::new().await;
    let manual = json!({"type": "InPlaceUpdate", "inPlaceUpdate": {"orchestrationType": "Manual"}});
    world.create(pool(3, 1, 0).with(json!({"spec": {"strategy": manual}}))).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_pool(|pool| says(&pool["status"], "selected by hand")).await;
    let vms = world.vms().await;
    let names = world.names("Machine").await;

    world.manager = None;
    let mut backup = Vec::new();
    for kind in ["Machine", "MachineSet", "MachineDeployment"] {
        for object in world.list(kind).await {
            world.patch(kind, &name(&object), json!({"metadata": {"finalizers": null}})).await;
            world.delete(kind, &name(&object)).await;
            let metadata = json!({"name": name(&object), "labels": object["metadata"]["labels"]});
            backup.push(object.with(json!({"metadata": null, "status": null})).with(json!({"metadata": metadata})));
        }
    }
    world.create_all(backup).await;
    // One Node is not Ready. Healing and its limits must decide about it, and not the creation timeout.
    world.set_condition(&names[0], "Ready", "False").await;
    world.start_manager(&["--machine-creation-timeout=1s"]).await;
    world.until_phase(&names[0], "Unknown").await;
    world.until_pool(|pool| pool["status"]["availableReplicas"] == 2).await;
    assert_eq!(
        (world.vms().await, world.names("Machine").await, world.list("MachineSet").await.len()),
        (vms, names, 2)
    );
}
