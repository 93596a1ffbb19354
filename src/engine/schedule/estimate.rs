//! What a node of an instance type will have, before there is one.

use super::resources::{MEMORY, Resources, STORAGE};

const MI: i64 = 1000 << 20;

/// What a kubelet can be expected to find of a VM's nominal capacity.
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

/// Corrects what is allocatable on each instance type, given with its capacity, by what nodes were `seen` to have.
///
/// Memory that one type lacks is also missing from the others of its size, or each would be tried in vain.
pub fn correct(types: &mut [super::InstanceType], seen: impl Fn(&str) -> Option<Resources>) {
    let mut measured = Vec::new();
    for kind in &mut *types {
        let Some(real) = seen(&kind.name) else { continue };
        real.iter().for_each(|(name, amount)| kind.allocatable.set(name, amount));
        measured.push((kind.name.clone(), kind.capacity.get(MEMORY), kind.allocatable.get(MEMORY)));
    }
    for kind in types.iter_mut().filter(|kind| measured.iter().all(|(name, ..)| *name != kind.name)) {
        let alike = measured.iter().filter(|(_, nominal, _)| *nominal == kind.capacity.get(MEMORY));
        kind.allocatable.set(MEMORY, alike.map(|(.., real)| *real).fold(kind.allocatable.get(MEMORY), i64::min));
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
    fn the_estimate_is_below_what_a_real_vm_reported() {
        assert!((1850 * MI..=1979 * MI).contains(&reported(&memory(2048)).get(MEMORY)));
        assert_eq!(reported(&memory(65_536)), memory(64_097));
    }

    #[test]
    fn f12_what_a_node_had_replaces_the_estimate_for_its_size() {
        let kind = |(name, size): (&str, i64)| InstanceType {
            name: name.into(),
            capacity: memory(size),
            allocatable: memory(size - 100),
            ..Default::default()
        };
        let mut types = [("seen", 8192), ("alike", 8192), ("larger", 16_384), ("roomy", 4096)].map(kind);
        correct(&mut types, |name| {
            [("seen", 7000), ("roomy", 4090)].iter().find(|(seen, _)| *seen == name).map(|(_, real)| memory(*real))
        });
        assert_eq!(types.map(|kind| kind.allocatable), [7000, 7000, 16_284, 4090].map(memory));
    }
}
