use std::collections::BTreeSet;

use machinist::api::crds::Api;
use machinist::cluster::Key;
use machinist::cluster::rbac::needed as rbac;
use serde_json::{Value, json};

use crate::api::lax_crds;
use crate::harness::chart::{CHART, of_kind};
use crate::harness::objects::{name, says};
use crate::harness::{World, until};

/// Creates the namespace `fleet`, which admits only pods that meet the `restricted` level.
pub async fn restricted_namespace(world: &World) {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    world
        .create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "fleet", "labels": labels}}))
        .await;
}

/// Returns the manifests that the notes of an install tell the user to apply.
pub fn try_out(notes: &str) -> &str {
    notes.split("EOF").nth(1).expect(notes)
}

async fn crds(world: &World) -> Vec<Value> {
    let list: Value = serde_json::from_str(&world.kubectl("get crds --output=json").await).unwrap();
    list["items"].as_array().unwrap().clone()
}

#[tokio::test]
async fn helm_installs_upgrades_and_uninstalls_in_a_restricted_namespace() {
    let mut world = World::plain("").await;
    world.sandbox.start_controllers().await.unwrap();
    restricted_namespace(&world).await;
    let everything = "--set=sim.enabled=true,proxy.https=http://127.0.0.1:1,namespaces={default},imagePullSecrets[0].name=login \
                      --set=drivers.Acme.address=unix:///run/machinist/a.sock,drivers.Acme.image=acme,metrics.dashboard.enabled=true";
    world.helm("lint --strict CHART").await.unwrap();
    world.helm(&format!("lint --strict CHART {everything} --set=metrics.serviceMonitor.enabled=true,metrics.prometheusRule.enabled=true")).await.unwrap();

    let notes = world.helm(&format!("install one CHART --namespace=fleet {everything}")).await.unwrap();
    until("the API server has admitted the pods", async || world.list_in("fleet", "Pod").await.len() == 3).await;
    // Helm does not wait until the CRDs among its templates are served.
    let apply = ["apply", "--namespace=fleet", "--filename=-"];
    until("the try-out applies", async || world.sandbox.kubectl(&apply, try_out(&notes)).await.is_ok()).await;

    let rendered = async || world.helm("get manifest one --namespace=fleet").await.unwrap();
    let before = rendered().await;
    world.helm("upgrade one CHART --namespace=fleet --reuse-values").await.unwrap();
    assert!(rendered().await == before, "an upgrade to the same values changed something");
    world.helm("upgrade one CHART --namespace=fleet --set=image.tag=1.10,installation=ours").await.unwrap();
    let manager =
        world.get("Deployment", "fleet/one-machinist").await["spec"]["template"]["spec"]["containers"][0].take();
    assert!(manager["image"] == "machinist:1.10" && says(&manager["args"], "--installation=ours"), "{manager}");

    // A second release shares the CRDs, and uninstalling the first removes none of them.
    world.helm("install one CHART --namespace=default").await.unwrap();
    world.helm("uninstall one --namespace=fleet").await.unwrap();
    assert_eq!(crds(&world).await.len(), 25);
    assert!(!world.get("NodePool", "try-out").await.is_null());
    assert!(!world.kubectl("get clusterroles,roles --all-namespaces --output=name").await.contains(":fleet:"));
    world.helm("install one CHART --namespace=fleet").await.unwrap();
}

#[tokio::test]
async fn an_upgrade_does_not_change_what_kubectl_means_by_machines_unless_asked() {
    let world = World::plain("").await;
    world.helm("install one CHART --set=controllers={gardener,openstack}").await.unwrap();
    for (controllers, count) in [("*", 9), ("*,cluster-api", 18), ("*,provisioner", 21), ("*,nodepool", 25)] {
        world.helm(&format!("upgrade one CHART --set=controllers={{{controllers}}}")).await.unwrap();
        assert_eq!(crds(&world).await.len(), count);
    }
}

#[tokio::test]
async fn neither_helm_nor_the_crd_upgrade_overwrites_someone_elses_crds() {
    let world = World::plain(&lax_crds()).await;
    let machine_crds =
        async || crds(&world).await.into_iter().filter(|crd| name(crd).ends_with("sapcloud.io")).collect::<Vec<_>>();
    let theirs = machine_crds().await;
    let notes = world.helm("install machinist CHART").await.unwrap();
    assert!(notes.contains("controllers={gardener}"), "{notes}");
    world.helm("upgrade machinist CHART --set=controllers={gardener}").await.unwrap();

    let upgrade = "apply --server-side --field-manager=machinist --filename=-".split(' ').collect::<Vec<_>>();
    let refusal = world.sandbox.kubectl(&upgrade, &Api::Gardener.manifests()).await.unwrap_err().to_string();
    assert!(refusal.contains("conflict"), "{refusal}");
    world.helm("uninstall machinist").await.unwrap();
    assert!(machine_crds().await == theirs);

    world.kubectl("delete crds --all").await;
    for manifests in [Api::Gardener.manifests().replace("For", "From"), Api::Gardener.manifests()] {
        world.sandbox.kubectl(&upgrade, &manifests).await.unwrap();
    }
}

#[tokio::test]
async fn the_chart_grants_what_the_manager_checks_for_and_little_else() {
    let mut world = World::unmanaged().await;
    let words = |list: &Value| -> Vec<String> { serde_json::from_value(list.clone()).unwrap_or(vec![String::new()]) };
    let mut granted = BTreeSet::new();
    for role in of_kind(
        &world
            .render("controllers={*,autoscaler},namespaces={more},secretNamespaces={vault},providerGroups=null")
            .await,
        "Role",
    ) {
        let namespace = role["metadata"]["namespace"].as_str().unwrap_or_default();
        for rule in role["rules"].as_array().unwrap() {
            for (resource, name) in words(&rule["resources"])
                .iter()
                .flat_map(|resource| words(&rule["resourceNames"]).into_iter().map(move |name| (resource, name)))
            {
                let group = &words(&rule["apiGroups"])[0];
                let right = |verb: &String| (format!("{namespace}: {verb} {resource} {name}"), group.clone());
                granted.extend(words(&rule["verbs"]).iter().map(right));
            }
        }
    }
    let served = ["default".to_owned(), "more".into()];
    let secrets = ["vault".to_owned()];
    let lease = Key::new("default", "machinist");
    let mut needed = BTreeSet::new();
    let status = Key::new("kube-system", "cluster-autoscaler-status");
    for rule in rbac::control(&Api::ALL, &served, &secrets, &[lease])
        .iter()
        .chain(&rbac::TARGET)
        .chain(&rbac::SCHEDULING)
        .chain(&rbac::PLACEMENT)
        .chain(&rbac::SUCCESSOR_FIRST)
        .chain(&rbac::BUFFERS)
        .chain(&rbac::KUBEADM_JOIN)
        .chain(&rbac::autoscaler(&status))
    {
        for verb in rule.verbs.split(' ') {
            let right = format!(
                "{}: {verb} {} {}",
                rule.namespace.unwrap_or_default(),
                rule.resource,
                rule.name.unwrap_or_default()
            );
            needed.insert((right, rule.group.to_owned()));
        }
    }
    assert_eq!(needed.difference(&granted).next(), None, "the chart lacks a right");
    // The manager uses these further rights, but not every installation needs them.
    assert_eq!(
        granted.difference(&needed).map(|(right, _)| right.trim_end()).collect::<BTreeSet<_>>(),
        [
            ": get customresourcedefinitions",
            ": get customresourcedefinitions machinedeployments.machine.sapcloud.io",
            ": get customresourcedefinitions machines.karpenter.sh",
            ": get customresourcedefinitions machines.machine.sapcloud.io",
            ": get customresourcedefinitions machinesets.machine.sapcloud.io",
            ": get customresourcedefinitions provisioners.karpenter.sh",
            ": get customresourcedefinitions nodeclaims.karpenter.sh",
            ": get customresourcedefinitions nodepools.karpenter.sh",
            ": update nodepools/finalizers",
            ": get namespaces default",
            ": get namespaces kube-system",
            ": get namespaces more",
            ": list customresourcedefinitions",
            ": update provisioners/finalizers",
            "default: create configmaps",
            "default: get configmaps",
            "default: patch configmaps",
            "more: create configmaps",
            "more: get configmaps",
            "more: patch configmaps",
            "default: delete machinehealthchecks",
            "default: update machinedeployments/finalizers",
            "default: update machines/finalizers",
            "default: update machinesets/finalizers",
            "more: delete machinehealthchecks",
            "more: update machinedeployments/finalizers",
            "more: update machines/finalizers",
            "more: update machinesets/finalizers",
        ]
        .into()
    );

    let complaint =
        world.machinist(&["run", "--kubeconfig=manager.kubeconfig", "--namespace=kube-public"]).await.unwrap_err();
    assert!(
        complaint.contains("may not get machineclasses (machine.sapcloud.io) in namespace kube-public"),
        "{complaint}"
    );
    world.configure("allNamespaces=true").await;
    world.start_manager(&[]).await;
    world.let_the_manager_work().await;
}

#[tokio::test]
async fn a_wrong_value_is_refused_by_name() {
    let world = World::plain("").await;
    for (values, said) in [
        ("replica=3", "replica"),
        ("replicas=many", "replicas"),
        ("controllers={gardner}", "controllers"),
        ("namespaces={Not_One}", "namespaces"),
        ("drivers.acme.image=acme", "address"),
        ("target.none=true,target.kubeconfigSecret=a", "not both"),
        ("sim.enabled=true,driverTLSSecret=a", "driverTLSSecret"),
    ] {
        let complaint = world.helm(&format!("install machinist CHART --set={values}")).await.unwrap_err();
        assert!(complaint.contains(said), "{complaint}");
    }
    assert_eq!(world.render("target.rbacOnly=true").await.iter().map(name).collect::<BTreeSet<_>>().len(), 5);

    let chart: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(format!("{CHART}/Chart.yaml")).unwrap()).unwrap();
    assert_eq!([&chart["version"], &chart["appVersion"]], [env!("CARGO_PKG_VERSION"); 2]);
}
