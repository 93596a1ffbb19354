//! Estimates the resources of an instance type's nodes before any such node exists.

use super::resources::{CPU, GPU, MEMORY, Resources, STORAGE};

const MI: i64 = 1000 << 20;

/// Estimates the capacity that a kubelet will report for a VM of this nominal capacity.
///
/// The kernel's page tables take 1.6% of the memory, and the kernel and the firmware up to some 100 MiB.
pub fn reported(nominal: &Resources) -> Resources {
    let less = |name, amount: i64| match name {
        MEMORY => (amount - amount / 50 - 128 * MI).max(0) / MI * MI,
        STORAGE => (amount - amount / 20) / MI * MI,
        _ => amount,
    };
    nominal.iter().map(|(name, amount)| (name, less(name, amount))).collect()
}

/// Estimates the price of an hour, in millionths, for a cloud that has no prices. It only has to rank the sizes.
pub fn price(nominal: &Resources) -> u64 {
    let rates = [(CPU, 30_000, 1000), (MEMORY, 4000, 1024 * MI), (GPU, 1_000_000, 1000)];
    let part = |(name, rate, unit): (&str, i128, i64)| i128::from(nominal.get(name)) * rate / i128::from(unit);
    rates.into_iter().map(part).sum::<i128>().max(0).try_into().unwrap_or(u64::MAX)
}

/// Replaces each instance type's estimated allocatable resources with what its nodes were `seen` to have.
///
/// An unseen type gets no more memory than a seen type of the same nominal memory. Otherwise each type of that size
/// would be launched in vain.
pub fn correct(types: &mut [super::InstanceType], seen: impl Fn(&str) -> Option<Resources>) {
    let mut measured = Vec::new();
    for instance_type in &mut *types {
        let Some(real) = seen(&instance_type.name) else { continue };
        for (name, amount) in real.iter() {
            instance_type.allocatable.set(name, amount);
        }
        measured.push((
            instance_type.name.clone(),
            instance_type.capacity.get(MEMORY),
            instance_type.allocatable.get(MEMORY),
        ));
    }
    for instance_type in
        types.iter_mut().filter(|instance_type| measured.iter().all(|(name, ..)| *name != instance_type.name))
    {
        let alike = measured.iter().filter(|(_, nominal, _)| *nominal == instance_type.capacity.get(MEMORY));
        instance_type
            .allocatable
            .set(MEMORY, alike.map(|(.., real)| *real).fold(instance_type.allocatable.get(MEMORY), i64::min));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::InstanceType;

    fn memory(mebibytes: i64) -> Resources {
        [(MEMORY, mebibytes * MI)].into_iter().collect()
    }

    #[test]
    fn a_price_is_the_sum_of_its_parts() {
        let size = |cpu, gpu| [(CPU, cpu), (MEMORY, 4096 * MI), (GPU, gpu)].into_iter().collect();
        assert_eq!([price(&size(2000, 0)), price(&size(500, 1000))], [76_000, 1_031_000]);
        assert_eq!(price(&size(i64::MAX, i64::MAX)), u64::MAX);
    }

    #[test]
    fn the_estimate_is_below_what_a_real_vm_reported() {
        assert!((1850 * MI..=1979 * MI).contains(&reported(&memory(2048)).get(MEMORY)));
        assert_eq!(reported(&memory(65_536)), memory(64_097));
    }

    #[test]
    fn f12_what_a_node_had_replaces_the_estimate_for_its_size() {
        let instance_type = |(name, size): (&str, i64)| InstanceType {
            name: name.into(),
            capacity: memory(size),
            allocatable: memory(size - 100),
            ..Default::default()
        };
        let mut types = [("seen", 8192), ("alike", 8192), ("larger", 16_384), ("roomy", 4096)].map(instance_type);
        correct(&mut types, |name| {
            [("seen", 7000), ("roomy", 4090)].iter().find(|(seen, _)| *seen == name).map(|(_, real)| memory(*real))
        });
        assert_eq!(types.map(|instance_type| instance_type.allocatable), [7000, 7000, 16_284, 4090].map(memory));
    }
}
