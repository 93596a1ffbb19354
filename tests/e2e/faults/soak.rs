//! Every loop on one cluster, under random edits and storms.

use std::collections::HashSet;
use std::time::Duration;

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::cloud::protocol::CreateRequest;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::rig::{APIS, PASSWORD, Rig, Storm, WRITES};
use crate::harness::chart::ACCOUNT;
use crate::harness::objects::{Merge, deployment, is_deleted, name, says};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::objects::{example, infrastructure, text_of, worker};
use crate::harness::openstack::rig::Tenant;
use crate::harness::provisioner::{provisioner, workload};
use crate::harness::unfinished::{VANISHING, until_none, with_finalizers};
use crate::harness::{seed, until};

const REPLICAS: u32 = 3;
const DISRUPTION_BUDGET: usize = 2;
const IN_PLACE: &str = "in-place";
/// The name of the Worker's deployment.
const SERVERS: &str = "default-general-z1";
/// Each deployment's API, name, maxSurge and maxUnavailable.
const POOLS: [(Api, &str, u32, u32); 4] = [
    (Api::Gardener, "gardeners", 1, 0),
    (Api::ClusterApi, "clusters", 1, 0),
    (Api::Gardener, IN_PLACE, 0, 1),
    (Api::Gardener, SERVERS, 1, 0),
];

#[derive(Default)]
struct Seen {
    statuses: HashSet<String>,
    tokens: HashSet<String>,
}

fn servers(version: &str) -> Value {
    let image = json!({"version": version});
    worker(&[
        json!({"machineImage": image, "zones": ["zone-a"], "minimum": REPLICAS, "maximum": REPLICAS, "maxSurge": 1}),
    ])
}

pub async fn run(span: Duration) {
    let tenant = Tenant::new().await;
    let gateway = Gateway::start(None).await;
    let mut rig = Rig::with(Api::Provisioner, Some((tenant.clone(), gateway.clone()))).await;
    rig.world.create_openstack_inputs(&tenant, &gateway).await;
    rig.populate().await;
    let (memory, Seen { statuses, mut tokens }) = rig.run_storms(span).await;

    until_none("it is at rest", async || rig.unfinished_work(&APIS).await).await;
    let ports = tenant.list("ports").await;
    assert_eq!(ports.iter().filter(|port| name_of(port).starts_with(SERVERS)).count(), REPLICAS as usize, "{ports:?}");
    rig.check_evictions();
    rig.delete_everything().await;
    assert_eq!(tenant.inventory().await, [""; 0]);

    let (third, fourth) = memory.split_at(memory.len() / 2);
    let [first, last] = [third, fourth].map(|quarter| *quarter.iter().sorted().nth(quarter.len() / 2).unwrap());
    let vms = rig.world.vms().await;
    let built = gateway.log("POST /nova/v2.1/servers").iter().filter(|exchange| exchange.status == 202).count();
    eprintln!("{} simulated VMs and {built} servers in all", vms.len());
    eprintln!("The heap's median was {first} KiB in the third quarter, and then {last}");
    assert!(last <= first + first / 10);

    let made = |prefix| vms.iter().filter(|vm| vm.name.starts_with(prefix)).count();
    for (prefix, at_first) in [("gardeners", 3), ("clusters", 3), (VANISHING, 3), ("scaled-", 0), ("own", 1)] {
        assert!(made(prefix) > at_first, "the loop for {prefix} had no work");
    }
    assert!(built > REPLICAS as usize && made(IN_PLACE) == REPLICAS as usize);
    let events = json!(rig.world.list("Event").await).to_string();
    let log = rig.world.manager.as_ref().unwrap().log();
    let told: String = statuses.into_iter().chain([events, log]).collect();
    for work in ["DeprovisioningTerminating", "InPlaceUpdating"] {
        assert!(told.contains(work), "there was no {work}");
    }
    // The sweep must not have deleted anything, since that would hide a leaked VM.
    for mishap in ["OrphanDeleted", "panicked"] {
        assert_eq!(told.lines().find(|line| line.contains(mishap)), None);
    }
    let token = |create: &CreateRequest| String::from_utf8(create.user_data[7..].into()).unwrap();
    tokens.extend(rig.tap.script().creates.iter().map(token));
    let passwords = [PASSWORD, tenant.password.rsplit('#').next().unwrap()];
    for secret in tokens.iter().map(String::as_str).chain(passwords) {
        assert!(!told.contains(secret), "{secret} is in a log, an event or a status");
    }
}

fn name_of(resource: &Value) -> &str {
    resource["name"].as_str().unwrap()
}

impl Rig {
    async fn populate(&mut self) {
        self.world.create_all([servers("1.0.0"), example("control-plane"), infrastructure()]).await;
        for (api, name, surge, unavailable) in POOLS.into_iter().filter(|(_, name, ..)| *name != SERVERS) {
            self.world.api = api;
            let mut strategy = self.world.pool(0, surge, unavailable)["spec"]["strategy"].take();
            if name == IN_PLACE {
                strategy = json!({"type": "InPlaceUpdate", "inPlaceUpdate": strategy["rollingUpdate"]});
            } else {
                self.world.create(self.world.group(&format!("scaled-{name}"), "a", [0, 0, 2])).await;
            }
            let fixed = json!({"metadata": {"annotations": null}, "spec": {"strategy": strategy}});
            self.world.create(self.world.group(name, "a", [REPLICAS; 3]).with(fixed)).await;
        }
        let node = json!({"spec": {"taints": [{"key": VANISHING, "effect": "NoExecute"}]}});
        self.world
            .create(
                deployment(VANISHING, REPLICAS).with(json!({"spec": {"template": {"spec": {"nodeTemplate": node}}}})),
            )
            .await;
        self.world.api = Api::Provisioner;
        let budget =
            json!({"metadata": {"annotations": {"machinist/disruption-budget": DISRUPTION_BUDGET.to_string()}}});
        let spec = json!({"maxUnavailable": 2, "selector": {"matchLabels": {"app": "web"}}});
        let all = (POOLS.len() + 1) * REPLICAS as usize;
        until("the pools are up", async || {
            self.world.names("Node").await.len() >= all && self.unfinished_work(&APIS).await.is_empty()
        })
        .await;
        self.world
            .create_all([
                provisioner("own", json!({"consolidation": {"enabled": true}})).with(budget),
                workload("Deployment", "web", "1500m", json!({})),
                json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": spec}),
            ])
            .await;
    }

    /// Makes edits and storms for the `span`. Returns samples of the manager's heap in the second half, and the
    /// statuses and tokens that were seen.
    async fn run_storms(&mut self, span: Duration) -> (Vec<u64>, Seen) {
        let mut random = StdRng::seed_from_u64(seed());
        let started = Instant::now();
        let mut memory = Vec::new();
        let mut seen = Seen::default();
        while started.elapsed() < span {
            let storm = *Storm::ALL.choose(&mut random).unwrap();
            eprintln!("{:.0?}: {storm:?}, {} VMs so far", started.elapsed(), self.world.vms().await.len());
            self.make_random_edits(&mut random).await;
            // The last manager has to live long enough for a leak to show.
            if started.elapsed() < span * 2 / 5 && random.random_bool(0.7) {
                self.proxy.cut_after_writes_to(WRITES, random.random_range(1..15));
                let end = Instant::now() + Duration::from_secs(10);
                until("it is cut off, or has too little to do", async || self.proxy.is_down() || Instant::now() > end)
                    .await;
                self.start_manager(usize::MAX).await;
            }
            self.start_storm(storm, Duration::from_secs(30)).await;
            for seconds in [if storm == Storm::Lag { 40 } else { 15 }, 10] {
                let end = Instant::now() + Duration::from_secs(seconds);
                while Instant::now() < end {
                    self.check_budgets(&mut seen).await;
                    if started.elapsed() > span / 2 {
                        memory.push(self.resident_kib());
                    }
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
                self.end_storm();
            }
        }
        (memory, seen)
    }

    async fn make_random_edits(&mut self, random: &mut StdRng) {
        for &(api, name, ..) in POOLS.sample(random, 2) {
            self.world.api = api;
            let (class, image) = *[("a", "1.0.0"), ("b", "2.0.0")].choose(random).unwrap();
            match name {
                SERVERS => self.world.patch("Worker", "pools", servers(image)).await,
                _ => self.world.patch("MachineDeployment", name, json!({"spec": self.world.of_class(class)})).await,
            };
        }
        self.world.patch("Deployment", "web", json!({"spec": {"replicas": random.random_range(3..50)}})).await;
        let mut vanishing = self.world.vms().await;
        vanishing.retain(|vm| vm.name.starts_with(VANISHING) && !vm.deleted);
        if random.random_bool(0.3) && vanishing.len() == REPLICAS as usize {
            self.world.sim_vm("delete", &vanishing[0].name).await;
        }
        self.world.api = Api::Provisioner;
    }

    async fn check_budgets(&self, seen: &mut Seen) {
        let tokens = self.world.list_in("kube-system", "Secret").await;
        seen.tokens.extend(tokens.iter().map(|token| text_of(token, "token-secret")));
        let mut list = async |api, kind| {
            let objects = self.world.list_of(api, kind).await;
            seen.statuses.extend(objects.iter().map(|object| object["status"].to_string()));
            objects
        };
        for api in [Api::Gardener, Api::ClusterApi] {
            for kind in ["MachineDeployment", "MachineSet"] {
                list(api, kind).await;
            }
            let machines = list(api, "Machine").await;
            for (_, pool, surge, unavailable) in POOLS.into_iter().filter(|pool| pool.0 == api) {
                let own = || machines.iter().filter(|machine| name(machine).starts_with(pool));
                let is_up = |machine: &&Value| !is_deleted(machine) && says(&machine["status"], r#""phase":"Running""#);
                let all = own().count();
                let up = own().filter(is_up).count();
                let is_within = all <= (REPLICAS + surge) as usize && up >= (REPLICAS - unavailable) as usize;
                assert!(is_within, "{pool} has {all} machines, {up} running");
            }
        }
        for kind in ["Provisioner", "Worker", "Infrastructure", "ControlPlane"] {
            list(Api::Provisioner, kind).await;
        }
        let machines = list(Api::Provisioner, "Machine").await;
        let moving = machines.iter().filter(|machine| !machine["metadata"]["annotations"]["machinist/move"].is_null());
        assert!(moving.count() <= DISRUPTION_BUDGET, "{machines:?}");
    }

    /// Asserts that no pod that ran was deleted by the manager, or lost because its Node went without a drain.
    ///
    /// After a restart of the API server, the scheduler's cache may be stale and bind a pod to a Node that is gone.
    /// Such a pod never runs, and no drain could have seen it.
    fn check_evictions(&self) {
        let audit = std::fs::read_to_string(self.world.sandbox.path("audit.log")).unwrap();
        let of_pods = audit.lines().filter(|line| line.contains(r#""resource":"pods""#));
        let requests: Vec<Value> = of_pods.filter_map(|line| serde_json::from_str(line).ok()).collect();
        let is_forced = |request: &&Value| {
            request["verb"] == "delete"
                && (request["user"]["username"] == ACCOUNT || says(&request["userAgent"], "pod-garbage-collector"))
        };
        let is_kubelets_report = |request: &&Value| {
            request["user"]["username"] == "cloud" && request["objectRef"]["subresource"] == "status"
        };
        let pod = |request: &Value| request["objectRef"]["name"].to_string();
        let ran: HashSet<String> = requests.iter().filter(is_kubelets_report).map(pod).collect();
        assert!(!ran.is_empty(), "the audit log shows no pod that ran");
        for forced in requests.iter().filter(is_forced).map(pod) {
            let history = requests.iter().filter(|request| pod(request) == forced);
            let fields = ["requestReceivedTimestamp", "verb", "requestURI", "userAgent"];
            let history = history.map(|request| fields.map(|field| &request[field]).iter().join(" ")).join("\n");
            eprintln!("The pod {forced} went without an eviction:\n{history}");
            assert!(!ran.contains(&forced), "the pod {forced} had run");
        }
    }

    /// Deletes everything, and waits until no finalizer is left.
    async fn delete_everything(&mut self) {
        let extensions = ["Worker", "ControlPlane", "Infrastructure"];
        for kind in ["PodDisruptionBudget"].iter().chain(&extensions) {
            self.world.delete(kind, "").await;
        }
        for kind in extensions {
            until_none("OpenStack's objects are gone", async || self.world.names(kind).await).await;
        }
        let login = async || self.world.get("Secret", "cloudprovider").await["metadata"]["finalizers"].is_null();
        until("the credentials are free", login).await;
        self.clear(&APIS).await;
        self.world.delete("MachineClass", "").await;
        for kind in ["MachineClass", "Secret"] {
            until_none("no finalizer is left", async || with_finalizers(&self.world, kind).await).await;
        }
    }

    fn resident_kib(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.world.manager.as_ref().unwrap().id())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse().unwrap()
    }
}
