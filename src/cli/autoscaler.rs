//! The autoscaler's flags, by the Cluster Autoscaler's names and with its defaults.

use std::time::Duration;

use engine::autoscale::health::Tolerance;
use engine::autoscale::up::Totals;
use engine::autoscale::{BackoffPolicy, Expander, Rules, SimilarityRules, pods, up};
use itertools::Itertools;
use machinist::api::GoDuration;
use machinist::api::MAX_REPLICA_COUNT;
use machinist::api::autoscaler::{Sizes, fraction};
use machinist::cluster::Key;

use super::flags::{Switch, namespace, object_name, percentage};
use crate::fleet::pool::{AutoscalerSettings, ScaleDownSettings};

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaler")]
pub struct Autoscaling {
    /// A MachineDeployment to scale although it has no size annotations; may be repeated
    #[arg(long, value_name = "MIN:MAX:NAMESPACE.NAME", value_parser = named_group)]
    nodes: Vec<(Key, Sizes)>,
    /// Where in the target cluster the status is, and the priority expander's ConfigMap
    #[arg(long, value_name = "NS", default_value = "kube-system", value_parser = namespace)]
    status_namespace: String,
    /// The name of the status ConfigMap
    #[arg(long, value_name = "NAME", default_value = "cluster-autoscaler-status", value_parser = object_name)]
    status_config_map_name: String,
    /// Write the status, and the events about it
    #[arg(long, switch = true)]
    write_status_configmap: bool,
    /// Export the node_group_* metrics
    #[arg(long, switch = false)]
    emit_per_nodegroup_metrics: bool,
    /// The most Nodes in the cluster, or 0 for no limit
    #[arg(long, value_name = "COUNT", default_value = "0")]
    max_nodes_total: u32,
    /// The least and the most cores in the cluster
    #[arg(long, value_name = "MIN:MAX", default_value = "0:320000", value_parser = range)]
    cores_total: Sizes,
    /// The least and the most GiB of memory in the cluster
    #[arg(long, value_name = "MIN:MAX", default_value = "0:6400000", value_parser = range)]
    memory_total: Sizes,
    /// This many Nodes may be unready, whatever their share of the cluster
    #[arg(long, value_name = "COUNT", default_value = "3")]
    ok_total_unready_count: u32,
    /// If a larger share of the Nodes is unready, a group does not grow, and the cluster does not shrink
    #[arg(long, value_name = "PERCENT", default_value = "45", value_parser = percentage)]
    max_total_unready_percentage: u64,
    /// How long a new Node that is not ready counts as starting
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    max_node_startup_time: GoDuration,
    /// Pods of a lower priority than this cause no scale-up, and block no scale-down
    #[arg(long, value_name = "PRIORITY", default_value = "-10", allow_negative_numbers = true)]
    expendable_pods_priority_cutoff: i32,
    /// A taint that a Node has until it is ready; may be repeated
    #[arg(long, value_name = "KEY", alias = "ignore-taint")]
    startup_taint: Vec<String>,
    /// A taint that a new Node will not have; may be repeated
    #[arg(long, value_name = "KEY")]
    status_taint: Vec<String>,
    #[command(flatten)]
    up: ScaleUp,
    #[command(flatten)]
    down: ScaleDown,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaler: scaling up")]
struct ScaleUp {
    /// How a group is chosen: least-waste, most-pods, least-nodes, random, priority or price; each breaks the ties of
    /// the one before
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "least-waste", value_parser = expander)]
    expander: Vec<Expander>,
    /// Share an increase among groups that are alike
    #[arg(long, switch = false)]
    balance_similar_node_groups: bool,
    /// A label in which similar groups may differ; may be repeated
    #[arg(long, value_name = "KEY")]
    balancing_ignore_label: Vec<String>,
    /// Compare groups by this label alone; may be repeated
    #[arg(long, value_name = "KEY", conflicts_with = "balancing_ignore_label")]
    balancing_label: Vec<String>,
    /// By how much the memory capacity of similar groups may differ
    #[arg(long, value_name = "SHARE", default_value = "0.015", value_parser = fraction)]
    memory_difference_ratio: u64,
    /// By how much the allocatable resources of similar groups may differ
    #[arg(long, value_name = "SHARE", default_value = "0.05", value_parser = fraction)]
    max_allocatable_difference_ratio: u64,
    /// The most nodes that a group gains in one round
    #[arg(long, value_name = "COUNT", default_value = "1000", value_parser = clap::value_parser!(u32).range(1..))]
    max_nodes_per_scaleup: u32,
    /// How old a pending pod must be to cause a scale-up
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    new_pod_scale_up_delay: GoDuration,
    /// An increase whose Nodes have not registered after this long is taken back
    #[arg(long, value_name = "DURATION", default_value = "15m", value_parser = GoDuration::above_zero)]
    max_node_provision_time: Duration,
    /// How long a group is left alone after its first failure; it doubles with each
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    initial_node_group_backoff_duration: GoDuration,
    /// The longest that a group is left alone after a failure
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    max_node_group_backoff_duration: GoDuration,
    /// After this long a failure is forgotten
    #[arg(long, value_name = "DURATION", default_value = "3h")]
    node_group_backoff_reset_timeout: GoDuration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Autoscaler: scaling down")]
#[expect(clippy::struct_field_names, reason = "they name the flags")]
struct ScaleDown {
    /// Remove nodes that are unneeded
    #[arg(long, switch = true)]
    scale_down_enabled: bool,
    /// Also remove unneeded nodes that are unready
    #[arg(long, switch = true)]
    scale_down_unready_enabled: bool,
    /// A node stays if its pods ask for more than this share of its CPU or memory
    #[arg(long, value_name = "SHARE", default_value = "0.5", value_parser = fraction)]
    scale_down_utilization_threshold: u64,
    /// A node with GPUs stays if its pods ask for more than this share of them
    #[arg(long, value_name = "SHARE", default_value = "0.5", value_parser = fraction)]
    scale_down_gpu_utilization_threshold: u64,
    /// Leave DaemonSets' pods out of a node's utilization
    #[arg(long, switch = false)]
    ignore_daemonsets_utilization: bool,
    /// Leave static pods out of a node's utilization
    #[arg(long, switch = false)]
    ignore_mirror_pods_utilization: bool,
    /// How long a node must have been unneeded before it is removed
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    scale_down_unneeded_time: GoDuration,
    /// How long an unready node must have been unneeded before it is removed
    #[arg(long, value_name = "DURATION", default_value = "20m")]
    scale_down_unready_time: GoDuration,
    /// Nothing is removed for this long after an increase
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    scale_down_delay_after_add: GoDuration,
    /// Nothing is removed for this long after a removal
    #[arg(long, value_name = "DURATION", default_value = "0s")]
    scale_down_delay_after_delete: GoDuration,
    /// Nothing is removed for this long after a removal that failed
    #[arg(long, value_name = "DURATION", default_value = "3m")]
    scale_down_delay_after_failure: GoDuration,
    /// The --scale-down-delay-after-* delays hold up only the group that caused them
    #[arg(long, switch = false)]
    scale_down_delay_type_local: bool,
    /// A pod in kube-system without a PodDisruptionBudget keeps its node
    #[arg(long, switch = true)]
    skip_nodes_with_system_pods: bool,
    /// A pod in kube-system that is older than this no longer keeps its node
    #[arg(long, value_name = "DURATION", default_value = "1h")]
    blocking_system_pod_distruption_timeout: GoDuration,
    /// A pod with a hostPath, or an emptyDir on disk, keeps its node
    #[arg(long, switch = true)]
    skip_nodes_with_local_storage: bool,
    /// A pod whose controller is not one of Kubernetes' own keeps its node
    #[arg(long, switch = true)]
    skip_nodes_with_custom_controller_pods: bool,
    /// A pod whose ReplicaSet has fewer pods than this keeps its node
    #[arg(long, value_name = "COUNT", default_value = "0")]
    min_replica_count: u32,
    /// The most nodes that are being removed at once
    #[arg(long, value_name = "COUNT", default_value = "10")]
    max_scale_down_parallelism: u32,
    /// The most nodes with pods that are being drained at once
    #[arg(long, value_name = "COUNT", default_value = "1")]
    max_drain_parallelism: u32,
    /// How long a Node is tainted before it is looked at again and removed
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    node_delete_delay_after_taint: GoDuration,
    /// The longest that a Node's delay-deletion annotation holds up its removal
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    node_deletion_delay_timeout: GoDuration,
    /// The most Nodes that gain or lose the PreferNoSchedule taint in one round, or 0 for no such taint
    #[arg(long, value_name = "COUNT", default_value = "10")]
    max_bulk_soft_taint_count: usize,
}

fn range(text: &str) -> Result<Sizes, &'static str> {
    let bounds = text.split(':').map(|bound| bound.trim().parse().ok()).collect_tuple();
    match bounds {
        Some((Some(min), Some(max))) if min <= max => Ok(Sizes { min, max }),
        _ => Err("expected MIN:MAX, two whole numbers of which the second is not the smaller"),
    }
}

fn named_group(text: &str) -> Result<(Key, Sizes), String> {
    const EXPECTED: &str = "expected MIN:MAX:NAMESPACE.NAME, such as 1:10:default.workers";
    let (sizes, group) = text.rsplit_once(':').ok_or(EXPECTED)?;
    let (within, name) = group.trim().split_once('.').ok_or(EXPECTED)?;
    let sizes = range(sizes)?;
    if sizes.max > MAX_REPLICA_COUNT {
        return Err(format!("a group has at most {MAX_REPLICA_COUNT} nodes"));
    }
    Ok((Key::new(&namespace(within)?, &object_name(name)?), sizes))
}

fn expander(text: &str) -> Result<Expander, String> {
    let found = Expander::ALL.iter().find(|(name, _)| *name == text.trim()).map(|(_, expander)| *expander);
    found.ok_or_else(|| format!("there are {}", Expander::ALL.iter().map(|(name, _)| name).join(", ")))
}

impl Autoscaling {
    pub fn names_groups(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub fn settings(self) -> AutoscalerSettings {
        let Self { up, down, cores_total: cores, memory_total: memory, .. } = self;
        let totals = |nodes, cores: u32, gib: u32| Totals {
            nodes,
            cpu: i64::from(cores) * 1000,
            memory: i64::from(gib).saturating_mul(1000 << 30),
        };
        let max_nodes = if self.max_nodes_total == 0 { i64::MAX } else { self.max_nodes_total.into() };
        let similarity = SimilarityRules {
            memory: up.memory_difference_ratio,
            allocatable: up.max_allocatable_difference_ratio,
            ignored_labels: up.balancing_ignore_label,
            only_labels: up.balancing_label,
        };
        AutoscalerSettings {
            named: self.nodes,
            status: Key::new(&self.status_namespace, &self.status_config_map_name),
            writes_status: self.write_status_configmap,
            group_metrics: self.emit_per_nodegroup_metrics,
            rules: Rules {
                utilisation: down.scale_down_utilization_threshold,
                gpu_utilisation: down.scale_down_gpu_utilization_threshold,
                unneeded_time: down.scale_down_unneeded_time.get(),
                unready_time: down.scale_down_unready_time.get(),
                provision_time: up.max_node_provision_time,
                startup_time: self.max_node_startup_time.get(),
            },
            tolerance: Tolerance { count: self.ok_total_unready_count, share: self.max_total_unready_percentage },
            min_totals: totals(0, cores.min, memory.min),
            max_totals: totals(max_nodes, cores.max, memory.max),
            priority_cutoff: self.expendable_pods_priority_cutoff,
            startup_taints: self.startup_taint,
            status_taints: self.status_taint,
            up: up::Policy {
                expanders: up.expander,
                balance: up.balance_similar_node_groups.then_some(similarity),
                max_at_once: up.max_nodes_per_scaleup,
            },
            new_pod_delay: up.new_pod_scale_up_delay.get(),
            backoff: BackoffPolicy {
                initial: up.initial_node_group_backoff_duration.get(),
                max: up.max_node_group_backoff_duration.get(),
                reset_after: up.node_group_backoff_reset_timeout.get(),
            },
            down: down.settings(),
        }
    }
}

impl ScaleDown {
    fn settings(&self) -> ScaleDownSettings {
        ScaleDownSettings {
            enabled: self.scale_down_enabled,
            removes_unready: self.scale_down_unready_enabled,
            pods: pods::Policy {
                min_replicas: self.min_replica_count,
                custom_controllers_block: self.skip_nodes_with_custom_controller_pods,
                system_blocks: self
                    .skip_nodes_with_system_pods
                    .then(|| self.blocking_system_pod_distruption_timeout.get()),
                local_storage_blocks: self.skip_nodes_with_local_storage,
                ignores_daemons: self.ignore_daemonsets_utilization,
                ignores_mirrors: self.ignore_mirror_pods_utilization,
            },
            delay_after_add: self.scale_down_delay_after_add.get(),
            delay_after_delete: self.scale_down_delay_after_delete.get(),
            delay_after_failure: self.scale_down_delay_after_failure.get(),
            delays_are_local: self.scale_down_delay_type_local,
            max_removals: self.max_scale_down_parallelism,
            max_drains: self.max_drain_parallelism,
            delay_after_taint: self.node_delete_delay_after_taint.get(),
            max_deletion_delay: self.node_deletion_delay_timeout.get(),
            soft_taints_at_once: self.max_bulk_soft_taint_count,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::{awkward_text, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_named_group_has_two_sizes_in_order_and_a_name(min in 0..9u32, max in 0..9u32, text in awkward_text()) {
            let expected = (min <= max).then(|| (Key::new("ns", "a.b"), Sizes { min, max }));
            prop_assert_eq!(named_group(&format!("{min}:{max}:ns.a.b")).ok(), expected);
            for (key, _) in [format!("{text}:ns.a"), format!("1:2:{text}")].iter().flat_map(|text| named_group(text)) {
                prop_assert!([&*key.namespace, &*key.name].into_iter().all(machinist::api::labels::is_domain), "{key}");
            }
        }
    }
}
