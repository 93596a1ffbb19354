//! A pool of control planes that tests reuse, since starting a control plane takes longer than most tests do.
//!
//! Between tests, etcd and the sandbox's folder are restored while the API server keeps running.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use machinist::sandbox::{Purpose, Sandbox};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{etcd, programs, until};

const MAX_SPARES: usize = 4;
const MAX_RESET_ATTEMPTS: usize = 3;
/// The API server keeps acting on these kinds for some time after they are deleted, so a test that changes them leaves
/// a control plane that cannot be reused.
const SLOW_TO_FORGET: [&str; 3] = ["apiextensions.k8s.io", "validatingadmissionpolicies", "apiregistration.k8s.io"];
/// The API server keeps renewing its own Lease, so a reset leaves that Lease alone.
const OWN_LEASE: &str = "leases/kube-system/apiserver-";
/// The API server creates these objects only some time after it is ready.
const CREATED_LATE: [&str; 2] = ["namespaces/kube-node-lease", "services/specs/default/kubernetes"];

static SPARES: Mutex<VecDeque<ControlPlane>> = Mutex::new(VecDeque::new());

thread_local! {
    static RETURNED: RefCell<Returned> = const { RefCell::new(Returned(VecDeque::new())) };
}

/// The control planes that this thread's test has finished with. They become spares only when the thread ends, and with
/// it every process and task that could still write to them.
struct Returned(VecDeque<ControlPlane>);

impl Drop for Returned {
    fn drop(&mut self) {
        for plane in self.0.drain(..) {
            let oldest = push_spare(&mut SPARES.lock(), plane);
            drop(oldest);
        }
    }
}

/// Adds a control plane to the `spares`. Returns the oldest one if there are now too many.
fn push_spare(spares: &mut VecDeque<ControlPlane>, plane: ControlPlane) -> Option<ControlPlane> {
    spares.push_back(plane);
    if spares.len() > MAX_SPARES { spares.pop_front() } else { None }
}

struct ControlPlane {
    sandbox: Sandbox,
    crds: String,
    /// The entries of etcd before any test had touched it.
    entries: BTreeMap<String, Value>,
    /// The sandbox's files before any test had run, with the contents of the kubeconfigs, which tests rewrite.
    files: BTreeMap<PathBuf, Option<Vec<u8>>>,
}

impl ControlPlane {
    async fn start(crds: &str) -> Self {
        let sandbox = Sandbox::start(programs().await, Purpose::Test).await.unwrap();
        if !crds.is_empty() {
            sandbox.install_crds(crds).await.unwrap();
        }
        let mut entries = BTreeMap::new();
        until("the API server has made its own objects", async || {
            entries = etcd::entries(&sandbox).await;
            CREATED_LATE.iter().all(|key| entries.contains_key(*key))
        })
        .await;
        let contents = |path: &PathBuf| (path.extension()? == "kubeconfig").then(|| std::fs::read(path).unwrap());
        let files = files(&sandbox).map(|path| (path.clone(), contents(&path))).collect();
        Self { sandbox, crds: crds.into(), entries, files }
    }

    /// Returns the operations that would restore etcd, by key.
    async fn reset_operations(&self) -> BTreeMap<String, Value> {
        let now = etcd::entries(&self.sandbox).await;
        let added = now.iter().filter(|(key, _)| !self.entries.contains_key(*key));
        let added = added.map(|(key, entry)| (key.clone(), json!({"request_delete_range": {"key": entry["key"]}})));
        let is_changed = |(key, was): &(&String, &Value)| now.get(*key).is_none_or(|is| is["value"] != was["value"]);
        let put = |was: &Value| json!({"request_put": {"key": was["key"], "value": was["value"]}});
        let changed = self.entries.iter().filter(is_changed).map(|(key, was)| (key.clone(), put(was)));
        added.chain(changed).filter(|(key, _)| !key.starts_with(OWN_LEASE)).collect()
    }

    /// Restores etcd and the files. Returns `None` if the control plane cannot be made as good as new.
    async fn reset(self) -> Option<Self> {
        let mut reset_operations = self.reset_operations().await;
        // The last request of a process that was killed may still be under way.
        for tries in 1.. {
            if tries > MAX_RESET_ATTEMPTS
                || reset_operations.keys().any(|key| SLOW_TO_FORGET.iter().any(|prefix| key.starts_with(prefix)))
            {
                return None;
            }
            etcd::apply(&self.sandbox, &reset_operations.into_values().collect::<Vec<_>>()).await;
            // A consistent list returns once the API server's cache has caught up with etcd.
            let guards = "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,namespaces";
            self.sandbox.kubectl(&["get", guards, "--all-namespaces", "--output=name"], "").await.ok()?;
            reset_operations = self.reset_operations().await;
            if reset_operations.is_empty() {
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

/// A sandbox that is as good as new. One test has it alone, and it returns to the pool when that test ends.
pub struct PooledSandbox(Option<ControlPlane>);

impl PooledSandbox {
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
        Self(Some(ControlPlane::start(crds).await))
    }
}

impl Deref for PooledSandbox {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.0.as_ref().unwrap().sandbox
    }
}

impl DerefMut for PooledSandbox {
    fn deref_mut(&mut self) -> &mut Sandbox {
        &mut self.0.as_mut().unwrap().sandbox
    }
}

impl Drop for PooledSandbox {
    fn drop(&mut self) {
        if let Some(mut plane) = self.0.take()
            && !std::thread::panicking()
        {
            plane.sandbox.stop_controllers();
            RETURNED.with_borrow_mut(|returned| push_spare(&mut returned.0, plane));
        }
    }
}

#[tokio::test]
async fn a_reset_leaves_nothing_of_the_last_test() {
    let plane = ControlPlane::start("").await;
    let kubectl = async |plane: &ControlPlane, command: &str| {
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
