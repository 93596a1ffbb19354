//! Telling autoscalers, in a MachineTemplate's status, what the Nodes of its class would have.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use machinist::api::Quantities;
use machinist::api::labels::ARCHITECTURE;
use machinist::cluster::{Cache, Error, Key, Lookup, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use crate::fleet::{Context, MachineTemplate};
use crate::loops::Loop;

pub struct TemplateLoop {
    context: Arc<Context>,
    templates: Arc<Cache<dyn MachineTemplate>>,
    reconciler: Reconciler,
}

impl TemplateLoop {
    pub fn new(context: &Arc<Context>, templates: &Arc<Cache<dyn MachineTemplate>>) -> Arc<Self> {
        let reconciler = Reconciler::new("machinetemplate", Duration::ZERO);
        Arc::new(Self { context: context.clone(), templates: templates.clone(), reconciler })
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let events = &self.context.events;
        let Some(template) = self.templates.get(&key) else { return Ok(Requeue::OnChange) };
        let class = match template.class() {
            Ok(class) => class,
            Err(invalid) => {
                events.warning(&template, Reason::InvalidSpec, &invalid.to_string());
                return Ok(Requeue::OnChange);
            }
        };
        match self.describe_node(&class).await {
            Ok((capacity, architecture)) => self
                .templates
                .amend_status(&template, template.status_patch(capacity, architecture))
                .await
                .map(|_| Requeue::OnChange),
            Err(trouble) => {
                events.warning(&template, trouble.reason, &trouble.message);
                Ok(Requeue::Backoff)
            }
        }
    }

    /// Returns the capacity and the architecture. What the class says of them wins over what its driver says.
    async fn describe_node(&self, class: &Key) -> Result<(Quantities, Option<String>), Trouble> {
        let classes = &self.context.classes;
        let offered = classes.driver(class).await?.instance_types().await?;
        let instance_type =
            offered.instance_types.into_iter().find(|instance_type| instance_type.name == offered.default_type);
        let instance_type = instance_type.unwrap_or_default();
        let amounts =
            instance_type.capacity.into_iter().filter_map(|(resource, amount)| Some((resource, amount.parse().ok()?)));
        let capacity = amounts.chain(classes.capacity(class)).collect();
        let architecture =
            classes.node_template(class).labels.remove(ARCHITECTURE).unwrap_or(instance_type.architecture);
        Ok((capacity, Some(architecture).filter(|architecture| !architecture.is_empty())))
    }
}

#[async_trait::async_trait]
impl Loop for TemplateLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.templates.subscribe(move |change| {
            if change.affects(|template| template.intent()) {
                this.reconciler.trigger(change.latest().key());
            }
        });
        let this = self.clone();
        self.context.classes.subscribe(move |class| {
            for template in this.templates.find(&Lookup::UsesClass(class.clone())) {
                this.reconciler.trigger(template.key());
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |key| self.clone().reconcile(key)).await;
    }
}
