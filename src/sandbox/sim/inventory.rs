//! Every VM that the simulated cloud ever created, and the state file that stores them.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Mutex as AsyncMutex;

use super::vm::{Marks, Vm};
use crate::cloud::{Error, ErrorKind};
use crate::cluster::{Key, Reconciler};

/// The simulated cloud's VMs, shared by the driver, the console and the kubelets.
pub struct Inventory {
    store: Mutex<VmStore>,
    /// The reconciler of the simulated kubelets. Its keys are VM IDs.
    pub kubelets: Arc<Reconciler>,
}

pub struct VmStore {
    /// All VMs, oldest first.
    vms: Vec<Arc<Vm>>,
    index_by_id: HashMap<String, usize>,
    indexes_by_marks: HashMap<Marks, Vec<usize>>,
    /// A lock for each of the `vms`, held while that VM's kubelet is reconciling.
    kubelet_locks: Vec<Arc<AsyncMutex<()>>>,
    /// The state file, which gets one line of JSON for each change of a VM.
    journal: Option<File>,
    kubelets: Arc<Reconciler>,
}

impl Inventory {
    pub fn open(state: Option<&Path>) -> Result<Self> {
        let kubelets = Arc::new(Reconciler::new("kubelet", Duration::ZERO));
        let mut store = VmStore {
            vms: Vec::new(),
            index_by_id: HashMap::new(),
            indexes_by_marks: HashMap::new(),
            kubelet_locks: Vec::new(),
            journal: None,
            kubelets: kubelets.clone(),
        };
        if let Some(path) = state {
            store.replay(path).with_context(|| format!("cannot use the state file {}", path.display()))?;
        }
        Ok(Self { store: Mutex::new(store), kubelets })
    }

    pub fn lock(&self) -> MutexGuard<'_, VmStore> {
        self.store.lock()
    }
}

impl VmStore {
    pub fn get(&self, id: &str) -> Option<Arc<Vm>> {
        self.index_by_id.get(id).map(|&index| self.vms[index].clone())
    }

    pub fn kubelet_lock(&self, id: &str) -> Option<Arc<AsyncMutex<()>>> {
        self.index_by_id.get(id).map(|&index| self.kubelet_locks[index].clone())
    }

    /// Returns the simulated cloud's own VMs, including deleted ones, but no guests.
    pub fn history(&self) -> impl Iterator<Item = &Arc<Vm>> {
        self.vms.iter().filter(|vm| !vm.guest)
    }

    /// Returns the existing VMs that have these `marks`.
    pub fn with_marks(&self, marks: &Marks) -> Vec<Arc<Vm>> {
        let vms = self.indexes_by_marks.get(marks).into_iter().flatten().map(|&index| self.vms[index].clone());
        vms.filter(|vm| vm.exists()).collect()
    }

    /// Adds a VM, or replaces the VM that has the same ID.
    pub fn put(&mut self, vm: Vm) -> Result<Arc<Vm>, Error> {
        if !vm.guest
            && let Some(journal) = &mut self.journal
        {
            let line = format!("{}\n", serde_json::json!(vm));
            journal
                .write_all(line.as_bytes())
                .map_err(|error| ErrorKind::Transient.because(format!("cannot write the state file: {error}")))?;
        }
        let vm = Arc::new(vm);
        if let Some(&index) = self.index_by_id.get(vm.id()) {
            self.vms[index] = vm.clone();
        } else {
            self.index_by_id.insert(vm.id().to_owned(), self.vms.len());
            if let Some(marks) = &vm.marks {
                self.indexes_by_marks.entry(marks.clone()).or_default().push(self.vms.len());
            }
            self.vms.push(vm.clone());
            self.kubelet_locks.push(Arc::default());
        }
        self.kubelets.trigger(&Key::global(vm.id()));
        Ok(vm)
    }

    pub fn update(&mut self, id: &str, update: impl FnOnce(&mut Vm)) -> Result<Arc<Vm>, Error> {
        let mut vm =
            Arc::unwrap_or_clone(self.get(id).ok_or_else(|| ErrorKind::NotFound.because("there is no such VM"))?);
        update(&mut vm);
        self.put(vm)
    }

    /// Loads the VMs from the state file, and keeps the file open and locked for later changes.
    fn replay(&mut self, path: &Path) -> Result<()> {
        let mut journal = File::options().read(true).append(true).create(true).open(path)?;
        journal.try_lock().ok().context("another simulated cloud is using it")?;
        let mut text = Vec::new();
        journal.read_to_end(&mut text)?;
        let mut valid_length = 0;
        for (index, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
            match serde_json::from_slice(line) {
                Ok(vm) => drop(self.put(vm)?),
                Err(_) if line.trim_ascii().is_empty() => {}
                // The process was killed during this write, so no caller was told that it succeeded.
                Err(error) if error.is_eof() && !line.ends_with(b"\n") => break,
                Err(error) => anyhow::bail!("line {} is not a VM: {error}", index + 1),
            }
            valid_length += line.len();
        }
        journal.set_len(valid_length as u64)?;
        if text[..valid_length].last().is_some_and(|&byte| byte != b'\n') {
            journal.write_all(b"\n")?;
        }
        self.journal = Some(journal);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sandbox::sim::vm::Power;

    /// A line in the oldest format of the state file, which must stay readable.
    const LINE: &str = r#"{"allocatable":{"cpu":"4"},"capacity":{"cpu":"4"},"capacityType":"on-demand","created":"2026-01-01T00:00:00Z","initializesAt":null,"instanceType":"m-4","ip":"198.18.0.1","joinsAt":null,"labels":{},"marks":{"apiGroup":"g","installation":"i","name":"a","namespace":"n"},"name":"a","power":"on","priceMicros":192000,"providerID":"sim:///1","registered":false,"taints":[],"zone":"zone-a"}"#;

    #[tokio::test]
    async fn the_state_survives_a_kill_in_mid_write() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{LINE}\n{}", &LINE[..50])).unwrap();
        Inventory::open(Some(file.path())).unwrap().lock().update("1", |vm| vm.power = Power::Stopped).unwrap();
        let inventory = Inventory::open(Some(file.path())).unwrap();
        assert_eq!(inventory.lock().history().map(|vm| vm.power).collect::<Vec<_>>(), [Power::Stopped]);
    }

    #[tokio::test]
    async fn another_file_is_refused_and_left_as_it_is() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "instanceTypes: []").unwrap();
        let error = Inventory::open(Some(file.path())).err().unwrap();
        assert!(format!("{error:#}").contains("line 1 is not a VM"), "{error:#}");
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "instanceTypes: []");
    }
}
