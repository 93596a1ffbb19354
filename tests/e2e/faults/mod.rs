//! Each kind of work, with the manager killed after any of its writes, and with its views stale or broken.

mod rig;
mod scenario;
mod soak;

use std::time::Duration;

use machinist::api::crds::Api;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use self::rig::{Rig, Storm};
use self::scenario::Scenario;
use crate::harness::{seed, until};

impl Rig {
    /// Gives how many writes the first manager made. If it gets to the `cut` it is killed, and another goes on.
    async fn crash(&mut self, scenario: Scenario, cut: usize) -> usize {
        eprintln!("{scenario:?}, killed after write {cut}");
        let run = self.begin(scenario, cut).await;
        until("it is cut off, or done", async || self.proxy.is_down() || run.unfinished(self).await.is_empty()).await;
        let made = cut - self.proxy.call_off_cut();
        if made == cut {
            until("its last write is through", async || self.proxy.is_down()).await;
            self.start_manager(usize::MAX).await;
        }
        run.finish(self).await;
        made
    }

    /// The storm comes after so many `writes`.
    async fn weather(&mut self, scenario: Scenario, storm: Storm, writes: usize) {
        let failures = self.proxy.failures();
        loop {
            eprintln!("{scenario:?}, with {storm:?} after write {writes}");
            let mut run = self.begin(scenario, writes).await;
            until("it is cut off", async || self.proxy.is_down()).await;
            // Its watches would not outlast the API server.
            run.monitor.take_if(|_| storm == Storm::Restarts);
            self.unleash(storm, Duration::from_secs(30)).await;
            run.finish(self).await;
            // A short run may be lucky with every request.
            if storm != Storm::Errors || self.proxy.failures() > failures {
                return;
            }
        }
    }
}

/// For each scenario, one crash and one storm.
async fn sample(api: Api) {
    let (mut rig, mut random) = (Rig::start(api).await, StdRng::seed_from_u64(seed() * 4 + api as u64));
    let mut storms = Storm::ALL;
    storms.shuffle(&mut random);
    for (&scenario, storm) in Scenario::of(api).iter().zip(storms) {
        let mut cut = random.random_range(1..=scenario.writes());
        while rig.crash(scenario, cut).await < cut {
            cut = cut * 3 / 4;
        }
        rig.weather(scenario, storm, random.random_range(1..=scenario.writes() / 4)).await;
    }
}

async fn every_crash(api: Api) {
    let mut rig = Rig::start(api).await;
    for &scenario in Scenario::of(api) {
        let mut cut = 1;
        // The last run ends before its cut, and so is a clean one.
        while rig.crash(scenario, cut).await == cut {
            cut += 1;
        }
        eprintln!("{scenario:?} of {}: {} crashes", api.name(), cut - 1);
    }
}

async fn every_storm(api: Api) {
    let mut rig = Rig::start(api).await;
    for (&scenario, storm) in itertools::iproduct!(Scenario::of(api), Storm::ALL) {
        rig.weather(scenario, storm, if storm == Storm::Restarts { 5 } else { 1 }).await;
    }
}

macro_rules! for_each_api {
    ($module:ident, $test:ident $(, #[$attribute:meta])?) => {
        mod $module {
            for_each_api!(@ $test gardener Gardener $(#[$attribute])?);
            for_each_api!(@ $test cluster_api ClusterApi $(#[$attribute])?);
            for_each_api!(@ $test provisioner Provisioner $(#[$attribute])?);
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
