//! Finds the driver that a class's `provider` names.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Driver;
use super::openstack::OpenStack;
use super::remote::{Address, Remote, Tls};
use crate::api::labels;
use crate::api::openstack::class::PROVIDER;
use crate::cluster::{Key, Subscribers};

pub struct Drivers {
    named: BTreeMap<String, Address>,
    tls: Option<Tls>,
    openstack: Arc<OpenStack>,
    cluster_api: OnceLock<Arc<dyn Driver>>,
    connected: Mutex<HashMap<Address, Arc<dyn Driver>>>,
    /// These are told of a machine whose VM a driver has seen change, so that it need not wait for its next poll.
    pub changes: Subscribers<Key>,
}

impl Drivers {
    /// Fails if one of the `named` drivers has an invalid name, or an address that can never be used, such as one that
    /// needs TLS when there is no `tls`.
    pub fn new(named: BTreeMap<String, Address>, tls: Option<Tls>, openstack: OpenStack) -> Result<Self, String> {
        let drivers = Self {
            named,
            tls,
            openstack: Arc::new(openstack),
            cluster_api: OnceLock::new(),
            connected: Mutex::default(),
            changes: Subscribers::default(),
        };
        for (name, address) in &drivers.named {
            check_name(name)
                .and_then(|()| drivers.connect(address))
                .map_err(|problem| format!("--driver {name}: {problem}"))?;
        }
        Ok(drivers)
    }

    pub fn openstack(&self) -> Arc<OpenStack> {
        self.openstack.clone()
    }

    /// Sets the driver that makes Cluster API's Machines. It comes later than the others, since it needs that API's
    /// caches.
    pub fn set_cluster_api(&self, driver: Arc<dyn Driver>) {
        self.cluster_api.get_or_init(|| driver);
    }

    pub fn cluster_api(&self) -> Result<Arc<dyn Driver>, &'static str> {
        let unserved =
            "spec.clusterAPI: Cluster API is not served; install its CRDs, and add cluster-api to --controllers";
        self.cluster_api.get().cloned().ok_or(unserved)
    }

    /// Returns the name and the driver for a `provider`, which is either `NAME` or `NAME//ADDRESS`.
    pub fn find<'a>(&self, provider: &'a str) -> Result<(&'a str, Arc<dyn Driver>), String> {
        let Some((name, address)) = provider.split_once("//") else {
            return match self.named.get(provider) {
                Some(address) => Ok((provider, self.connect(address)?)),
                None if provider == PROVIDER => Ok((provider, self.openstack())),
                None if provider.eq_ignore_ascii_case(PROVIDER) => {
                    Err(format!("the built-in driver is spelled {PROVIDER}"))
                }
                None => Err(format!(
                    "there is no driver named {provider:?}: start the manager with --driver {provider}=ADDRESS"
                )),
            };
        };
        check_name(name)?;
        let address: Address = address.parse()?;
        // A driver is sent secrets, so whoever writes a class may not choose where they go.
        if address.needs_tls() && self.named.get(name) != Some(&address) {
            return Err(format!(
                "a class may name only a loopback address or a Unix socket: \
                 start the manager with --driver {name}={address}"
            ));
        }
        Ok((name, self.connect(&address)?))
    }

    fn connect(&self, address: &Address) -> Result<Arc<dyn Driver>, String> {
        let mut connected = self.connected.lock();
        if !connected.contains_key(address) {
            connected.insert(address.clone(), Arc::new(Remote::new(address, self.tls.as_ref())?));
        }
        Ok(connected[address].clone())
    }
}

/// Checks that a driver's name is a valid label value, because the name becomes a label of the metrics.
fn check_name(name: &str) -> Result<(), String> {
    if name.is_empty() || !labels::is_value(name) {
        return Err(format!("{name:?} is no name for a driver: use letters, digits, '-', '_' and '.'"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn openstack() -> OpenStack {
        OpenStack::new(std::num::NonZeroU32::MIN)
    }

    #[tokio::test]
    async fn a_named_driver_wins_over_the_built_in_one() {
        let is_built_in =
            |named| !Drivers::new(named, None, openstack()).unwrap().find(PROVIDER).unwrap().1.public_keys().is_empty();
        assert!(is_built_in([].into()));
        assert!(!is_built_in([(PROVIDER.into(), "127.0.0.1:1".parse().unwrap())].into()));
    }

    #[tokio::test]
    async fn a_class_may_name_only_a_local_address() {
        let drivers = Drivers::new([("sim".into(), "127.0.0.1:1".parse().unwrap())].into(), None, openstack()).unwrap();
        for provider in ["sim", "a//127.0.0.9:1", "a//[::1]:1", "a//localhost:1", "a//unix:///run/a", "a///run/a"] {
            assert!(drivers.find(provider).is_ok(), "{provider}");
        }
        for provider in ["other", "sim//driver.invalid:1", "a//127.0.0.1.invalid:1", "a//https://127.0.0.1:1"] {
            assert!(drivers.find(provider).err().unwrap().contains("--driver"), "{provider}");
        }
    }

    #[tokio::test]
    async fn a_driver_on_another_host_needs_certificates() {
        let problem = Drivers::new([("far".into(), "driver.invalid:1".parse().unwrap())].into(), None, openstack())
            .err()
            .unwrap();
        assert!(problem.contains("--driver-ca"), "{problem}");
    }
}
