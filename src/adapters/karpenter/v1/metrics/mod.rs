//! The metrics that Karpenter's own dashboards read, under their names. They are absent while no NodePool or NodeClaim
//! is ours.

mod counters;
mod gauges;
mod summary;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use self::counters::Counters;
use super::NodePools;

/// Every value is a name or a label of Kubernetes, or a word of ours, and so needs no escaping.
type Labels = Vec<(&'static str, String)>;

fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// Writes one gauge. A large cluster has so many samples that they are not collected first.
fn gauge(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    samples: &mut dyn Iterator<Item = (Labels, f64)>,
) -> fmt::Result {
    let name = format!("karpenter_{name}");
    let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
    for (labels, value) in samples {
        if labels.is_empty() {
            family.encode_gauge(&value)?;
        } else {
            family.encode_family(&labels)?.encode_gauge(&value)?;
        }
    }
    Ok(())
}

fn counter(encoder: &mut DescriptorEncoder, name: &str, help: &str, samples: &BTreeMap<Labels, u64>) -> fmt::Result {
    let name = format!("karpenter_{name}");
    let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Counter)?;
    for (labels, count) in samples {
        family.encode_family(labels)?.encode_counter::<Labels, _, u64>(count, None)?;
    }
    Ok(())
}

pub struct Exporter {
    api: Arc<NodePools>,
    counters: Arc<Mutex<Counters>>,
}

impl Exporter {
    pub fn start(api: &Arc<NodePools>) -> Self {
        Self { api: api.clone(), counters: Counters::watch(api) }
    }
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let state = gauges::State::observe(&self.api);
        if state.is_empty() {
            return Ok(());
        }
        self.counters.lock().encode(&mut encoder, Timestamp::now())?;
        state.encode(&mut encoder)
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}
