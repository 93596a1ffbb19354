//! What a static pool launches in place of a machine that goes, whether or not its pods have room elsewhere.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;

use engine::schedule::{Launch, Pod, Resources};
use machinist::api::names::TOO_SMALL_FOR;
use machinist::api::state;
use machinist::cluster::kinds;

use crate::fleet::FleetMachine;
use crate::fleet::pool::{Provisioners, ReadyProvisioner, static_launcher};
use crate::fleet::snapshot::Scheduling;

/// Everything is worked out on demand, since most decisions concern no static pool.
pub struct StaticReplacements<'a> {
    scheduling: &'a Scheduling,
    provisioners: &'a Provisioners,
    daemons: OnceCell<Vec<Pod>>,
    /// The launch for each pool's index and zone.
    known: RefCell<HashMap<(usize, String), Option<Launch>>>,
}

impl<'a> StaticReplacements<'a> {
    pub fn new(scheduling: &'a Scheduling, provisioners: &'a Provisioners) -> Self {
        Self { scheduling, provisioners, daemons: OnceCell::new(), known: RefCell::default() }
    }

    /// Returns `None` if the machine's pool is not static, or can launch nothing now.
    pub fn of(&self, machine: &FleetMachine) -> Option<Launch> {
        let key = machine.provisioned()?.provisioner()?;
        let is_its = |ready: &ReadyProvisioner| {
            ready.spec.replicas.is_some() && ready.api.api == machine.api.api && *ready.provisioner.key() == key
        };
        let pool = self.provisioners.ready.iter().position(is_its)?;
        let state::Launch { zone, price_micros, .. } = machine.state().launch.as_deref()?;
        let choose = |requests: Option<&Resources>| {
            let daemons = self.daemons.get_or_init(|| self.scheduling.daemon_templates());
            let mut launcher = static_launcher(&self.provisioners.ready[pool], daemons);
            if let Some(requests) = requests {
                launcher = launcher.with_room_for(requests);
            }
            launcher.replacement(zone).map(|launch| Launch { pool, ..launch.clone() })
        };
        let for_its_pods =
            || choose(Some(&self.scheduling.target.requests_on(&*machine.node()?, kinds::Pod::is_workload)));
        // Another machine of the same size would be too small again.
        if machine.annotation(TOO_SMALL_FOR).is_some() {
            return for_its_pods();
        }
        let cheapest = self.known.borrow_mut().entry((pool, zone.clone())).or_insert_with(|| choose(None)).clone()?;
        // The machine may have been made larger than the others for its pods' sake.
        let is_smaller = cheapest.price < *price_micros;
        is_smaller.then(for_its_pods).flatten().or(Some(cheapest))
    }
}
