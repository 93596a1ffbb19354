//! Control planes that one test after another uses, since starting one costs more than most tests do.
//!
//! Between tests, etcd and the sandbox's folder are put back as they were, beneath the running API server.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use machinist::sandbox::{Purpose, Sandbox};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{etcd, programs, until};

const MOST_SPARES: usize = 4;
const MOST_TRIES: usize = 3;
/// The API server forgets these only some time after they are deleted.
const LINGERING: [&str; 3] = ["apiextensions.k8s.io", "validatingadmissionpolicies", "apiregistration.k8s.io"];
/// The API server keeps renewing it.
const OWN_LEASE: &str = "leases/kube-system/apiserver-";
/// The API server makes these some time after it is ready.
const LATE: [&str; 2] = ["namespaces/kube-node-lease", "services/specs/default/kubernetes"];

static SPARES: Mutex<VecDeque<Plane>> = Mutex::new(VecDeque::new());

thread_local! {
    static RETURNED: RefCell<Returned> = const { RefCell::new(Returned(VecDeque::new())) };
}

/// They become spares only when the test's thread ends, and with it every process and task that could still write.
struct Returned(VecDeque<Plane>);

impl Drop for Returned {
    fn drop(&mut self) {
        for plane in self.0.drain(..) {
            let oldest = shelve(&mut SPARES.lock(), plane);
            drop(oldest);
        }
    }
}

/// Returns the one that has to make room.
fn shelve(shelf: &mut VecDeque<Plane>, plane: Plane) -> Option<Plane> {
    shelf.push_back(plane);
    (shelf.len() > MOST_SPARES).then(|| shelf.pop_front())?
}

struct Plane {
    sandbox: Sandbox,
    crds: String,
    /// As no test had touched it.
    entries: BTreeMap<String, Value>,
    /// With the contents of those that tests rewrite.
    files: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

impl Plane {
    async fn start(crds: &str) -> Self {
        let sandbox = Sandbox::start(programs().await, Purpose::Test).await.unwrap();
        if !crds.is_empty() {
            sandbox.install_crds(crds).await.unwrap();
        }
        let mut entries = BTreeMap::new();
        until("the API server has made its own objects", async || {
            entries = etcd::entries(&sandbox).await;
            LATE.iter().all(|key| entries.contains_key(*key))
        })
        .await;
        let contents = |path: &PathBuf| (path.extension()? == "kubeconfig").then(|| std::fs::read(path).unwrap());
        let files = files(&sandbox).map(|path| (path.clone(), contents(&path))).collect();
        Self { sandbox, crds: crds.into(), entries, files }
    }

    /// What would put etcd back, by key.
    async fn repairs(&self) -> BTreeMap<String, Value> {
        let now = etcd::entries(&self.sandbox).await;
        let added = now.iter().filter(|(key, _)| !self.entries.contains_key(*key));
        let added = added.map(|(key, entry)| (key.clone(), json!({"request_delete_range": {"key": entry["key"]}})));
        let is_changed = |(key, was): &(&String, &Value)| now.get(*key).is_none_or(|is| is["value"] != was["value"]);
        let put = |was: &Value| json!({"request_put": {"key": was["key"], "value": was["value"]}});
        let changed = self.entries.iter().filter(is_changed).map(|(key, was)| (key.clone(), put(was)));
        added.chain(changed).filter(|(key, _)| !key.starts_with(OWN_LEASE)).collect()
    }

    /// `None` if it cannot be made as new.
    async fn reset(self) -> Option<Self> {
        let mut repairs = self.repairs().await;
        // The last request of a process that was killed may still be under way.
        for tries in 1.. {
            if tries > MOST_TRIES || repairs.keys().any(|key| LINGERING.iter().any(|prefix| key.starts_with(prefix))) {
                return None;
            }
            etcd::apply(&self.sandbox, &repairs.into_values().collect::<Vec<_>>()).await;
            // A consistent list returns once the API server's cache has caught up with etcd.
            let guards = "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,namespaces";
            self.sandbox.kubectl(&["get", guards, "--all-namespaces", "--output=name"], "").await.ok()?;
            repairs = self.repairs().await;
            if repairs.is_empty() {
                break;
            }
        }

        for path in files(&self.sandbox) {
            match self.files.get(&path) {
                Some(Some(contents)) => std::fs::write(path, contents).unwrap(),
                Some(None) => {}
                None if path.is_dir() => std::fs::remove_dir_all(path).unwrap(),
                None => std::fs::remove_file(path).unwrap(),
            }
        }
        self.sandbox.write("audit.log", "").unwrap();
        Some(self)
    }
}

fn files(sandbox: &Sandbox) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(sandbox.path("")).unwrap().map(|entry| entry.unwrap().path())
}

/// A sandbox that is as new, and is one test's alone until that ends.
pub struct Loan(Option<Plane>);

impl Loan {
    pub async fn with(crds: &str) -> Self {
        let take = || {
            let mut spares = SPARES.lock();
            let at = spares.iter().position(|plane| plane.crds == crds)?;
            spares.remove(at)
        };
        while let Some(spare) = take() {
            if let Some(plane) = spare.reset().await {
                return Self(Some(plane));
            }
        }
        Self(Some(Plane::start(crds).await))
    }
}

impl Deref for Loan {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0.as_ref().unwrap().sandbox
    }
}

impl DerefMut for Loan {
    fn deref_mut(&mut self) -> &mut Sandbox {
        &mut self.0.as_mut().unwrap().sandbox
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if let Some(mut plane) = self.0.take().filter(|_| !std::thread::panicking()) {
            plane.sandbox.stop_controllers();
            RETURNED.with_borrow_mut(|returned| shelve(&mut returned.0, plane));
        }
    }
}

#[tokio::test]
async fn a_reset_leaves_nothing_of_the_last_test() {
    let plane = Plane::start("").await;
    let kubectl = async |plane: &Plane, command: &str| {
        plane.sandbox.kubectl(&command.split(' ').collect::<Vec<_>>(), "").await.unwrap()
    };
    let look =
        "get namespaces,secrets,clusterroles --all-namespaces --output=jsonpath={.items[*].metadata['name','labels']}";
    let before = kubectl(&plane, look).await;
    for command in ["create secret generic left", "label namespace default left=yes", "delete clusterrole view"] {
        kubectl(&plane, command).await;
    }
    assert_ne!(kubectl(&plane, look).await, before);
    let file = plane.sandbox.write("left", "").unwrap();
    plane.sandbox.write_kubeconfig("manager", "left").unwrap();

    let plane = plane.reset().await.unwrap();
    assert_eq!(kubectl(&plane, look).await, before);
    let read = |file| std::fs::read_to_string(plane.sandbox.path(file)).unwrap();
    assert!(!file.exists() && !read("manager.kubeconfig").contains("\"left\""));
    assert!(read("audit.log").starts_with('{') && !read("audit.log").contains("\"left\""));

    plane.sandbox.install_crds(&super::cluster_api::open_crd("left.test", "Thing", &["v1"], json!({}))).await.unwrap();
    assert!(plane.reset().await.is_none());
}
