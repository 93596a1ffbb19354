//! Karpenter's `Balanced` policy: a consolidation must save at least half as large a share of its pool's price as it
//! disturbs of the pool's pods.

#![allow(
    clippy::cast_precision_loss,
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "a threshold needs no more precision, and the cast saturates"
)]

/// What disturbing a node costs, in units of an ordinary pod.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct DisruptionCost(f64);

impl DisruptionCost {
    /// Takes the deletion cost and the priority of each pod that would be evicted.
    pub fn of_node(pods: impl Iterator<Item = (i32, i32)>) -> Self {
        let of_pod = |(deletion_cost, priority): (i32, i32)| {
            (1.0 + f64::from(deletion_cost) / f64::from(1 << 27) + f64::from(priority) / f64::from(1 << 25))
                .clamp(0.0, 10.0)
        };
        Self(1.0 + pods.map(of_pod).sum::<f64>())
    }

    pub fn total_cmp(self, other: Self) -> std::cmp::Ordering {
        self.0.total_cmp(&other.0)
    }
}

/// What one unit of disruption has to save in one pool.
#[derive(Clone, Copy, Debug)]
pub struct Threshold(f64);

impl Threshold {
    /// Takes the price and the cost of every node of the pool.
    pub fn of_pool(nodes: impl Iterator<Item = (u64, DisruptionCost)>) -> Self {
        let (price, cost) = nodes.fold((0.0, 0.0), |sum, (price, cost)| (sum.0 + price as f64, sum.1 + cost.0));
        Self(price / f64::max(cost, 1.0) / 2.0)
    }

    pub fn min_saving(self, node: DisruptionCost) -> u64 {
        (self.0 * node.0).ceil() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_must_save_half_its_share_of_the_pools_disruption_cost() {
        let node = |pods: &[(i32, i32)]| DisruptionCost::of_node(pods.iter().copied());
        assert_eq!(node(&[(0, 0), (1 << 27, 0), (0, 1 << 25)]), DisruptionCost(6.0));
        assert_eq!(node(&[(i32::MIN, 0), (0, 2_000_000_000)]), DisruptionCost(11.0));
        let [light, heavy] = [node(&[(0, 0)]), node(&[(0, 0); 7])];
        let threshold = Threshold::of_pool([(500, light), (500, heavy)].into_iter());
        assert_eq!([light, heavy].map(|cost| threshold.min_saving(cost)), [100, 400]);
    }
}
