//! Every VM that the simulated cloud ever made, and the file that keeps them.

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

pub struct Fleet {
    inventory: Mutex<Inventory>,
    /// The VMs, by id, whose kubelets have something to do.
    pub kubelets: Arc<Reconciler>,
}

pub struct Inventory {
    /// Oldest first.
    vms: Vec<Arc<Vm>>,
    places: HashMap<String, usize>,
    marked: HashMap<Marks, Vec<usize>>,
    /// Held while a VM's kubelet is in the middle of a request.
    busy: Vec<Arc<AsyncMutex<()>>>,
    /// One line of JSON for each change of a VM.
    journal: Option<File>,
    kubelets: Arc<Reconciler>,
}

impl Fleet {
    pub fn open(state: Option<&Path>) -> Result<Self> {
        let kubelets = Arc::new(Reconciler::new("kubelet", Duration::ZERO));
        let (vms, places, marked, busy) = Default::default();
        let mut inventory = Inventory { vms, places, marked, busy, journal: None, kubelets: kubelets.clone() };
        if let Some(path) = state {
            inventory.replay(path).with_context(|| format!("cannot use the state file {}", path.display()))?;
        }
        Ok(Self { inventory: Mutex::new(inventory), kubelets })
    }

    pub fn lock(&self) -> MutexGuard<'_, Inventory> {
        self.inventory.lock()
    }
}

impl Inventory {
    pub fn get(&self, id: &str) -> Option<Arc<Vm>> {
        self.places.get(id).map(|&place| self.vms[place].clone())
    }

    pub fn busy(&self, id: &str) -> Option<Arc<AsyncMutex<()>>> {
        self.places.get(id).map(|&place| self.busy[place].clone())
    }

    /// Our own VMs, deleted ones too.
    pub fn history(&self) -> impl Iterator<Item = &Arc<Vm>> {
        self.vms.iter().filter(|vm| !vm.guest)
    }

    pub fn marked(&self, marks: &Marks) -> Vec<Arc<Vm>> {
        let vms = self.marked.get(marks).into_iter().flatten().map(|&place| self.vms[place].clone());
        vms.filter(|vm| vm.exists()).collect()
    }

    /// Adds a VM, or replaces the one with its id.
    pub fn put(&mut self, vm: Vm) -> Result<Arc<Vm>, Error> {
        if let Some(journal) = self.journal.as_mut().filter(|_| !vm.guest) {
            let line = format!("{}\n", serde_json::json!(vm));
            journal
                .write_all(line.as_bytes())
                .map_err(|error| ErrorKind::Passing.because(format!("cannot write the state file: {error}")))?;
        }
        let vm = Arc::new(vm);
        if let Some(&place) = self.places.get(vm.id()) {
            self.vms[place] = vm.clone();
        } else {
            self.places.insert(vm.id().to_owned(), self.vms.len());
            if let Some(marks) = &vm.marks {
                self.marked.entry(marks.clone()).or_default().push(self.vms.len());
            }
            self.vms.push(vm.clone());
            self.busy.push(Arc::default());
        }
        self.kubelets.trigger(&Key::global(vm.id()));
        Ok(vm)
    }

    pub fn change(&mut self, id: &str, change: impl FnOnce(&mut Vm)) -> Result<Arc<Vm>, Error> {
        let mut vm =
            Arc::unwrap_or_clone(self.get(id).ok_or_else(|| ErrorKind::NotFound.because("there is no such VM"))?);
        change(&mut vm);
        self.put(vm)
    }

    fn replay(&mut self, path: &Path) -> Result<()> {
        let mut journal = File::options().read(true).append(true).create(true).open(path)?;
        journal.try_lock().ok().context("another simulated cloud is using it")?;
        let mut text = Vec::new();
        journal.read_to_end(&mut text)?;
        let mut whole = 0;
        for (index, line) in text.split_inclusive(|&byte| byte == b'\n').enumerate() {
            match serde_json::from_slice(line) {
                Ok(vm) => drop(self.put(vm)?),
                Err(_) if line.trim_ascii().is_empty() => {}
                // A kill cut this write short, so no one was told of it.
                Err(error) if error.is_eof() && !line.ends_with(b"\n") => break,
                Err(error) => anyhow::bail!("line {} is not a VM: {error}", index + 1),
            }
            whole += line.len();
        }
        journal.set_len(whole as u64)?;
        if text[..whole].last().is_some_and(|&byte| byte != b'\n') {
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

    /// As the first release wrote it.
    const LINE: &str = r#"{"allocatable":{"cpu":"4"},"capacity":{"cpu":"4"},"capacityType":"on-demand","created":"2026-01-01T00:00:00Z","initializesAt":null,"instanceType":"m-4","ip":"198.18.0.1","joinsAt":null,"labels":{},"marks":{"apiGroup":"g","installation":"i","name":"a","namespace":"n"},"name":"a","power":"on","priceMicros":192000,"providerID":"sim:///1","registered":false,"taints":[],"zone":"zone-a"}"#;

    #[tokio::test]
    async fn the_state_survives_a_kill_in_mid_write() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{LINE}\n{}", &LINE[..50])).unwrap();
        Fleet::open(Some(file.path())).unwrap().lock().change("1", |vm| vm.power = Power::Stopped).unwrap();
        let fleet = Fleet::open(Some(file.path())).unwrap();
        assert_eq!(fleet.lock().history().map(|vm| vm.power).collect::<Vec<_>>(), [Power::Stopped]);
    }

    #[tokio::test]
    async fn another_file_is_refused_and_left_as_it_is() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "instanceTypes: []").unwrap();
        let error = Fleet::open(Some(file.path())).err().unwrap();
        assert!(format!("{error:#}").contains("line 1 is not a VM"), "{error:#}");
        assert_eq!(std::fs::read_to_string(&file).unwrap(), "instanceTypes: []");
    }
}
