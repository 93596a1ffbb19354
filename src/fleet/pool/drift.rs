//! Gathering what `engine::disrupt::drift` compares.

use std::borrow::Cow;

use engine::disrupt::drift::{self, Template};
use engine::schedule::size_labels;
use engine::{Explanation, Reason};
use machinist::api::names::{RESTART, TOO_SMALL_FOR};
use machinist::api::resources;
use machinist::api::state::Launch;
use machinist::cloud::catalogue::Catalogue;

use crate::fleet::ServedApi;
use crate::fleet::machine::{Machine, NodeSpec};

/// Says how the `machine` differs from what is `wanted` now. One that was written by hand never does.
pub fn drift(
    wanted: &NodeSpec,
    class_hash: &str,
    catalogue: Option<&Catalogue>,
    machine: &dyn Machine,
) -> Option<Explanation> {
    let launch = machine.state().launch.as_deref()?;

    let own = machine.provisioned()?.node_spec().ok()?;

    // The driver's list may be older than the VM, or disagree with it for good. So only a change of the list counts.
    let image = catalogue.and_then(|catalogue| catalogue.image(&launch.instance_type));
    let image = image.filter(|image| Some(*image) != launch.image_id.as_ref());
    let own_image = machine.state().vm.as_ref().and_then(|vm| vm.image_id.as_deref()).or(launch.image_id.as_deref());
    let now = Class { hash: class_hash, image: image.map(String::as_str) };
    of_launch(wanted, now, &own, launch, own_image)
}

/// Says why this very machine has been asked to go. That counts as drift, whatever `--replace-drifted` says.
pub fn on_request(api: &ServedApi, machine: &dyn Machine) -> Option<Explanation> {
    if api.is_restart_requested(machine) {
        return Some(Explanation::new(Reason::RestartRequested, format!("It is annotated {RESTART}")));
    }
    let pod = machine.annotation(TOO_SMALL_FOR)?;
    Some(Explanation::new(Reason::DaemonSetDoesNotFit, format!("It has no room for the DaemonSet's pod {pod}")))
}

/// What a class makes VMs of today.
#[derive(Clone, Copy)]
pub struct Class<'a> {
    pub hash: &'a str,
    pub image: Option<&'a str>,
}

/// Compares what is `wanted` with a machine's `own` spec and its record of its `launch`.
pub fn of_launch(
    wanted: &NodeSpec,
    class: Class,
    own: &NodeSpec,
    launch: &Launch,
    own_image: Option<&str>,
) -> Option<Explanation> {
    let inherited = launch.inherited.as_ref()?;

    // A requirement on a size may be newer than the machine, which then lacks the label and meets it all the same.
    let mut labels = Cow::Borrowed(&own.labels);
    let mut keys = wanted.requirements.iter().map(|requirement| requirement.key.as_str());
    if wanted.kind.has_size_labels && keys.any(size_labels::is_one) {
        let keys = wanted.requirements.iter().map(|requirement| requirement.key.as_str());
        labels = Cow::Owned(size_labels::of(keys, &resources(&launch.capacity)).chain(own.labels.clone()).collect());
    }

    let template = Template {
        labels: &wanted.labels,
        annotations: &wanted.annotations,
        taints: &wanted.taints,
        startup_taints: &wanted.startup_taints,
        kubelet: &wanted.kubelet.canonical(),
        others: &wanted.others,
        class_hash: class.hash,
        image: class.image,
    };
    let made_from = Template {
        labels: &inherited.labels,
        annotations: &inherited.annotations,
        taints: &own.taints,
        startup_taints: &own.startup_taints,
        kubelet: &own.kubelet.canonical(),
        others: &own.others,
        class_hash: &launch.class_hash,
        image: own_image,
    };
    drift::of(template, &wanted.requirements, made_from, &labels, &wanted.kind.spelling)
}
