//! A deployment as the autoscaler reads and resizes it.

use std::sync::Arc;

use machinist::api::crds::Api;
use machinist::cluster::{Cached, Error, Key, Stored};
use serde_json::Value;

use super::ownership::Parent;
use super::{Families, revisions};
use crate::controllers::autoscaler::{Deployment, Machine, Sketch, Wake};
use crate::controllers::{MachineKind, Occupancy, Reach, Target};

/// How often a write is made again that met only a newer status.
const TRIES: usize = 5;

impl<D: Parent, S: Parent, M: MachineKind> Families<D, S, M> {
    /// It has no sketch, and no machine is dismissed or has a fault but as `amend` says.
    pub fn for_autoscaler(
        &self,
        api: Api,
        stored: &Stored<D>,
        target: &Arc<Target>,
        amend: impl Fn(&Stored<M>, &mut Machine),
    ) -> Deployment {
        let sets = self.sets.find(&stored.children());
        let newest_set = sets.iter().max_by_key(|set| revisions::of(set)).map(|set| set.id.uid.clone());
        let reach = Reach::Up(target.clone());
        let read = |stored: Arc<Stored<M>>| {
            let record = M::record(&stored);
            let mut machine = Machine {
                key: stored.key().clone(),
                created: stored.created,
                node: target.nodes.of_vm(record.provider_id, record.node_name),
                occupancy: Occupancy::of(&stored, &reach, self.consent(&stored)),
                class: M::wishes(&stored).ok().map(|wishes| wishes.class).filter(|class| !class.name.is_empty()),
                outdated: stored.controller().map(|set| &*set.uid) != newest_set.as_deref(),
                going: stored.deleted,
                set_up: !record.progress.stage.needs_token(),
                held: record.held_for.is_some(),
                fault: None,
            };
            amend(&stored, &mut machine);
            machine
        };
        Deployment {
            machines: self.machines_of(&stored.children()).into_iter().map(read).collect(),
            api,
            id: stored.id.clone(),
            generation: stored.generation,
            reference: stored.reference(),
            annotations: stored.annotations.clone(),
            replicas: match &stored.spec {
                _ if stored.deleted => Err("it is being deleted".into()),
                Ok(spec) => D::replicas(spec).ok_or_else(|| "its replicas are yet to be filled in".into()),
                Err(invalid) => Err(invalid.to_string()),
            },
            newest_set,
            sketch: Sketch::default(),
        }
    }

    /// Fails if the deployment has been edited since it was `seen`, or one of the machines has gone anyway.
    pub async fn rescale(&self, seen: &Deployment, patch: Value, dismissed: &[&Key]) -> Result<(), Error> {
        let stale = |why| Error::conflict(&format!("scale MachineDeployment {}", seen.id.key), why);
        for machine in dismissed {
            if self.machines.refresh(machine).await?.is_none_or(|live| live.deleted) {
                return Err(stale("a machine has gone meanwhile"));
            }
        }
        for _ in 0..TRIES {
            let latest = self.deployments.get(&seen.id.key).filter(|latest| {
                (&latest.id.uid, latest.generation, &latest.annotations)
                    == (&seen.id.uid, seen.generation, &seen.annotations)
            });
            match self.deployments.patch(&*latest.ok_or_else(|| stale("it has changed"))?, patch.clone()).await {
                Err(error) if error.is_already_exists() => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(stale("it keeps changing"))
    }

    pub fn wake_autoscaler(&self, wake: Wake) {
        let for_machines = wake.clone();
        self.deployments.subscribe(move |change| change.affects(Stored::intent).then(&*wake).unwrap_or_default());
        self.machines.subscribe(move |_| for_machines());
    }
}
