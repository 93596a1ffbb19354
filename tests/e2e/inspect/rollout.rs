use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::cluster_api::{deployment, for_both_apis};
use crate::harness::objects::{class, class_of, pool};

for_both_apis!(a_rollout_is_followed_and_steered);

const CAUSE: &str = "kubernetes.io/change-cause";

async fn rollout(world: &World, command: &str) -> Result<String, String> {
    world
        .machinist(
            &["rollout", "--kubeconfig=admin.kubeconfig"].into_iter().chain(command.split(' ')).collect::<Vec<_>>(),
        )
        .await
}

async fn a_rollout_is_followed_and_steered(api: Api) {
    let world = World::of(api).await;
    world.create_classes([class("never", json!({"fault": "NeverJoins"}))]).await;
    world.create(world.pool(2, 1, 0)).await;
    world.edit_pool(json!({"revisionHistoryLimit": 9})).await;
    world.annotate("MachineDeployment", "pool", CAUSE, "first").await;
    let until_done = async || {
        assert!(
            rollout(&world, "status deployment/pool")
                .await
                .unwrap()
                .ends_with("deployment/pool successfully rolled out\n")
        );
    };
    until_done().await;
    assert!(rollout(&world, "undo pool").await.unwrap_err().contains("has no earlier revision"));

    assert_eq!(rollout(&world, "pause pool").await.unwrap(), "deployment/pool paused\n");
    assert!(rollout(&world, "restart pool").await.unwrap_err().contains("is paused"));
    world.roll_to("never").await;
    world.until_pool(|_| true).await;
    let waited = rollout(&world, "status pool --timeout=1s").await.unwrap_err();
    assert!(waited.contains("has not rolled out within 1s"), "{waited}");
    world.edit_pool(json!({"progressDeadlineSeconds": 1})).await;
    assert_eq!(rollout(&world, "resume pool").await.unwrap(), "deployment/pool resumed\n");
    let missed = rollout(&world, "status pool").await.unwrap_err();
    assert!(
        missed.contains("has missed its progress deadline") && missed.contains("waiting for 1 new machine"),
        "{missed}"
    );

    world.edit_pool(json!({"progressDeadlineSeconds": 600})).await;
    let undone = rollout(&world, &format!("undo pool --annotation={CAUSE}=back --annotation=ticket=7")).await.unwrap();
    assert_eq!(undone, "deployment/pool rolled back to revision 1\n");
    until_done().await;
    assert_eq!((world.live_vms().await, world.vms().await.len()), (2, 3));

    assert_eq!(rollout(&world, "restart pool").await.unwrap(), "deployment/pool restarted\n");
    until_done().await;
    assert_eq!(world.vms().await.iter().map(|vm| vm.deleted).collect::<Vec<_>>(), [true, true, true, false, false]);
    let history: Value = serde_json::from_str(&rollout(&world, "history pool -o json").await.unwrap()).unwrap();
    let brief = |each: &Value| json!([each["revision"], each["class"], each["machines"], each["changeCause"]]);
    let listed: Value = history.as_array().unwrap().iter().map(brief).collect();
    assert_eq!(listed, json!([[2, "never", 0, "first"], [3, "a", 0, "back"], [4, "a", 2, "back"]]));
    assert!(rollout(&world, "history pool").await.unwrap().contains("4 (current)"));

    assert!(rollout(&world, "undo pool --to-revision=9").await.unwrap_err().contains("has no revision 9"));
    rollout(&world, "undo pool --to-revision=2").await.unwrap();
    let stored = world.get("MachineDeployment", "pool").await;
    assert_eq!(
        (class_of(&stored["spec"]["template"]["spec"]), &stored["metadata"]["annotations"]["ticket"]),
        ("never", &json!("7"))
    );
}

#[tokio::test]
async fn a_name_that_two_apis_share_asks_which_is_meant_and_kubectls_flags_hold() {
    let mut world = World::plain(&crate::harness::cluster_api::crds()).await;
    world.create(pool(1, 1, 0)).await;
    world.api = Api::ClusterApi;
    world.create(deployment("pool", 1)).await;
    let asked = rollout(&world, "pause pool").await.unwrap_err();
    let choices = ["machinedeployment.machine.sapcloud.io/pool", "machinedeployment.cluster.x-k8s.io/pool"];
    assert!(
        asked.contains("which pool do you mean?") && choices.iter().all(|choice| asked.contains(choice)),
        "{asked}"
    );
    for (name, result) in [
        ("md/pool", "paused"),
        (choices[1], "is paused already"),
        ("mcd pool -A", "paused"),
        (choices[0], "is paused already"),
    ] {
        assert_eq!(rollout(&world, &format!("pause {name}")).await.unwrap(), format!("deployment/pool {result}\n"));
    }
    for (command, said) in [
        ("pause md/pool -n kube-system", "there is no deployment pool in the namespace kube-system"),
        ("pause pod/pool", "those are deployment, provisioner"),
        ("pause md/pool --context=absent", "absent"),
    ] {
        let complaint = rollout(&world, command).await.unwrap_err();
        assert!(complaint.contains(said), "{complaint}");
    }

    world.kubectl("config set-context elsewhere --cluster=sandbox --user=admin --namespace=kube-public --kubeconfig=admin.kubeconfig").await;
    let link = world.sandbox.path("kubectl-machinist");
    std::os::unix::fs::symlink(crate::harness::MACHINIST, &link).unwrap();
    let mut kubectl = world.sandbox.command(&world.sandbox.programs().path("kubectl"));
    kubectl.env("PATH", link.parent().unwrap()).env("KUBECONFIG", "admin.kubeconfig");
    let printed = world.run(kubectl.args(["machinist", "status", "--context", "elsewhere"])).await.unwrap();
    assert!(printed.starts_with("There are no machines in the namespace kube-public."), "{printed}");
    assert!(world.machinist(&["completion", "bash"]).await.unwrap().contains("--detailed-exitcode"));
}
