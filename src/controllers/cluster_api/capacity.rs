//! Telling autoscalers what a MachineTemplate's Nodes would have.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::lifecycle::Trouble;
use machinist::api::Quantity;
use machinist::api::gardener::standalone::{Platform, TemplateStatus};
use machinist::cluster::{Error, Key, Requeue};

use super::Management;

impl Management {
    pub(super) async fn reconcile_template(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(template) = self.templates.get(&key) else { return Ok(Requeue::OnChange) };
        let spec = match &template.spec {
            Ok(spec) => &spec.template.spec,
            Err(invalid) => {
                self.context.events.warning(&template, "InvalidSpec", &invalid.to_string());
                return Ok(Requeue::OnChange);
            }
        };
        match self.describe(&key.sibling(spec.class_name())).await {
            Ok(status) => self.templates.set_status(&template, &status).await.map(|_| Requeue::OnChange),
            Err(trouble) => {
                self.context.events.warning(&template, trouble.reason.as_str(), &trouble.message);
                Ok(Requeue::Backoff)
            }
        }
    }

    /// What the driver says, overlaid by what the class does.
    async fn describe(&self, class: &Key) -> Result<TemplateStatus, Trouble> {
        let classes = &self.context.classes;
        let offered = classes.provider(class).await?.instance_types().await?;
        let kind =
            offered.instance_types.into_iter().find(|kind| kind.name == offered.default_type).unwrap_or_default();
        let amounts = kind.capacity.into_iter().filter_map(|(resource, amount)| Some((resource, amount.parse().ok()?)));
        let (mut capacity, mut architecture): (BTreeMap<String, Quantity>, _) = (amounts.collect(), kind.architecture);

        if let Some(promised) =
            classes.cache.get(class).and_then(|class| class.spec.as_ref().ok()?.node_template.clone())
        {
            capacity.extend(promised.promised());
            architecture = promised.architecture.unwrap_or(architecture);
        }
        let node_info = (!architecture.is_empty()).then(|| Platform { architecture, operating_system: "linux".into() });
        Ok(TemplateStatus { capacity, node_info })
    }
}
