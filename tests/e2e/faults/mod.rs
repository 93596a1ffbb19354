//! Each kind of work, with the manager killed after any of its writes, and with its views stale or broken.

mod rig;
mod scenario;
mod soak;

use machinist::api::crds::Api;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use self::rig::{Rig, Storm};
use self::scenario::Scenario;
use crate::harness::seed;

/// Runs each scenario with one random crash and one random storm.
async fn sample(api: Api) {
    let mut rig = Rig::start(api).await;
    let mut random = StdRng::seed_from_u64(seed() * 5 + api as u64);
    let mut storms = Storm::ALL;
    storms.shuffle(&mut random);
    for (&scenario, storm) in Scenario::of(api).iter().zip(storms) {
        let mut cut = random.random_range(1..=scenario.writes());
        while rig.run_with_crash(scenario, cut).await < cut {
            cut = cut * 3 / 4;
        }
        rig.run_with_storm(scenario, storm, random.random_range(1..=scenario.writes() / 4)).await;
    }
}

/// Runs only the scenario that `MACHINIST_SCENARIO` names, if it is set.
async fn every_crash(api: Api) {
    let only = std::env::var("MACHINIST_SCENARIO").ok();
    let mut scenarios = Scenario::of(api).to_vec();
    scenarios.retain(|scenario| only.as_ref().is_none_or(|only| *only == format!("{scenario:?}")));
    assert!(!scenarios.is_empty(), "{} has no scenario {only:?}", api.name());
    let mut rig = Rig::start(api).await;
    for scenario in scenarios {
        let mut cut = 1;
        // The last run ends before its cut, so it has no crash.
        while rig.run_with_crash(scenario, cut).await == cut {
            cut += 1;
        }
        eprintln!("{scenario:?} of {}: {} crashes", api.name(), cut - 1);
    }
}

async fn every_storm(api: Api) {
    let mut rig = Rig::start(api).await;
    for (&scenario, storm) in itertools::iproduct!(Scenario::of(api), Storm::ALL) {
        rig.run_with_storm(scenario, storm, if storm == Storm::Restarts { 5 } else { 1 }).await;
    }
}

macro_rules! for_each_api {
    ($module:ident, $test:ident $(, #[$attribute:meta])?) => {
        mod $module {
            for_each_api!(@ $test gardener Gardener $(#[$attribute])?);
            for_each_api!(@ $test cluster_api ClusterApi $(#[$attribute])?);
            for_each_api!(@ $test provisioner Provisioner $(#[$attribute])?);
            for_each_api!(@ $test node_pool NodePool $(#[$attribute])?);
        }
    };
    (@ $test:ident $name:ident $api:ident $(#[$attribute:meta])?) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $name() {
            Box::pin(crate::faults::$test(machinist::api::crds::Api::$api)).await;
        }
    };
}

for_each_api!(a_sample, sample);

mod exhaustive {
    for_each_api!(crashes, every_crash, #[ignore = "takes half an hour"]);
    for_each_api!(storms, every_storm, #[ignore = "takes a quarter of an hour"]);

    #[tokio::test]
    #[ignore = "takes over 20 minutes, and needs the OpenStack rig"]
    async fn soak() {
        Box::pin(super::soak::run(std::time::Duration::from_mins(20))).await;
    }
}
