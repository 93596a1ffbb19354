//! The list of the loops, and running them for as long as the manager leads.

use std::sync::Arc;
use std::time::Duration;

use machinist::cluster::metrics::METRICS;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::gauges::FleetCollector;
use crate::fleet::Fleet;
use crate::loops::Loop;
use crate::loops::adoption::AdoptionLoop;
use crate::loops::classes::{CatalogueLoop, FinalizerLoop, NodeClassLoop, PublishLoop, TemplateLoop};
use crate::loops::clusters::ClusterLoop;
use crate::loops::daemon_room::DaemonRoomLoop;
use crate::loops::extensions::Extensions;
use crate::loops::health::HealthLoop;
use crate::loops::interruptions::InterruptionLoop;
use crate::loops::machine::MachineLoop;
use crate::loops::orphans::OrphanLoop;
use crate::loops::other_controller::OtherControllerLoop;
use crate::loops::pacing::PacingLoop;
use crate::loops::pool_status::{BufferStatusLoop, NodeGroupStatusLoop, OverlayStatusLoop, ProvisionerStatusLoop};
use crate::loops::rollout::RolloutLoop;
use crate::loops::scale_down::groups::GroupScaleDown;
use crate::loops::scale_down::provisioners::Disruption;
use crate::loops::scale_up::ScaleUpLoop;

/// How long reconciles get to finish after a stop. Cutting one short is safe, and a standby is waiting.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(1);

pub async fn lead(fleet: &Arc<Fleet>, extensions: Option<Arc<Extensions>>, stop: &CancellationToken) {
    info!("leading");
    let (mut loops, collector) = loops(fleet);
    if let Some(extensions) = extensions {
        loops.push(extensions);
    }
    METRICS.leader.set(1);
    METRICS.collect(collector);
    for each in &loops {
        each.clone().watch();
    }
    for api in &fleet.apis {
        api.adapter.clone().watch_references(&api.affected);
    }

    // Dropping the set aborts the loops, which is what has to happen when the Lease is lost.
    let running: JoinSet<()> = loops.into_iter().map(|each| each.run(stop.clone())).collect();
    let work = async {
        running.join_all().await;
        fleet.context.events.flush().await;
        if let Some(scheduling) = &fleet.scheduling {
            scheduling.events.flush().await;
        }
    };
    let grace = async {
        stop.cancelled().await;
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        () = work => {}
        () = grace => warn!("some passes were cut short"),
    }
}

/// Returns every loop that the `fleet` has work for, and what reports on them in the metrics.
fn loops(fleet: &Arc<Fleet>) -> (Vec<Arc<dyn Loop>>, FleetCollector) {
    let context = &fleet.context;
    let mut loops: Vec<Arc<dyn Loop>> = Vec::new();
    let mut collector = FleetCollector::default();
    if let Some(scheduling) = &fleet.scheduling {
        // This loop comes first, so that it hears every request for a catalogue that another makes as it subscribes.
        loops.push(CatalogueLoop::new(fleet));
        let scale_up = ScaleUpLoop::new(fleet, scheduling);
        collector.scale_up = Some(scale_up.clone());
        loops.push(scale_up);
        collector.scheduling = Some(scheduling.clone());
        loops.push(BufferStatusLoop::new(scheduling));
        loops.push(DaemonRoomLoop::new(fleet, scheduling));
        if fleet.has_provisioners() {
            loops.push(Disruption::new(fleet, scheduling));
        }
        if fleet.provisioner_apis().count() > 1 {
            loops.push(AdoptionLoop::new(fleet));
        }
    }
    if let Some(autoscaler) = &fleet.autoscaler {
        loops.push(GroupScaleDown::new(fleet, autoscaler));
        loops.push(NodeGroupStatusLoop::new(fleet, autoscaler));
    }
    for api in &fleet.apis {
        let machines = MachineLoop::new(api);
        collector.machine_loops.push(machines.clone());
        loops.push(machines);
        if let Some(deployments) = &api.deployments {
            loops.push(RolloutLoop::new(api, deployments));
        }
        if let Some(checks) = &api.health_checks {
            loops.push(HealthLoop::new(api, checks));
        }
        if let Some(clusters) = &api.clusters {
            loops.push(ClusterLoop::new(api, clusters));
        }
        if let Some(provisioners) = &api.provisioners {
            loops.push(ProvisionerStatusLoop::new(api, provisioners));
        }
        if let Some(classes) = &api.node_classes {
            loops.push(NodeClassLoop::new(api, classes));
        }
        if let Some(overlays) = &api.overlays {
            loops.push(OverlayStatusLoop::new(api, overlays));
        }
        if let Some(templates) = &api.templates {
            loops.push(TemplateLoop::new(context, templates));
        }
        if let Some(rival) = api.machine_kind.rival_controller {
            loops.push(OtherControllerLoop::new(api, rival));
        }
    }
    if !fleet.apis.is_empty() {
        loops.push(PacingLoop::new(fleet));
        loops.push(FinalizerLoop::new(fleet));
        loops.push(PublishLoop::new(context));
        loops.push(InterruptionLoop::new(fleet));
        if !context.settings.orphans.period.is_zero() {
            loops.push(OrphanLoop::new(fleet));
        }
    }
    (loops, collector)
}
