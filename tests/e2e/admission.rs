//! The chart's admission policies, which catch mistakes in annotations.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use engine::autoscale::Rules;
use http::Request;
use machinist::api::autoscaler::names::{MAX_SIZE, MIN_SIZE};
use machinist::api::autoscaler::{Sizes, annotated_template, overridden};
use machinist::api::crds::{Api, capacity_buffer};
use machinist::api::gardener::names::{CREATION_TIMEOUT, PRESERVE, PRIORITY, TRIGGER_DELETION};
use machinist::api::names::PROTECT;
use machinist::api::openstack::flavors::FlavorSettings;
use machinist::api::{GoDuration, karpenter, schedules};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::api::lax_crds;
use crate::harness::chart::of_kind;
use crate::harness::cluster_api::{self as capi, for_both_apis};
use crate::harness::node_pool::node_pool;
use crate::harness::objects::{Merge, class, deployment, machine, name, says, set};
use crate::harness::provisioner::{buffer, provisioner};
use crate::harness::rest::path;
use crate::harness::{World, until};

for_both_apis!(the_manager_passes_stored_mistakes_on_under_any_account);

const OWN: &str = "metadata.annotations";
const TEMPLATE: &str = "spec.template.metadata.annotations";
const NODE_TEMPLATE: &str = "spec.template.spec.nodeTemplate.metadata.annotations";
const DISCARD: &str = "machinist/discard-local-volumes";

/// The API and the kind of an object that [`world_with_targets`] creates under the name `one`.
type Target = (Api, &'static str);
const CLASS: Target = (Api::Gardener, "MachineClass");
const DEPLOYMENT: Target = (Api::Gardener, "MachineDeployment");
const SET: Target = (Api::Gardener, "MachineSet");
const MACHINE: Target = (Api::Gardener, "Machine");
const NODE: Target = (Api::Gardener, "Node");
const CAPI_DEPLOYMENT: Target = (Api::ClusterApi, "MachineDeployment");
const CAPI_MACHINE: Target = (Api::ClusterApi, "Machine");
const PROVISIONER: Target = (Api::Provisioner, "Provisioner");
const BUFFER: Target = (Api::Gardener, "CapacityBuffer");

/// Returns a patch that sets one annotation in the `field`.
fn annotation(field: &str, key: &str, value: &str) -> Value {
    field.rsplit('.').fold(json!({key: value}), |inner, step| json!({step: inner}))
}

fn node(name: &str, labels: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
}

/// Installs the release `guard`, and waits until both policies are in force. The release's ServiceAccount is not the
/// one that the tests' manager uses.
async fn install(world: &World, values: &str) {
    world.helm(&format!("install guard CHART --set=crds.install=false,{values}")).await.unwrap();
    let mistakes = json!({"metadata": {"annotations": {"machinist/allow-sweep": "all", "machinist/typo": ""}}});
    let probe = class("probe", json!({})).with(mistakes);
    until("the policies are in force", async || {
        let said = complaints(world, &probe).await;
        said.contains("must be a count") && said.contains("is unknown")
    })
    .await;
}

/// Returns the refusal and the warnings that applying the object would bring.
async fn complaints(world: &World, object: &Value) -> String {
    let apply =
        ["apply", "--server-side", "--force-conflicts", "--dry-run=server", "--warnings-as-errors", "--filename=-"];
    world.sandbox.kubectl(&apply, &object.to_string()).await.err().map(|error| error.to_string()).unwrap_or_default()
}

/// Starts an API server with one object of each [`Target`], and no policy yet.
async fn world_with_targets() -> World {
    let world = World::plain(&(Api::ALL.map(Api::manifests).concat() + &capacity_buffer().yaml)).await;
    let objects = [
        buffer("one", json!({"replicas": 1})),
        class("one", json!({})),
        deployment("one", 1),
        set("one", 1),
        machine("one", "one"),
        node("one", json!({"node.gardener.cloud/machine-name": "one"})),
        capi::deployment("one", 1),
        capi::machine("one", "one"),
        provisioner("one", json!({})),
    ];
    let manifests = objects.map(|object| object.to_string()).concat();
    world.sandbox.kubectl(&["create", "--filename=-"], &manifests).await.unwrap();
    world
}

/// Returns the message with which a policy would refuse the patch, or `None` if the patch would pass.
async fn refusal(world: &World, (api, kind): Target, patch: &Value) -> Option<String> {
    // The tests' client has the manager's user agent, and would otherwise pass for the manager.
    let request = Request::patch(path(api, kind, "one") + "?dryRun=All&fieldManager=user");
    let request = request.header("Content-Type", "application/merge-patch+json").body(patch.to_string().into());
    match world.cluster.client().request::<Value>(request.unwrap()).await {
        Ok(_) => None,
        Err(kube::Error::Api(status)) if status.message.contains("ValidatingAdmissionPolicy") => Some(status.message),
        Err(error) => panic!("{kind} {patch}: {error}"),
    }
}

/// Values of every format, good and bad, separated by `|`.
const VALUES: &str = "| |0|-0|+0|1|-1|+7|007| 3 |\u{a0}3\n|1 0|100000|100001|4294967295|4294967296|99999999999999999999|many\
    |0%|25%|+25%|150%| 5% |5 %|-5%|2.5%|%|4294967296%\
    |0.5|.5|1.|1.0|1.0001|-0.0|-0.1|.|0,5|500m|1001m|0.001k|0Ki|5e-1|1E0|1e1|1e|2e13|1e-999999999|1.5Gi|-1Gi|4GB|4 Gi|4gi|1E|NaN\
    |90s| 90s|1.5h|2h30m|2h 30m|0s|0h0m|-5m|+5m|1µs|1d|5M|h\
    |a|nvidia.com/gpu|Nvidia.com/gpu|a/b/c|a=b| a = b , c ,|a=|=b|a=b=c|a=-b|a b|a.io/b=c_d,e=f\
    |a:NoSchedule|a = b : NoExecute,c:PreferNoSchedule,|a=:NoSchedule|a=b:noschedule|:NoSchedule|a:NoSchedule,b\
    |22:00-04:00|Mon-Fri 22:00-04:00; Sat,Sun 00:00-24:00|FRI - mon , wed1:5 - 2:00\nsun 0:00-+1:+00;|;|1:00-24:01|1:60-2:00\
    |25:00-26:00|Monday 1:00-2:00|Mon, 1:00-2:00|Mon-Tue-Wed 1:00-2:00|Mon Tue 1:00-2:00|Mon|22-04|1 :00-2:00|1:00-2:00,3:00-4:00";

#[tokio::test]
async fn a_value_is_refused_exactly_if_the_manager_cannot_read_it() {
    const RULES: Rules = Rules {
        utilisation: 0,
        gpu_utilisation: 0,
        unneeded_time: Duration::ZERO,
        unready_time: Duration::ZERO,
        provision_time: Duration::ZERO,
        startup_time: Duration::ZERO,
    };
    type Annotations = BTreeMap<String, String>;
    type Parser = fn(&Annotations) -> bool;
    let sizes: Parser = |all| Sizes::annotated(all).is_ok_and(|sizes| sizes.is_none_or(|sizes| sizes.max <= 100_000));
    let promise: Parser = |all| annotated_template(all).is_ok();
    let option: Parser = |all| overridden(RULES, all).1.is_empty();
    let budget: Parser = |all| karpenter::budget(all, None).is_ok();
    let flavors: Parser = |all| FlavorSettings::read(|key| all.get(key).map(String::as_str)).is_ok();
    let table: [(Target, &str, Parser); 15] = [
        (DEPLOYMENT, MIN_SIZE, sizes),
        (CAPI_DEPLOYMENT, MAX_SIZE, sizes),
        (DEPLOYMENT, "capacity.cluster-autoscaler.kubernetes.io/memory", promise),
        (DEPLOYMENT, "capacity.cluster-autoscaler.kubernetes.io/labels", promise),
        (DEPLOYMENT, "capacity.cluster-autoscaler.kubernetes.io/taints", promise),
        (DEPLOYMENT, "autoscaler.gardener.cloud/scale-down-utilization-threshold", option),
        (DEPLOYMENT, "autoscaler.gardener.cloud/scale-down-unneeded-time", option),
        (CAPI_DEPLOYMENT, "cluster.x-k8s.io/autoscaling-options-maxnodeprovisiontime", option),
        (PROVISIONER, "machinist/disruption-budget", budget),
        (PROVISIONER, "machinist/disruption-windows", budget),
        (CLASS, "machinist/price-per-gib", flavors),
        (CLASS, "machinist/gpu-resource", flavors),
        (CLASS, "machinist/allow-sweep", |all| all.values().all(|text| text.parse::<usize>().is_ok())),
        (MACHINE, PRIORITY, |all| all[PRIORITY].parse::<i64>().is_ok()),
        (SET, CREATION_TIMEOUT, |all| all[CREATION_TIMEOUT].parse::<GoDuration>().is_ok()),
    ];
    let world = world_with_targets().await;
    install(&world, "").await;

    let mut disagreements = Vec::new();
    for (target, key, parser) in table {
        for value in VALUES.split('|') {
            let refusal = refusal(&world, target, &annotation(OWN, key, value)).await;
            if refusal.is_none() != parser(&[(key.into(), value.into())].into()) {
                disagreements.push(format!("{key}={value:?}: {refusal:?}"));
            }
        }
    }
    for (min, max) in
        [("1", "3"), ("3", "3"), ("4", "3"), ("4", "0"), ("4", ""), ("", "3"), (" +10", "9 "), ("9", "10")]
    {
        let both = Annotations::from([(MIN_SIZE.into(), min.into()), (MAX_SIZE.into(), max.into())]);
        let refusal = refusal(&world, DEPLOYMENT, &json!({"metadata": {"annotations": both}})).await;
        if refusal.is_none() != sizes(&both) {
            disagreements.push(format!("{min:?} to {max:?}: {refusal:?}"));
        }
    }
    assert!(disagreements.is_empty(), "{disagreements:#?}");
}

#[tokio::test]
async fn a_schedule_or_a_time_zone_is_refused_exactly_if_the_manager_cannot_read_it() {
    const PERIODS: &str = "| |;|0 9 * * mon-fri for 8h|0 9 * * MON-FRI for 1h30m; @daily for 90m\n|0 9 * * 1-5|for 8h\
        |*/15 9-17 1,15 jan-jun ? for 5m|0 9 * * * for 0m|0 9 * * * for 8|0 9 * * * for 1d|0 9 * * * for 30s\
        |60 9 * * * for 8h|0 24 * * * for 8h|0 9 0 * * for 8h|0 9 * 13 * for 8h|0 9 * * 8 for 8h|0 9 * * for 8h\
        |0 0 9 * * * for 8h|0 17-9 * * * for 8h|0 9 * * fri-mon for 8h|0 9 * * sun-thu for 8h|0 9 30 feb * for 8h\
        |0 9 29 2 * for 8h|*/0 9 * * * for 8h|@yearly for 8h|@often for 8h|CRON_TZ=UTC 0 9 * * * for 8h";
    type Parser = fn(&BTreeMap<String, String>) -> bool;
    let world = world_with_targets().await;
    install(&world, "").await;

    let periods = PERIODS.split('|').map(String::from).collect::<Vec<_>>();
    let sizes = ["", " = 3", "=0", " = 100000", " = 100001", " = -1", " = many"];
    let with_sizes = (periods.iter().map(|period| format!("{period} = 2")))
        .chain(sizes.map(|size| format!("@daily for 8h{size}")))
        .collect();
    let words = |list: &str| list.split('|').map(String::from).collect::<Vec<_>>();
    let zones = words("|UTC|Europe/Berlin| europe/berlin |Etc/GMT+1|Berlin|Europe/Bonn|+01:00|Local|../etc/passwd");
    let lead: Parser = |all| {
        let scheduled = all.clone().into_iter().chain([("machinist/schedule".into(), "@daily for 1h".into())]);
        schedules::of_buffer(&scheduled.collect()).is_ok()
    };
    let table: [(Target, &str, Vec<String>, Parser); 5] = [
        (BUFFER, "machinist/schedule", periods, |all| schedules::of_buffer(all).is_ok()),
        (DEPLOYMENT, "machinist/size-schedule", with_sizes, |all| schedules::of_pool(all).is_ok()),
        (BUFFER, "machinist/schedule-lead", words("|0m|10m|1h30m|2h|121m|3h|30s|10|-5m|soon"), lead),
        (BUFFER, "machinist/time-zone", zones.clone(), |all| schedules::time_zone(all).is_ok()),
        (PROVISIONER, "machinist/time-zone", zones, |all| karpenter::budget(all, None).is_ok()),
    ];
    let mut disagreements = Vec::new();
    for (target, key, values, parser) in table {
        for value in values {
            let refusal = refusal(&world, target, &annotation(OWN, key, &value)).await;
            if refusal.is_none() != parser(&[(key.into(), value.clone())].into()) {
                disagreements.push(format!("{key}={value:?}: {refusal:?}"));
            }
        }
    }
    assert!(disagreements.is_empty(), "{disagreements:#?}");
}

#[tokio::test]
async fn a_refusal_names_the_key_and_what_is_expected() {
    let world = world_with_targets().await;
    install(&world, "").await;
    let marks = "true|False|TRUE|";
    let not_marks = "no|0|false |flase";
    let boolean = "true or false";
    let preserve = ("now|when-failed|false|auto-preserved|", "true|Now", "now, when-failed or false");
    for (target, field, key, (good, bad, expected)) in [
        (DEPLOYMENT, OWN, PROTECT, (marks, not_marks, boolean)),
        (CAPI_MACHINE, OWN, PROTECT, (marks, not_marks, boolean)),
        (CAPI_DEPLOYMENT, TEMPLATE, PROTECT, (marks, not_marks, boolean)),
        (DEPLOYMENT, OWN, "machinist/roll-on-class-edit", (marks, not_marks, boolean)),
        (PROVISIONER, OWN, "machinist/paused", (marks, not_marks, boolean)),
        (NODE, OWN, DISCARD, ("true|FALSE", "yes|", boolean)),
        (SET, OWN, DISCARD, ("True", "yes", boolean)),
        (PROVISIONER, "spec.annotations", DISCARD, ("true", "yes", boolean)),
        (NODE, OWN, PRESERVE, preserve),
        (SET, TEMPLATE, PRESERVE, preserve),
        (DEPLOYMENT, NODE_TEMPLATE, PRESERVE, preserve),
        (MACHINE, "spec.nodeTemplate.metadata.annotations", PRESERVE, preserve),
        (NODE, OWN, "cluster-autoscaler.kubernetes.io/scale-down-disabled", ("true|False|", "True|yes", "true, in")),
        (PROVISIONER, "spec.annotations", "karpenter.sh/do-not-consolidate", ("true|false", "True", "true, in")),
        (DEPLOYMENT, OWN, TRIGGER_DELETION, ("|a|a.b ~ 2030-01-01T00:00:00Z, c,", "A|a b|a~|a~now", "Machines as")),
        (DEPLOYMENT, OWN, MAX_SIZE, ("100000", "100001", "a count from 0 to 100000")),
    ] {
        for value in good.split('|') {
            assert_eq!(refusal(&world, target, &annotation(field, key, value)).await, None, "{value:?}");
        }
        for value in bad.split('|') {
            let said = refusal(&world, target, &annotation(field, key, value)).await.unwrap_or_default();
            assert!(said.contains(&format!(" {field}[{key}] must be {expected}")), "{key}={value:?}: {said}");
        }
    }

    let inline = json!({"provider": "sim", "metadata": {"annotations": {"machinist/price-per-gpu": "free"}}});
    let said = complaints(&world, &provisioner("new", json!({"providerRef": null, "provider": inline}))).await;
    assert!(said.contains("spec.provider.metadata.annotations[machinist/price-per-gpu] must be a price"), "{said}");
}

#[tokio::test]
async fn an_unknown_or_misplaced_key_gets_a_warning() {
    let world = world_with_targets().await;
    install(&world, "").await;
    let pool = deployment("new", 1);
    let capi_pool = capi::deployment("new", 1);
    for (object, field, key, warning) in [
        (&pool, OWN, "machinist/protected", Some("is unknown")),
        (&pool, TEMPLATE, "machinist/protected", Some("is unknown")),
        (
            &pool,
            OWN,
            "machinist/paused",
            Some("has no effect on the Gardener MachineDeployment, and belongs on: Provisioner"),
        ),
        (
            &pool,
            TEMPLATE,
            "machinist/roll-on-class-edit",
            Some("has no effect on the Gardener Machine, and belongs on"),
        ),
        (&pool, NODE_TEMPLATE, PROTECT, Some("has no effect on the Node")),
        (&capi_pool, OWN, PROTECT, Some("has no effect on the Cluster API MachineDeployment")),
        (
            &provisioner("new", json!({})),
            OWN,
            "machinist/zones",
            Some("has no effect on the Provisioner, and belongs on: MachineClass"),
        ),
        (&node("one", json!({})), OWN, "machinist/protected", Some("is unknown")),
        (&class("new", json!({})), OWN, "machinist/used-by", None),
        (&capi_pool, OWN, "machinist/other-controller", None),
        (&pool, OWN, "example.com/anything", None),
        (&pool, OWN, PRIORITY, None),
    ] {
        // No format takes this value, and it is not checked where nothing reads it.
        let said = complaints(&world, &object.clone().with(annotation(field, key, "?"))).await;
        let is_expected =
            warning.map_or(said.is_empty(), |warning| said.contains(&format!(" {field}[{key}] {warning}")));
        assert!(is_expected && !said.contains("denied"), "{key} in {field}: {said}");
    }
}

#[tokio::test]
async fn a_mistake_that_was_stored_already_blocks_nothing() {
    let world = world_with_targets().await;
    let mistakes = json!({PROTECT: "yes", MIN_SIZE: "5", MAX_SIZE: "2", "machinist/typo": ""});
    let metadata = json!({"annotations": mistakes, "finalizers": ["example.com/hold"]});
    world
        .patch("MachineDeployment", "one", annotation(TEMPLATE, PRIORITY, "low").with(json!({"metadata": metadata})))
        .await;
    world.annotate("Node", "one", PRESERVE, "yes").await;
    install(&world, "").await;

    assert!(refusal(&world, DEPLOYMENT, &annotation(OWN, PROTECT, "no")).await.is_some());
    for command in [
        "scale mcd one --replicas=3",
        "annotate mcd one machinist/roll-on-class-edit=true",
        r#"patch mcd one --type=merge --patch={"spec":{"template":{"spec":{"class":{"name":"b"}}}}}"#,
        r#"patch mcd one --type=merge --subresource=status --patch={"status":{"replicas":1}}"#,
        "annotate mcd one machinist/protect-",
        "delete mcd one --wait=false",
        r#"patch mcd one --type=merge --patch={"metadata":{"finalizers":null}}"#,
        "cordon one",
        "annotate node one example.com/note=1",
    ] {
        world.kubectl(&format!("{command} --warnings-as-errors")).await;
    }
    world.until_gone("MachineDeployment", "one").await;
}

#[tokio::test]
async fn what_is_not_the_releases_to_judge_passes() {
    let world = world_with_targets().await;
    for namespace in ["served", "other"] {
        world.kubectl(&format!("create namespace {namespace}")).await;
    }
    world.create(node("foreign", json!({}))).await;
    install(&world, "namespaces={served}").await;

    let pool = deployment("new", 1).with(annotation(OWN, PROTECT, "yes"));
    let capi_pool = capi::deployment("new", 1).with(annotation(OWN, MAX_SIZE, "many"));
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Pool", "name": "a", "uid": "1", "controller": true});
    let pool_of = |group: &str| {
        let pool = node_pool("new", json!({"nodeClassRef": {"group": group}}), json!({}));
        pool.with(annotation(TEMPLATE, DISCARD, "yes"))
    };
    let bad_node = |name, labels| node(name, labels).with(annotation(OWN, PRESERVE, "yes"));
    for (object, metadata, is_refused) in [
        (&pool, json!({"namespace": "served"}), true),
        (&pool, json!({"namespace": "other"}), false),
        (&pool, json!({"ownerReferences": [owner]}), false),
        (&capi_pool, json!({}), true),
        (&pool_of("machinist.dev"), json!({}), true),
        (&pool_of("karpenter.k8s.aws"), json!({}), false),
        (&bad_node("one", json!({})), json!({}), true),
        (&bad_node("foreign", json!({})), json!({}), false),
        (&bad_node("registering", json!({"karpenter.sh/provisioner-name": "one"})), json!({}), false),
    ] {
        let said = complaints(&world, &object.clone().with(json!({"metadata": metadata}))).await;
        assert!(if is_refused { said.contains("denied") } else { said.is_empty() }, "{object} {metadata}: {said}");
    }

    world.kubectl(&format!("patch node one --subresource=status --patch={}", annotation(OWN, PRESERVE, "yes"))).await;
    // CEL fails on a number that no double can hold.
    assert_eq!(refusal(&world, CLASS, &annotation(OWN, "machinist/price-per-gpu", "1e999")).await, None);
}

#[tokio::test]
async fn the_values_decide_what_is_checked() {
    let world = World::plain(&lax_crds()).await;
    for (values, expected) in [
        (
            "controllers={gardener}",
            "Deny Warn capacitybuffers machineclasses machinedeployments machines machinesets nodes",
        ),
        (
            "controllers={gardener},takeOver=true,target.kubeconfigSecret=a",
            "Warn machineclasses machinedeployments machines machinesets",
        ),
        ("controllers={provisioner},target.none=true", "Deny Warn machineclasses machines provisioners"),
        ("controllers={nodepool}", "Deny Warn capacitybuffers machineclasses nodeclaims nodeclasses nodepools nodes"),
        ("controllers={autoscaler}", ""),
        ("admissionPolicies.enabled=false", ""),
        ("target.rbacOnly=true", ""),
    ] {
        let objects = world.render(values).await;
        let actions = of_kind(&objects, "PolicyBinding").map(|binding| &binding["spec"]["validationActions"][0]);
        let rules = of_kind(&objects, "AdmissionPolicy")
            .flat_map(|policy| policy["spec"]["matchConstraints"]["resourceRules"].as_array().unwrap());
        let words = actions.chain(rules.map(|rule| &rule["resources"][0])).filter_map(Value::as_str);
        assert_eq!(words.collect::<BTreeSet<_>>(), expected.split_whitespace().collect(), "{values}");
    }
    // An upgrade with --reuse-values has no value for the switch.
    assert_eq!(of_kind(&world.render("admissionPolicies=null").await, "AdmissionPolicy").count(), 2);

    // Gardener's CRDs are someone else's here, so `*` does not serve them.
    world.helm("install guard CHART").await.unwrap();
    let policy =
        world.kubectl("get validatingadmissionpolicy guard-machinist.default.annotation-values --output=json").await;
    let policy: Value = serde_json::from_str(&policy).unwrap();
    let rules = policy["spec"]["matchConstraints"]["resourceRules"].as_array().unwrap();
    let groups = rules.iter().filter(|rule| rule["resources"][0] == "machines").map(|rule| &rule["apiGroups"][0]);
    assert_eq!(groups.collect::<Vec<_>>(), ["cluster.x-k8s.io", "karpenter.sh"]);
}

async fn the_manager_passes_stored_mistakes_on_under_any_account(api: Api) {
    let world = World::of(api).await;
    let mut pool = world.pool(1, 1, 0).with(annotation(TEMPLATE, PROTECT, "yes"));
    let node_mistake = annotation("spec.nodeTemplate.metadata.annotations", DISCARD, "perhaps");
    if api == Api::Gardener {
        pool = pool.with(json!({"spec": {"template": node_mistake}}));
    } else {
        world.patch("MachineTemplate", "b", json!({"template": node_mistake})).await;
    }
    world.create(pool).await;
    world.until_rolled_out().await;
    install(&world, "").await;

    // The restore script brings back what was stored, and the manager then copies it to a set that exists.
    let (key, value) = if api == Api::Gardener { (CREATION_TIMEOUT, "soon") } else { (MIN_SIZE, "few") };
    let resource = format!("machinedeployments.{}", api.group());
    world.kubectl(&format!("annotate {resource} pool {key}={value} --field-manager=machinist-restore")).await;
    let set = name(&world.list("MachineSet").await[0]);
    world.until_object("MachineSet", &set, |set| set["metadata"]["annotations"][key] == value).await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    until("only a new Node is left, with its template's annotation", async || {
        matches!(&world.list("Node").await[..], [node] if !name(node).starts_with(&set) && says(node, "perhaps"))
    })
    .await;
    assert!(world.list("Machine").await.iter().all(|machine| machine["metadata"]["annotations"][PROTECT] == "yes"));
    world.delete("MachineDeployment", "pool").await;
    world.until_gone("MachineDeployment", "pool").await;
    assert_eq!(world.manager_writes().iter().find(|write| write["responseStatus"]["code"] == 422), None);
}

/// Returns the text of every Rust file below the `folder`, without its unit tests.
fn sources(folder: &Path) -> String {
    let read = |path: &Path| match path.file_name().unwrap().to_str().unwrap() {
        "tests.rs" | "tests" => String::new(),
        _ if path.is_dir() => sources(path),
        name if name.strip_suffix(".rs").is_some() => {
            std::fs::read_to_string(path).unwrap().split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned()
        }
        _ => String::new(),
    };
    std::fs::read_dir(folder).unwrap().map(|entry| read(&entry.unwrap().path())).collect()
}

#[tokio::test]
async fn the_policies_know_every_key_in_the_source() {
    // These are labels, taints, finalizers, keys of a status, and annotations of Secrets and workloads.
    let others = "api instance-types simulated unregistered steering openstack project region server-group-prefix \
        machine-uid successor successor-first";
    let key = Regex::new(r#""machinist/([a-z0-9-]+)""#).unwrap();
    let keys = |text: &str| key.captures_iter(text).map(|found| found[1].to_owned()).collect::<BTreeSet<_>>();

    let objects = World::plain("").await.render("").await;
    let variables = of_kind(&objects, "AdmissionPolicy").next().unwrap()["spec"]["variables"].as_array().unwrap();
    let homes = variables.iter().find(|variable| variable["name"] == "homes").unwrap();
    let mut known = keys(homes["expression"].as_str().unwrap());
    known.extend(others.split(' ').map(String::from));

    let used = keys(&sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")));
    assert!(used.contains("protect"), "the source was not found");
    let missing: Vec<_> = used.difference(&known).collect();
    assert!(missing.is_empty(), "add {missing:?} to deploy/templates/_annotations.tpl");
}
