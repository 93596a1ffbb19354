//! What the models of all kinds have in common.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::cluster::events::Recorder;
use machinist::cluster::{ApiObject, Cache, Error, Identified, Identity, Meta, Requeue};
use serde_json::Value;

/// `kubectl delete --cascade=orphan` sets this finalizer, and the garbage collector then sets the children free.
pub const ORPHAN_FINALIZER: &str = "orphan";

/// A stored object of any API. It dereferences to its metadata.
pub trait Object: ApiObject {
    /// Returns what is wrong with the object, if it cannot be read.
    fn invalid(&self) -> Option<&Invalid>;

    /// Returns why this manager must leave the object as it is, if it must.
    fn suspension(&self) -> Option<Suspension> {
        None
    }

    /// Returns the patch of the status that says that the object is paused, and stops its clocks.
    fn paused_status_patch(&self, _now: Timestamp) -> Option<Value> {
        None
    }

    /// Returns when the API's own controller last wrote the status, where that shows that it is running beside us.
    fn last_rival_write(&self) -> Option<Timestamp> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspension {
    /// We have seen the API's own controller act on the object.
    OtherController,
    /// The API's own controller is in charge of the object. We only read it, and scale it if it is a node group.
    Upstream,
    /// The object is another manager's, by its class.
    OtherManager,
    /// The object or its cluster is paused.
    Paused,
    /// A pool of another API is taking the machine over.
    HandedOver,
}

impl Suspension {
    /// Whether the object is none of this manager's business, not even as a node group or a machine of one.
    pub fn is_disowned(self) -> bool {
        !matches!(self, Self::Upstream | Self::Paused)
    }
}

/// Ends the reconcile of an `object` that is suspended. One that is paused says so in its status.
pub async fn stand_back<T: Object + ?Sized>(cache: &Cache<T>, object: &Arc<T>) -> Result<Requeue, Error> {
    let is_paused = object.suspension() == Some(Suspension::Paused);
    let patch = is_paused.then(|| object.paused_status_patch(Timestamp::now())).flatten();
    cache.amend_status(object, patch).await.map(|_| Requeue::OnChange)
}

/// A wire object `W` with the caches `C` of its API. Each adapter implements the model's traits for this pair.
pub struct Adapted<W, C> {
    pub wire: Arc<W>,
    pub api: Arc<C>,
}

impl<W: ApiObject, C: Send + Sync + 'static> Adapted<W, C> {
    pub fn new(wire: Arc<W>, api: &Arc<C>) -> Self {
        Self { wire, api: api.clone() }
    }

    /// Returns the `cache` as the loops see it. `as_model` only coerces to the trait object.
    pub fn view<M: ?Sized + 'static>(
        cache: &Cache<W>,
        api: &Arc<C>,
        as_model: fn(Arc<Self>) -> Arc<M>,
    ) -> Arc<Cache<M>> {
        let api = api.clone();
        cache.view(move |wire| as_model(Arc::new(Self::new(wire, &api))))
    }

    /// Takes back a model that a loop has passed in, such as the set of one of this adapter's deployments.
    pub fn from_model(model: &dyn Any) -> &Self {
        model.downcast_ref().expect("a loop passes an adapter only the objects of that adapter")
    }
}

impl<W: ApiObject, C> Deref for Adapted<W, C> {
    type Target = Meta;

    fn deref(&self) -> &Meta {
        &self.wire
    }
}

impl<W: ApiObject, C> Identified for Adapted<W, C> {
    fn identity(&self) -> &Identity {
        &self.wire.id
    }
}

/// A change of an object's status, and the Warning events that are due once it is stored.
#[derive(Default)]
pub struct StatusUpdate {
    pub patch: Option<Value>,
    pub warnings: Vec<Warning>,
}

pub struct Warning {
    reason: String,
    message: String,
}

impl StatusUpdate {
    /// Adds a warning with a bad condition's reason and message, unless the condition had those `before`.
    pub fn warn_if_new(&mut self, before: Option<(&str, &str)>, now: Option<(&str, &str)>) {
        if let Some((reason, message)) = now.filter(|_| now != before) {
            self.warnings.push(Warning { reason: reason.into(), message: message.into() });
        }
    }

    /// Writes the patch, records the warnings, and returns the object as it is afterwards.
    pub async fn apply<T: ApiObject + ?Sized>(
        self,
        cache: &Cache<T>,
        object: &Arc<T>,
        events: &Recorder,
    ) -> Result<Arc<T>, Error> {
        let written = cache.amend_status(object, self.patch).await?;
        for Warning { reason, message } in &self.warnings {
            events.warning(object, reason, message);
        }
        Ok(written)
    }
}
