//! Plans for random pods, and checks the plan against what kube-scheduler then does.

use std::collections::BTreeSet;

use futures::future::join_all;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::harness::objects::{Merge, name, says};
use crate::harness::provisioner::{OWNER, TYPE, ZONE, containers, label, one_of, pending, provisioner, workload};
use crate::harness::{World, until_some};

const HOST: &str = "kubernetes.io/hostname";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn term(key: &str, app: &str) -> Value {
    json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}})
}

/// Returns each constraint, with the number of replicas that can satisfy it however the other pods are placed.
fn constraints(app: &str, port: usize, random: &mut StdRng) -> Vec<(Value, usize)> {
    const ALL: usize = usize::MAX;
    let zone = *["zone-a", "zone-b", "zone-c"].choose(random).unwrap();
    let nodes = |terms: &[Value]| {
        let terms: Vec<Value> = terms.iter().map(|each| json!({"matchExpressions": [each]})).collect();
        json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}})
    };
    let size = |operator, bound| json!({"key": "size", "operator": operator, "values": [bound]});
    let spread = |key, more: Value| json!({"topologySpreadConstraints": [term(key, app).with(json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"})).with(more)]});
    let pods = |kind: &str, term: Value| json!({"affinity": {kind: {REQUIRED: [term]}}});
    let sized = |cpu| containers(cpu, "1Gi")[0].clone().with(json!({"name": format!("init-{cpu}")}));
    let host_port = |port: usize| json!({"containers": [containers("200m", "1Gi")[0].clone().with(json!({"ports": [{"containerPort": 80, "hostPort": port}]}))]});
    // Such a pod needs a Node of its own. On a Node launched for other pods, it could be bound before the DaemonSet's
    // pod.
    let alone = json!({"nodeSelector": {TYPE: "r-64"}});
    let tolerant = json!({"tolerations": [{"key": "special", "operator": "Exists"}]});
    vec![
        (json!({}), ALL),
        (json!({"nodeSelector": {ZONE: zone}}), ALL),
        (json!({"nodeSelector": {ZONE: "zone-z"}}), 0),
        (json!({"nodeSelector": {"beta.kubernetes.io/instance-type": "m-8"}}), ALL),
        (json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}}), 0),
        (nodes(&[one_of(ZONE, &["zone-z"]), json!({"key": TYPE, "operator": "NotIn", "values": ["c-2", "c-4"]})]), ALL),
        (nodes(&[size("Gt", "6")]).with(tolerant.clone()), ALL),
        (nodes(&[size("Lt", "3")]).with(tolerant.clone()), 0),
        (nodes(&[json!({"key": "size", "operator": "DoesNotExist"})]), ALL),
        (nodes(&[json!({"key": "size", "operator": "Exists"})]), 0),
        (json!({"nodeSelector": {OWNER: "special"}}).with(tolerant), ALL),
        (spread(ZONE, json!({})), ALL),
        (spread(ZONE, json!({"minDomains": 4})), 3),
        (
            spread(
                ZONE,
                json!({"maxSkew": 2, "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": null}, "matchLabelKeys": ["app"]}),
            ),
            ALL,
        ),
        (spread(HOST, json!({"maxSkew": 2})), ALL),
        (spread("rack", json!({})), 0),
        (spread("rack", json!({"whenUnsatisfiable": "ScheduleAnyway"})), ALL),
        (pods("podAffinity", term(ZONE, app)), ALL),
        (pods("podAffinity", term(ZONE, "anchor")), ALL),
        (pods("podAffinity", term(HOST, "agent")), ALL),
        (pods("podAffinity", term(ZONE, "nobody")), 0),
        (pods("podAntiAffinity", term(HOST, app)), ALL),
        (pods("podAntiAffinity", term(ZONE, app)), 3),
        (pods("podAntiAffinity", term(HOST, "anchor").with(json!({"namespaceSelector": {}}))), ALL),
        (pods("podAntiAffinity", term(HOST, "agent")).with(alone.clone()), 0),
        (
            json!({"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": term(ZONE, app)}]}}}),
            ALL,
        ),
        (
            json!({"affinity": {"nodeAffinity": {PREFERRED: [{"weight": 1, "preference": {"matchExpressions": [one_of(ZONE, &["zone-z"])]}}]}}}),
            ALL,
        ),
        (host_port(8000 + port), ALL),
        (host_port(9100).with(alone), 0),
        (json!({"initContainers": [sized("1").with(json!({"restartPolicy": "Always"})), sized("3")]}), ALL),
        (json!({"initContainers": [sized("64")]}), 0),
        (json!({"containers": [{"name": "main", "image": "none", "resources": {"limits": {"a.b/gpu": 1}}}]}), 0),
    ]
}

/// Returns the pods, and how many pods of each app can run.
fn apps(seed: u64) -> (Vec<Value>, Vec<(String, usize)>) {
    let mut random = StdRng::seed_from_u64(seed);
    let mut pods = Vec::new();
    let mut expected = Vec::new();
    for index in 0..constraints("", 0, &mut random).len() {
        let app = format!("app{index}");
        let (constraint, max_replicas) = constraints(&app, index, &mut random).swap_remove(index);
        let cpu = ["100m", "500m", "1500m"].choose(&mut random).unwrap();
        let memory = ["200Mi", "2Gi", "7Gi"].choose(&mut random).unwrap();
        let spec = json!({"containers": containers(cpu, memory)}).with(constraint);
        let replicas = random.random_range(1..=5);
        pods.extend((0..replicas).map(|replica| pending(&format!("{app}-{replica}"), "1", spec.clone())));
        expected.push((app, replicas.min(max_replicas)));
    }
    pods.sort_by_cached_key(|_| random.random::<u32>());
    (pods, expected)
}

#[tokio::test]
async fn all_that_we_said_would_fit_is_placed_and_nothing_is_launched_for_the_rest() {
    let seed = crate::harness::seed();
    let mut world = World::provisioning(json!({"bootTime": "1s", "bootJitter": "3s"}), &["--reserve-for=30s"]).await;
    let agent = json!({"tolerations": [{"operator": "Exists"}], "containers": [containers("100m", "100Mi")[0].clone().with(json!({"ports": [{"containerPort": 9100, "hostPort": 9100}]}))]});
    let special =
        json!({"taints": [{"key": "special", "effect": "NoSchedule"}], "requirements": [one_of("size", &["5", "7"])]});
    world
        .create_all([
            workload("DaemonSet", "agent", "1", agent),
            provisioner("general", json!({"weight": 1})),
            provisioner("special", special),
        ])
        .await;
    world.create(pending("anchor", "100m", json!({"nodeSelector": {ZONE: "zone-b"}}))).await;
    world.until_all_run("anchor", 1).await;

    let (pods, expected) = apps(seed);
    join_all(pods.iter().map(|pod| world.create(pod.clone()))).await;
    for (app, count) in &expected {
        world.until_all_run(app, *count).await;
    }
    let (waiting, refused) = until_some("each pod that waits has been told why", async || {
        let waiting: Vec<Value> = world
            .list("Pod")
            .await
            .into_iter()
            .filter(|pod| pod["spec"]["nodeName"].is_null() && label(pod, "app") != "agent")
            .collect();
        let events = world.events_with_reason("FailedScheduling").await.into_iter();
        let ours = events.filter(|event| event.message.starts_with("No machine is launched"));
        let refused: BTreeSet<String> = ours.map(|event| event.involved_object.name).collect();
        waiting.iter().all(|pod| refused.contains(&name(pod))).then_some((waiting, refused))
    })
    .await;
    assert_eq!(waiting.len(), pods.len() - expected.iter().map(|(_, count)| count).sum::<usize>(), "{refused:?}");

    let machines = world.list("Machine").await;
    let fits_nowhere = |pod: &&Value| expected.contains(&(label(pod, "app").into(), 0));
    for pod in waiting.iter().filter(fits_nowhere) {
        assert!(
            !says(&json!(machines), &pod["metadata"]["uid"].as_str().unwrap()[24..]),
            "a machine was planned for {}",
            name(pod)
        );
    }
    world.let_the_planner_work().await;
    world.start_manager(&[]).await;
    world.let_the_planner_work().await;
    assert_eq!(
        world.names("Machine").await,
        machines.iter().map(name).collect::<Vec<_>>(),
        "launching has not stopped"
    );
}
