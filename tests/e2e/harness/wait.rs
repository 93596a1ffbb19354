//! Waits until a world's objects, events or metrics reach a state, or until its manager has caught up.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::autoscaler::{STATUS, group_status, matches_pattern, read_status};
use super::objects::{self, condition, name, says};
use super::provisioner::{label, pending};
use super::rest::Event;
use super::{World, cluster_api, http_get, until, until_some};

impl World {
    /// Waits until the manager's metrics contain the `line`, and returns all metrics.
    pub async fn until_metric(&self, line: &str) -> String {
        let scrape = async || Some(http_get(&self.endpoint, "/metrics").await?.1).filter(|text| text.contains(line));
        until_some(&format!("the metrics have {line}"), scrape).await
    }

    /// Returns once no loop of the manager has a reconcile that is due or running.
    pub async fn until_idle(&self) {
        until("every work queue is empty", async || {
            let Some((_, metrics)) = http_get(&self.endpoint, "/metrics").await else { return false };
            let depths: Vec<&str> = metrics.lines().filter(|line| line.starts_with("machinist_queue_depth{")).collect();
            !depths.is_empty() && depths.iter().all(|line| line.ends_with(" 0"))
        })
        .await;
    }

    /// Returns once every loop has acted on all that happened before. Call it before asserting that nothing happened.
    pub async fn let_the_manager_work(&self) {
        self.run_canary().await;
        // The canary passes through only the machine loop's queue. The other loops have been woken meanwhile.
        self.until_idle().await;
    }

    /// Waits until the object satisfies `holds`, and returns it. An object that does not exist is null.
    pub async fn until_object(&self, kind: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        /// Prints the last state of the object if the wait fails.
        struct Last(Value);
        impl Drop for Last {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    self.0["metadata"]["managedFields"].take();
                    eprintln!("last seen: {}", self.0);
                }
            }
        }
        let mut last = Last(Value::Null);
        until(&format!("{kind} {name} is as expected"), async || {
            last.0 = self.get(kind, name).await;
            holds(&last.0)
        })
        .await;
        last.0.take()
    }

    pub async fn until_gone(&self, kind: &str, name: &str) {
        self.until_object(kind, name, Value::is_null).await;
    }

    pub async fn until_phase(&self, machine: &str, phase: &str) -> Value {
        self.until_object("Machine", machine, |machine| {
            machine["status"]["currentStatus"]["phase"] == phase || machine["status"]["phase"] == phase
        })
        .await
    }

    /// Waits until the object's condition of the type `which` contains the `words`.
    pub async fn until_condition(&self, kind: &str, name: &str, which: &str, words: &str) -> Value {
        self.until_object(kind, name, |object| says(&condition(object, which), words)).await
    }

    /// Waits until the Machine's `status.lastOperation` contains the `words`.
    pub async fn until_last_operation(&self, machine: &str, words: &str) -> Value {
        self.until_object("Machine", machine, |machine| machine["status"]["lastOperation"].to_string().contains(words))
            .await
    }

    /// Waits until the status of the deployment `pool` is about its current spec, and satisfies `holds`.
    pub async fn until_pool(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let current = |pool: &Value| pool["status"]["observedGeneration"] == pool["metadata"]["generation"];
        self.until_object("MachineDeployment", "pool", |pool| current(pool) && holds(pool)).await
    }

    /// Waits until the deployment `pool` has finished its rollout, and all of its replicas are available.
    pub async fn until_rolled_out(&self) -> Value {
        self.until_pool(|pool| {
            let updated =
                if pool["status"]["upToDateReplicas"].is_null() { "updatedReplicas" } else { "upToDateReplicas" };
            let counts =
                ["replicas", updated, "availableReplicas"].map(|count| pool["status"][count].as_u64().unwrap_or(0));
            condition(pool, "Progressing")["reason"] == "NewMachineSetAvailable"
                && counts == [pool["spec"]["replicas"].as_u64().unwrap_or(0); 3]
        })
        .await
    }

    /// Waits until the autoscaler's status satisfies `holds`, and returns it.
    pub async fn until_status(&self, holds: impl Fn(&Value) -> bool) -> Value {
        read_status(&self.until_object("ConfigMap", STATUS, |map| holds(&read_status(map))).await)
    }

    /// Waits until the node group's status matches the `pattern`, and returns the autoscaler's whole status.
    pub async fn until_group(&self, deployment: &str, pattern: Value) -> Value {
        self.until_status(|status| matches_pattern(group_status(status, deployment), &pattern)).await
    }

    pub async fn until_replicas(&self, deployment: &str, replicas: u32) {
        self.until_object("MachineDeployment", deployment, |stored| stored["spec"]["replicas"] == replicas).await;
    }

    /// Waits until the object has an Event with this `reason`, whose message contains the `words`.
    pub async fn until_event(&self, object: &str, reason: &str, words: &str) {
        self.until_event_about_one_of(&[object], reason, words).await;
    }

    /// Waits for an Event about any of the `objects`, for cases in which the manager chooses which object gets it.
    pub async fn until_event_about_one_of(&self, objects: &[impl AsRef<str>], reason: &str, words: &str) {
        let objects: Vec<&str> = objects.iter().map(AsRef::as_ref).collect();
        let is_it = |event: &Event| objects.contains(&&*event.involved_object.name) && event.message.contains(words);
        until_some(&format!("one of {objects:?} has an event {reason} that says {words:?}"), async || {
            self.events_with_reason(reason).await.into_iter().find(is_it)
        })
        .await;
    }

    /// Waits for a Warning about the object whose reason or message contains the `words`, and returns both as one text.
    pub async fn until_warning(&self, object: &str, words: &str) -> String {
        until_some(&format!("a warning about {object} says {words:?}"), async || {
            let warnings = self.events_about(object).await.into_iter().filter(|event| event.severity == "Warning");
            warnings.map(|event| format!("{:?} {:?}", event.reason, event.message)).find(|text| text.contains(words))
        })
        .await
    }

    /// Waits until the pod is bound, and returns its Node.
    pub async fn until_placed(&self, pod: &str) -> Value {
        let pod = self.until_object("Pod", pod, |pod| pod["spec"]["nodeName"].is_string()).await;
        self.get("Node", pod["spec"]["nodeName"].as_str().unwrap()).await
    }

    pub async fn until_all_run(&self, app: &str, count: usize) {
        until(&format!("{count} pods of {app} run"), async || {
            let runs = |pod: &&Value| {
                label(pod, "app") == app
                    && pod["status"]["phase"] == "Running"
                    && pod["metadata"]["deletionTimestamp"].is_null()
            };
            self.list("Pod").await.iter().filter(runs).count() == count
        })
        .await;
    }

    /// Returns once the planner has made a plan that saw everything that happened before this call.
    pub async fn let_the_planner_work(&self) {
        let name = format!("canary-{}", rand::random::<u32>());
        self.create(pending(&name, "9999", json!({}))).await;
        self.until_warning(&name, "No machine is launched").await;
        self.delete("Pod", &name).await;
    }

    /// Waits until the last operation is about the current spec, is in this `state`, and contains the `words`.
    pub async fn until_operation(&self, kind: &str, name: &str, state: &str, words: &str) -> Value {
        self.until_object(kind, name, |object| {
            let status = &object["status"];
            let operation = &object["status"]["lastOperation"];
            status["observedGeneration"] == object["metadata"]["generation"]
                && object["metadata"]["annotations"]["gardener.cloud/operation"].is_null()
                && operation["state"] == state
                && operation["description"].as_str().unwrap().contains(words)
        })
        .await
    }

    pub async fn until_succeeded(&self, kind: &str, name: &str) -> Value {
        self.until_operation(kind, name, "Succeeded", "").await
    }

    /// Waits for an error with the `words`, and checks its code.
    pub async fn until_error(&self, kind: &str, name: &str, words: &str, code: &str) {
        let object = self.until_operation(kind, name, "Error", words).await;
        assert_eq!(object["status"]["lastError"]["codes"], json!([code]), "{}", object["status"]);
    }

    /// Creates a Machine, waits until it is Running, deletes it, and waits until it is gone.
    pub async fn run_canary(&self) {
        let name = format!("canary-{}", rand::random::<u32>());
        let machine = if self.api == Api::ClusterApi { cluster_api::machine } else { objects::machine };
        self.create(machine(&name, "a")).await;
        self.until_phase(&name, "Running").await;
        self.delete("Machine", &name).await;
        self.until_gone("Machine", &name).await;
    }

    /// Returns how many reconciles the `controller` has finished.
    pub async fn reconciles(&self, controller: &str) -> u64 {
        let series = format!(r#"machinist_reconciles_total{{controller="{controller}"}} "#);
        let metrics = self.until_metric(&series).await;
        metrics.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap()
    }

    /// Returns once the sweep has listed the VMs often enough to delete one that it took for an orphan.
    pub async fn until_swept(&self) {
        let before = self.reconciles("sweep").await;
        until("the sweep has run thrice", async || self.reconciles("sweep").await >= before + 3).await;
    }

    pub async fn first_machine_of(&self, provisioner: &str) -> String {
        until_some(&format!("{provisioner} has a Machine"), async || {
            self.machines_of(provisioner).await.first().map(name)
        })
        .await
    }

    /// Asks for a reconciliation as Gardener does, and waits until it has succeeded.
    pub async fn reconcile(&self, kind: &str, name: &str) -> Value {
        self.patch(kind, name, json!({"metadata": {"annotations": {"gardener.cloud/operation": "reconcile"}}})).await;
        self.until_succeeded(kind, name).await
    }
}
