//! Divides a worker pool that spans zones into one deployment for each zone.

use super::rollout::Portion;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub minimum: u32,
    pub maximum: u32,
    pub surge: Portion,
    pub unavailable: Portion,
}

/// One of a pool's zones. Where a number does not divide evenly, the earlier zones get the remainder.
#[derive(Clone, Copy, Debug)]
pub struct Zone {
    pub index: u32,
    /// The number of zones in the pool.
    pub of: u32,
}

impl Zone {
    pub fn share(self, total: u32) -> u32 {
        total / self.of + u32::from(self.index < total % self.of)
    }

    /// Returns the zone's part of a pool's `portion`. A percentage refers to `total`, and is weighted by how far the
    /// zone's share of `total` is from an even share.
    fn portion(self, portion: Portion, total: u32) -> Portion {
        match portion {
            Portion::Count(count) => Portion::Count(self.share(count)),
            Portion::Percent(_) if total.is_multiple_of(self.of) => portion,
            Portion::Percent(percent) => {
                let weighted = u128::from(percent) * u128::from(self.share(total)) * u128::from(self.of);
                Portion::Percent(weighted.div_ceil(total.into()).try_into().unwrap_or(u32::MAX))
            }
        }
    }
}

fn is_zero(portion: Portion) -> bool {
    matches!(portion, Portion::Count(0) | Portion::Percent(0))
}

impl Limits {
    /// Whether a rolling update can make progress, which takes some surge or some unavailability.
    pub fn can_roll(self) -> bool {
        !is_zero(self.surge) || !is_zero(self.unavailable)
    }

    /// Returns the zone's share of these limits. A zone whose share could not roll gets a surge of one machine, or one
    /// unavailable machine if the pool allows no surge.
    #[must_use]
    pub fn within(self, zone: Zone) -> Self {
        let share = Self {
            minimum: zone.share(self.minimum),
            maximum: zone.share(self.maximum),
            surge: zone.portion(self.surge, self.maximum),
            unavailable: zone.portion(self.unavailable, self.minimum),
        };
        match (share.can_roll(), is_zero(self.surge)) {
            (true, _) => share,
            (false, false) => Self { surge: Portion::Count(1), ..share },
            (false, true) => Self { unavailable: Portion::Count(1), ..share },
        }
    }

    /// Returns the replicas that a deployment should have. A size that an autoscaler or a user has chosen within the
    /// limits is kept.
    pub fn replicas(self, current: u32, hibernated: bool) -> u32 {
        if hibernated { 0 } else { current.min(self.maximum).max(self.minimum) }
    }
}

#[cfg(test)]
mod tests {
    use Portion::{Count, Percent};

    use super::*;

    fn split(limits: Limits, of: u32) -> Vec<Limits> {
        (0..of).map(|index| limits.within(Zone { index, of })).collect()
    }

    #[test]
    fn bounds_are_shared_out() {
        for (minimum, maximum, surge, unavailable, expected) in [
            (3, 9, Count(4), Count(0), [(Count(2), Count(0)), (Count(1), Count(0)), (Count(1), Count(0))]),
            (3, 9, Count(1), Count(0), [(Count(1), Count(0)); 3]),
            (3, 9, Count(0), Count(1), [(Count(0), Count(1)); 3]),
            (3, 9, Count(1), Count(2), [(Count(1), Count(1)), (Count(0), Count(1)), (Count(1), Count(0))]),
            (3, 9, Percent(25), Percent(10), [(Percent(25), Percent(10)); 3]),
            (1, 10, Percent(25), Count(0), [(Percent(30), Count(0)), (Percent(23), Count(0)), (Percent(23), Count(0))]),
            (1, 3, Count(0), Percent(10), [(Count(0), Percent(30)), (Count(0), Count(1)), (Count(0), Count(1))]),
        ] {
            let zones = split(Limits { minimum, maximum, surge, unavailable }, 3);
            assert_eq!(zones.iter().map(|zone| (zone.surge, zone.unavailable)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn every_zone_can_roll_and_the_sizes_add_up() {
        let portions = [Count(0), Count(1), Count(5), Percent(0), Percent(1), Percent(100)];
        for (surge, unavailable) in portions.into_iter().flat_map(|surge| portions.map(|other| (surge, other))) {
            for (minimum, maximum, zones) in (0..8).flat_map(|low| (1..5).map(move |zones| (low, low * 2, zones))) {
                let zones = split(Limits { minimum, maximum, surge, unavailable }, zones);
                assert!(zones.iter().all(|zone| zone.can_roll() && zone.minimum <= zone.maximum), "{zones:?}");
                assert_eq!(
                    zones.iter().fold((0, 0), |sum, zone| (sum.0 + zone.minimum, sum.1 + zone.maximum)),
                    (minimum, maximum)
                );
            }
        }
    }

    #[test]
    fn replicas_stay_within_the_limits() {
        let limits = Limits { minimum: 2, maximum: 5, surge: Count(1), unavailable: Count(0) };
        assert_eq!([0, 3, 9].map(|current| limits.replicas(current, false)), [2, 3, 5]);
        assert_eq!(limits.replicas(3, true), 0);
    }
}
