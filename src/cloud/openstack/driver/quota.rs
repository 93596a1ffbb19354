//! The project's quotas that limit a class's servers, and how much of each a server takes.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use serde_json::Value;
use tracing::debug;

use super::resolve::Resolved;
use crate::cloud::openstack::Project;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::Flavor;
use crate::cloud::protocol::Quota;

/// Usage changes with every server, so a reply serves only the classes that ask at the same moment.
const USAGE_TTL: Duration = Duration::from_secs(2);

/// How much of a quota one server takes.
#[derive(Clone, Copy)]
enum Need {
    Cores,
    Memory,
    Fixed(u64),
}

pub struct Quotas(Vec<(Quota, Need)>);

/// Collects the limited quotas of one project.
struct Reader<'a> {
    project: &'a Project,
    found: Vec<(Quota, Need)>,
}

impl Quotas {
    pub const NONE: Self = Self(Vec::new());

    /// A service that does not tell its quotas is taken to have none. It still enforces them.
    pub async fn read(project: &Project, resolved: &Resolved) -> Self {
        let mut reader = Reader { project: &project.cached_for(USAGE_TTL), found: Vec::new() };
        reader.compute(resolved).await;
        reader.network(resolved).await;
        reader.block_storage(resolved).await;
        Self(reader.found)
    }

    pub fn use_by(&self, flavor: &Flavor) -> BTreeMap<String, u64> {
        let amount = |need| match need {
            Need::Cores => flavor.vcpus.into(),
            Need::Memory => flavor.ram.into(),
            Need::Fixed(amount) => amount,
        };
        self.0.iter().map(|(quota, need)| (quota.id.clone(), amount(*need))).collect()
    }

    pub fn into_list(self) -> Vec<Quota> {
        self.0.into_iter().map(|(quota, _)| quota).collect()
    }
}

impl Reader<'_> {
    async fn get(&self, service: Service, path: &[&str], query: &[(&str, &str)], key: &str) -> Value {
        let reply = self.project.read(service, path, query).await;
        reply
            .inspect_err(|failure| debug!("cannot read a quota: {failure}"))
            .map_or(Value::Null, |reply| reply[key].clone())
    }

    /// An unlimited quota has the `limit` -1, and is left out like one that a server does not need.
    fn add(&mut self, name: &str, unit: &str, need: Need, limit: &Value, used: &[&Value]) {
        let Some(limit) = limit.as_u64().filter(|_| !matches!(need, Need::Fixed(0))) else { return };
        let quota = Quota {
            id: format!("openstack/{}/{}/{name}", self.project.id, self.project.region),
            unit: unit.into(),
            limit,
            used: used.iter().filter_map(|amount| amount.as_u64()).fold(0, u64::saturating_add),
        };
        self.found.push((quota, need));
    }

    async fn compute(&mut self, resolved: &Resolved) {
        let limits = &self.get(Service::Nova, &["limits"], &[], "limits").await["absolute"];
        for (name, unit, need, limit, used) in [
            ("cores", "cores", Need::Cores, "maxTotalCores", "totalCoresUsed"),
            ("ram", "MiB of memory", Need::Memory, "maxTotalRAMSize", "totalRAMUsed"),
            ("instances", "instances", Need::Fixed(1), "maxTotalInstances", "totalInstancesUsed"),
        ] {
            self.add(name, unit, need, &limits[limit], &[&limits[used]]);
        }
        if let Some(group) = &resolved.server_group {
            let unit = format!("members in the server group {}", group.name);
            self.add(
                &group.id,
                &unit,
                Need::Fixed(1),
                &limits["maxServerGroupMembers"],
                &[&group.members.len().into()],
            );
        }
    }

    async fn network(&mut self, resolved: &Resolved) {
        let quotas = self.get(Service::Neutron, &["quotas", &self.project.id, "details"], &[], "quota").await;
        let floating_ips = resolved.ports.iter().filter(|port| port.floating_network.is_some()).count();
        for (name, unit, count) in
            [("port", "ports", resolved.ports.len()), ("floatingip", "floating IPs", floating_ips)]
        {
            let quota = &quotas[name];
            self.add(name, unit, Need::Fixed(count as u64), &quota["limit"], &[&quota["used"], &quota["reserved"]]);
        }
    }

    async fn block_storage(&mut self, resolved: &Resolved) {
        let own = resolved.volumes.iter();
        let mut volumes = own.map(|volume| (volume.type_name.as_deref(), volume.template.size_gib)).collect_vec();
        if resolved.template.root_volume_gib > 0
            && resolved.volumes.iter().all(|volume| volume.template.suffix.is_some())
        {
            volumes.push((None, resolved.template.root_volume_gib));
        }
        if volumes.is_empty() {
            return;
        }
        let quotas =
            self.get(Service::Cinder, &["os-quota-sets", &self.project.id], &[("usage", "true")], "quota_set").await;
        // Each volume counts against the project's totals, and against those of its type.
        for kind in [None].into_iter().chain(volumes.iter().map(|(kind, _)| *kind)).unique() {
            let sizes =
                volumes.iter().filter(|(own, _)| kind.is_none() || *own == kind).map(|(_, size)| u64::from(*size));
            let (suffix, of_type) =
                kind.map(|kind| (format!("_{kind}"), format!(" of type {kind}"))).unwrap_or_default();
            let needs =
                [("volumes", "volumes", sizes.clone().count() as u64), ("gigabytes", "GiB of volumes", sizes.sum())];
            for (stem, unit, amount) in needs {
                let name = format!("{stem}{suffix}");
                let quota = &quotas[&name];
                let used = [&quota["in_use"], &quota["reserved"]];
                self.add(&name, &format!("{unit}{of_type}"), Need::Fixed(amount), &quota["limit"], &used);
            }
        }
    }
}
