//! The ways in which Gardener's autoscaler names the machine to remove.

use jiff::Timestamp;
use machinist::api::gardener::{MachineSet, names};
use machinist::api::labels;
use machinist::cluster::Error;
use serde_json::json;

use super::Deployment;
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::is_dismissed;

/// `NAME` or `NAME~TIME`.
fn entry(text: &str) -> Option<(&str, Option<Timestamp>)> {
    let (name, time) = match text.split_once('~') {
        Some((name, time)) => (name.trim(), Some(time.trim().parse().ok()?)),
        None => (text, None),
    };
    labels::is_domain(name).then_some((name, time))
}

impl Gardener {
    /// Marks the chosen machines. It comes before any set is resized.
    pub(super) async fn follow_scaler(&self, deployment: &mut Deployment) -> Result<(), Error> {
        self.families.shrinkage(deployment).await?;
        let sets = self.sets.find(&deployment.children());
        let Some(list) = deployment.annotation(names::TRIGGER_DELETION) else { return Ok(()) };

        let now = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
        let scaler_time = deployment.parsed_annotation::<Timestamp>(names::SCALER_TIME);
        let mut chosen = Vec::new();
        for text in list.split(',').map(str::trim).filter(|text| !text.is_empty()) {
            let Some((name, time)) = entry(text) else {
                let message = format!("{}: {text:?} is not NAME or NAME~TIME, and is dropped", names::TRIGGER_DELETION);
                self.context.events.warning(deployment, "InvalidAnnotation", &message);
                continue;
            };
            let key = deployment.key().sibling(name);
            let machine = match self.machines.get(&key) {
                None => self.machines.refresh(&key).await?,
                cached => cached,
            };
            let is_ours = |set| sets.iter().any(|own| *own.key() == set);
            let machine =
                machine.filter(|machine| !machine.deleted && machine.parent::<MachineSet>().is_some_and(is_ours));
            chosen.extend(machine.map(|machine| (machine, time.or(scaler_time).unwrap_or(now))));
        }

        // A later time would also dismiss a machine whose removal was once begun and then abandoned.
        let latest = chosen.iter().map(|(_, time)| *time).max().max(scaler_time);
        for machine in sets.iter().flat_map(|set| self.machines.find(&set.children())) {
            let marks = match chosen.iter().find(|(listed, _)| listed.key() == machine.key()) {
                Some(_) if is_dismissed(&machine, latest) => continue,
                Some((_, time)) => json!({names::PRIORITY: "1", names::MARKED_FOR_DELETION: time}),
                None if machine.deleted || chosen.is_empty() || !is_dismissed(&machine, latest) => continue,
                None => json!({names::PRIORITY: names::DEFAULT_PRIORITY.to_string(), names::MARKED_FOR_DELETION: null}),
            };
            self.machines.patch_any_version(&machine, json!({"metadata": {"annotations": marks}})).await?;
        }

        let entries: Vec<String> = chosen.iter().map(|(machine, time)| format!("{}~{time}", machine.name())).collect();
        let left = Some(entries.join(",")).filter(|left| !left.is_empty());
        if left.as_deref() != Some(list) || latest != scaler_time {
            let annotations = json!({names::TRIGGER_DELETION: left, names::SCALER_TIME: latest});
            *deployment = self.deployments.patch(deployment, json!({"metadata": {"annotations": annotations}})).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::at;
    use crate::test_support::{rubble, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_entry_is_a_name_and_perhaps_a_time(name in "[a-z][a-z0-9]{0,9}", second in 0..1i64 << 32, text in rubble()) {
            let timed = format!("{name} ~ {}", at(second));
            prop_assert_eq!([entry(&name), entry(&timed)], [None, Some(at(second))].map(|time| Some((&*name, time))));
            prop_assert!(entry(&text).is_none_or(|(name, _)| !name.contains(['~', ',', '/', ' '])));
        }
    }
}
