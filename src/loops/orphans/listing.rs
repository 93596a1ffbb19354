//! Asking every class's driver what it holds for this installation.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use engine::lifecycle::Trouble;
use machinist::api::labels;
use machinist::cloud::protocol::{ListResponse, Owner};
use machinist::cloud::{self, StoredClass};
use tracing::warn;

use super::orphan::Orphan;
use crate::fleet::{Fleet, ServedApi};

/// What the drivers have answered in this sweep, by the scope that several classes may share.
type Answers = HashMap<u64, Result<ListResponse, cloud::Error>>;

pub struct Listing {
    pub orphans: Vec<Orphan>,
    /// Some driver could not be asked.
    pub has_failed: bool,
}

/// An orphan that is `known` from before counts until it is known to be gone. Otherwise a short listing might make the
/// rest seem few enough to delete.
pub async fn list(fleet: &Fleet, known: &[Orphan]) -> Listing {
    let mut orphans = BTreeMap::<String, Orphan>::new();
    let mut has_failed = false;
    // The classes are asked in order, so that an orphan is reported on the same class each time.
    let mut answers = Answers::new();
    for stored in fleet.context.classes.all() {
        let class = stored.key();
        let listed = list_class(fleet, &stored, &mut answers).await;
        let listed = listed.inspect_err(|trouble| warn!("cannot look for orphans: {trouble}")).ok();
        let is_unanswered = listed.is_none();
        has_failed |= is_unanswered;
        for orphan in listed.into_iter().flatten().filter(|orphan| orphan.claims(fleet).is_orphan()) {
            // An orphan is best reported in its owner's namespace, since that is where someone would look.
            let is_at_home = *class.namespace == *orphan.owner.namespace;
            let is_better =
                |other: &Orphan| other.is_unlisted || (is_at_home && other.class.namespace != class.namespace);
            if orphans.get(&orphan.id()).is_none_or(is_better) {
                orphans.insert(orphan.id(), orphan);
            }
        }
        for orphan in known.iter().filter(|orphan| orphan.class == *class) {
            if !orphans.contains_key(&orphan.id()) && (is_unanswered || may_exist(fleet, orphan).await) {
                orphans.insert(orphan.id(), Orphan { is_unlisted: true, ..orphan.clone() });
            }
        }
    }
    Listing { orphans: orphans.into_values().collect(), has_failed }
}

/// Returns all that the class's driver holds for Machines that this manager serves, be it orphaned or not.
async fn list_class(fleet: &Fleet, stored: &StoredClass, answers: &mut Answers) -> Result<Vec<Orphan>, Trouble> {
    let context = &fleet.context;
    let class = stored.key();
    let driver = context.classes.driver(class).await?;
    let scope = driver.listing_scope();
    let answer = if let Some(known) = scope.and_then(|scope| answers.get(&scope)) {
        known.clone()
    } else {
        let answer = driver.list(&context.settings.installation).await;
        answers.extend(scope.map(|scope| (scope, answer.clone())));
        answer
    };
    let ListResponse { vms, leftovers, problems } = answer?;
    for problem in problems {
        context.events.warning(stored, "SweepIncomplete", &format!("Some leftovers cannot be looked for: {problem}"));
    }
    let new = |owner: Option<Owner>, what: String| {
        let owner = owner?;
        Some(Orphan {
            api: api_of(fleet, &owner)?.clone(),
            class: class.clone(),
            description: format!("{what} of the {} {}", owner.machine_kind(), owner.key()),
            owner,
            provider_id: None,
            node_name: None,
            is_unlisted: false,
        })
    };
    let vms = vms.into_iter().filter_map(|vm| {
        let orphan = new(vm.owner, format!("the VM {}", vm.provider_id))?;
        Some(Orphan {
            provider_id: Some(vm.provider_id),
            node_name: Some(vm.node_name).filter(|name| !name.is_empty()),
            ..orphan
        })
    });
    let leftovers = leftovers
        .into_iter()
        .filter_map(|leftover| new(leftover.owner, format!("the {} {}", leftover.kind, leftover.id)));
    Ok(vms.chain(leftovers).collect())
}

/// Asks for an orphan that a listing has left out. Only a VM can be asked for, and a failure counts as a yes.
async fn may_exist(fleet: &Fleet, orphan: &Orphan) -> bool {
    let found =
        async { Ok::<_, Trouble>(fleet.context.classes.driver(&orphan.class).await?.get(orphan.vm_ref()).await?) };
    orphan.provider_id.is_some()
        && found.await.map_or(true, |found| found.is_some_and(|(vm, _)| vm.owner.as_ref() == Some(&orphan.owner)))
}

/// Returns `None` for an owner that another manager serves, since we could not see its Machine.
fn api_of<'a>(fleet: &'a Fleet, owner: &Owner) -> Option<&'a Arc<ServedApi>> {
    let settings = &fleet.context.settings;
    let api = fleet.apis.iter().find(|api| {
        let resource = api.machines.resource();
        resource.group == owner.api_group && resource.kind == owner.machine_kind()
    })?;
    let is_in_served_namespace = if api.machine_kind.is_namespaced {
        settings.serves(&owner.namespace) && labels::is_domain(&owner.namespace)
    } else {
        owner.namespace.is_empty()
    };
    (owner.installation == settings.installation && labels::is_domain(&owner.name) && is_in_served_namespace)
        .then_some(api)
}
