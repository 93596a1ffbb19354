use machinist::api::manifest;

use super::*;

const GROUP: &str = "
apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineDeployment
metadata:
  name: workers
  namespace: fleet
  annotations:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: '1'
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: '5'
    autoscaler.gardener.cloud/scale-down-unneeded-time: 90s
    machinist/autoscaling: '{}'
spec:
  selector: {matchLabels: {name: workers}}
  strategy: {type: Recreate}
  paused: null
  template:
    metadata: {labels: {name: workers}}
    spec:
      class: {name: small}
      drainTimeout: 2h
      nodeTemplate: {metadata: {labels: {team: red}}, spec: {taints: [{key: a, effect: NoExecute}]}}
";
const CLASS: &str = "
---
{apiVersion: machine.sapcloud.io/v1alpha1, kind: MachineClass, metadata: {name: small}, providerSpec: {instanceType: m-4}}
";

fn run(text: &str) -> Result<Converted, String> {
    let options = Options { machine_class: None, name: None, namespace: "default".into() };
    convert(&manifest::read("input", text.as_bytes()).unwrap(), &options).map_err(|error| error.to_string())
}

fn object(api_version: &str, kind: &str, spec: &Value) -> String {
    format!("---\n{}\n", json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "own"}, "spec": spec}))
}

fn provisioner(mut spec: Value) -> String {
    json_patch::merge(&mut spec, &json!({"providerRef": {"name": "fleet/small"}}));
    object("karpenter.sh/v1alpha5", "Provisioner", &spec)
}

fn pool_spec(converted: &Converted) -> &Value {
    &converted.objects.last().unwrap()["spec"]
}

fn assert_warns(converted: &Converted, phrases: &[&str]) {
    for phrase in phrases {
        assert!(
            converted.warnings.iter().any(|warning| warning.contains(phrase)),
            "{phrase}: {:?}",
            converted.warnings
        );
    }
}

fn among(key: &str, value: &str) -> Value {
    json!({"key": key, "operator": "In", "values": [value]})
}

#[test]
fn a_provisioner_keeps_its_behaviour_where_a_node_pool_has_other_defaults() {
    for (spec, policy, wait, expiry) in [
        (json!({}), "WhenEmpty", "Never", "Never"),
        (json!({"ttlSecondsAfterEmpty": 30, "ttlSecondsUntilExpired": 7200}), "WhenEmpty", "30s", "2h"),
        (
            json!({"consolidation": {"enabled": true}, "ttlSecondsUntilExpired": 120}),
            "WhenEmptyOrUnderutilized",
            "0s",
            "2m",
        ),
    ] {
        let converted = run(&provisioner(spec)).unwrap();
        let spec = pool_spec(&converted);
        let wanted = json!({"consolidationPolicy": policy, "consolidateAfter": wait, "budgets": [{"nodes": "10%"}]});
        assert_eq!([&spec["disruption"], &spec["template"]["spec"]["expireAfter"]], [&wanted, &json!(expiry)]);
    }
    let arm = among("beta.kubernetes.io/arch", "arm64");
    let spec =
        json!({"requirements": [arm], "limits": {"resources": {"cpu": "1k"}}, "kubeletConfiguration": {"maxPods": 9}});
    let converted = run(&provisioner(spec)).unwrap();
    let class = json!({"machineClassRef": {"namespace": "fleet", "name": "small"}, "kubelet": {"maxPods": 9}});
    assert_eq!([&converted.objects[0]["spec"], &pool_spec(&converted)["limits"]], [&class, &json!({"cpu": "1k"})]);
    assert_eq!(converted.objects[1]["metadata"], json!({"name": "own", "annotations": {"machinist/adopts": "own"}}));
    let requirements =
        json!([arm, among("karpenter.sh/capacity-type", "on-demand"), among("kubernetes.io/os", "linux")]);
    assert_eq!(pool_spec(&converted)["template"]["spec"]["requirements"], requirements);
}

#[test]
fn a_node_group_keeps_its_instance_type_and_its_maximum() {
    let converted = run(&[GROUP, CLASS].concat()).unwrap();
    let wanted = json!({
        "limits": {"nodes": 5},
        "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "90s"},
        "template": {"metadata": {"labels": {"team": "red"}}, "spec": {
            "nodeClassRef": NodeClassRef::ours("workers"),
            "requirements": [among("karpenter.sh/capacity-type", "on-demand"), among(labels::INSTANCE_TYPE, "m-4")],
            "taints": [{"key": "a", "effect": "NoExecute"}],
            "expireAfter": "Never",
            "terminationGracePeriod": "2h",
        }},
    });
    assert_eq!([pool_spec(&converted), &converted.objects[1]["metadata"]], [&wanted, &json!({"name": "workers"})]);
    assert_warns(&converted, &["spec.strategy", "no minimum size", "not adopted"]);
    assert_warns(&run(GROUP).unwrap(), &["may launch any instance type"]);
    assert_eq!(pool_spec(&run(&GROUP.replace("'1'", "'5'")).unwrap())["replicas"], 5);

    let converted = run(include_str!("../../examples/cluster-api/deployment.yaml")).unwrap();
    assert_eq!(converted.objects[0]["spec"]["machineClassRef"]["name"], "small");
    assert_eq!(pool_spec(&converted)["template"]["metadata"]["labels"]["pool"], "workers");
}

#[test]
fn consent_to_discard_volumes_is_carried_over_and_a_lost_protection_is_reported() {
    let settings = "machinist/discard-local-volumes: 'true'\n    machinist/protect: 'true'";
    let converted = run(&GROUP.replace("machinist/autoscaling: '{}'", settings)).unwrap();
    assert_eq!(converted.objects[1]["metadata"]["annotations"], json!({"machinist/discard-local-volumes": "true"}));
    assert_warns(&converted, &["no machinist/protect"]);
}

#[test]
fn another_providers_pool_keeps_its_spec_and_its_kubelets_settings() {
    let requirements =
        json!([among("karpenter.k8s.aws/instance-category", "c"), among("karpenter.k8s.aws/instance-cpu", "4")]);
    let template =
        |class: Value| json!({"spec": {"nodeClassRef": class, "requirements": requirements, "expireAfter": "60m"}});
    let theirs = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "own"});
    let class = json!({"role": "node", "kubelet": {"maxPods": 9, "cpuManagerPolicy": "static"}});
    let input = object("karpenter.sh/v1", "NodePool", &json!({"template": template(theirs)}))
        + &object("karpenter.k8s.aws/v1", "EC2NodeClass", &class);
    let converted = run(&input).unwrap();
    assert_eq!(*pool_spec(&converted), json!({"template": template(json!(NodeClassRef::ours("own")))}));
    assert_eq!(converted.objects[0]["spec"]["kubelet"], json!({"maxPods": 9}));
    assert_warns(
        &converted,
        &["cpuManagerPolicy", "role of EC2NodeClass", "instance-category chooses no instance type"],
    );
    assert!(!converted.warnings.concat().contains("instance-cpu"));

    let beta = json!({
        "template": {"spec": {"nodeClassRef": {"name": "theirs"}, "kubelet": {"maxPods": 9}}},
        "disruption": {"consolidationPolicy": "WhenUnderutilized", "expireAfter": "24h"},
    });
    let converted = run(&object("karpenter.sh/v1beta1", "NodePool", &beta)).unwrap();
    assert_eq!(pool_spec(&converted)["template"]["spec"]["expireAfter"], "24h");
    assert_eq!(converted.objects[0]["spec"]["kubelet"], json!({"maxPods": 9}));
}

#[test]
fn an_error_names_the_object_and_the_field() {
    let pool = |spec: Value| object("karpenter.sh/v1", "NodePool", &spec);
    for (input, said) in [
        (provisioner(json!({"wieght": 1})), "(Provisioner own): spec.wieght"),
        (provisioner(json!({"ttlSecondsUntilExpired": u64::MAX})), "as a NodePool, spec.template.spec.expireAfter"),
        (provisioner(json!({"providerRef": {"kind": "AWSNodeTemplate"}})), "--machine-class"),
        (provisioner(json!({})) + &provisioner(json!({"weight": 1})), "also turns into NodePool own"),
        (GROUP.replace("'5'", "many"), "node-group-max-size"),
        (pool(json!({"template": {"spec": {"nodeClassRef": {"name": "a"}}}, "weight": 500})), "spec.weight"),
        (pool(json!({"template": {"spec": {"nodeClassRef": {"name": "a"}}}})).replace("/v1", "/v2"), "apiVersion"),
        (
            pool(json!({"template": {"spec": {"nodeClassRef": {"name": "a"}}}, "disruption": {"consolidationPolicy": "WhenEmtpy"}})).replace("/v1", "/v1beta1"),
            "consolidationPolicy",
        ),
        (pool(json!("text")), "nodeClassRef.name"),
        (pool(json!({"template": {"spec": {"nodeClassRef": {"name": "a"}}}, "disruption": 3})), "spec.disruption"),
    ] {
        let error = run(&input).err().unwrap_or_default();
        assert!(error.contains(said), "{said}: {error}");
    }
}

#[test]
fn a_fractional_limit_becomes_text() {
    let spec = json!({"providerRef": {"name": "small"}, "limits": {"resources": {"cpu": 1.5, "nodes": 3}}});
    let converted = run(&object("karpenter.sh/v1alpha5", "Provisioner", &spec)).unwrap();
    assert_eq!(converted.objects[1]["spec"]["limits"], json!({"cpu": "1.5", "nodes": 3}));
}
