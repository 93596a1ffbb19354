//! Preserving a machine for debugging.

use engine::lifecycle::preserve::{Change, Preservation, PreserveMode};
use engine::lifecycle::{self, Step, VmView};
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::GoDuration;
use machinist::api::gardener::{Machine, Phase, names};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Requeue, Stored};

use crate::controllers::machine::{Condition, Emptying, Flow, Pass, Wishes};

const CONDITION: &str = "Preserved";
/// machine-controller-manager reads this back from the condition's message, and so do we.
const DRAINED: &str = "Preserved node drained successfully.";

/// The Node's value wins once it has had one. When the Node is gone it stands until the Machine is given another.
fn node_value<'a>(machine: &'a Stored<Machine>, node: Option<&'a Node>) -> Option<&'a str> {
    let last = machine.annotation(names::LAST_NODE_PRESERVE).filter(|value| !value.is_empty());
    node.map_or(last.filter(|_| machine.annotation(names::PRESERVE).is_none()), |node| {
        node.annotation(names::PRESERVE).or(last.map(|_| ""))
    })
}

/// `None` for a value that means nothing.
fn wish(value: &str) -> Option<PreserveMode> {
    match value {
        "" => Some(PreserveMode::Unset),
        "false" => Some(PreserveMode::Never),
        "now" => Some(PreserveMode::Now),
        "when-failed" => Some(PreserveMode::WhenFailed),
        names::AUTO_PRESERVED => Some(PreserveMode::Auto),
        _ => None,
    }
}

pub fn read(machine: &Stored<Machine>, node: Option<&Node>) -> Preservation {
    Preservation {
        wish: match node_value(machine, node).filter(|value| !value.is_empty()) {
            Some(value) => wish(value).unwrap_or(PreserveMode::Unclear),
            None => machine.annotation(names::PRESERVE).and_then(wish).unwrap_or_default(),
        },
        failed: *machine.status.phase() == Phase::Failed,
        expiry: expiry(machine),
    }
}

/// An older CRD has no field for it.
pub fn expiry(machine: &Stored<Machine>) -> Option<Timestamp> {
    machine.status.preserved_until().or_else(|| machine.parsed_annotation(names::PRESERVED_UNTIL))
}

impl Pass<'_, Machine> {
    fn preservation(&self) -> Preservation {
        read(&self.machine, self.node().as_ref().map(|(_, node)| &**node))
    }

    /// Begins or ends the preservation.
    pub(super) async fn follow_preservation(&mut self) -> Result<(), Error> {
        self.record_wish().await?;
        let (now, pooled) = (Timestamp::now(), self.machine.controller().is_some());
        if self.preservation().next(pooled, now) == Some(Change::Withdraw) {
            self.change_node(|settings| {
                let mut settings = settings.clone();
                settings.annotations.remove(names::PRESERVE);
                settings
            })
            .await?;
            self.annotate(names::PRESERVE, None).await?;
            self.annotate(names::LAST_NODE_PRESERVE, None).await?;
        }
        match self.preservation().next(pooled, now) {
            Some(Change::Begin) => self.begin_preservation(now).await?,
            Some(Change::End) => {
                self.status.current_status.get_or_insert_default().preserve_expiry_time = None;
                self.save().await?;
                self.annotate(names::PRESERVED_UNTIL, None).await?;
                self.abandon_drain();
            }
            Some(Change::Withdraw) | None => {}
        }
        if let Some(expiry) = self.preservation().expiry.filter(|&expiry| now < expiry) {
            self.parent.wake_at(self.machine.key(), expiry);
        }
        Ok(())
    }

    async fn record_wish(&mut self) -> Result<(), Error> {
        let (machine, node) = (self.machine.clone(), self.node().map(|(_, node)| node));
        let of_node = node_value(&machine, node.as_deref());
        match of_node.or(machine.annotation(names::PRESERVE)) {
            Some(value) if wish(value).is_none() => {
                let message = format!("{}: {value:?} is ignored: use now, when-failed or false", names::PRESERVE);
                self.context.events.warning(&machine, "InvalidAnnotation", &message);
            }
            Some("") if of_node.is_some() => self.annotate(names::LAST_NODE_PRESERVE, None).await?,
            Some(value) if of_node.is_some() => {
                self.annotate(names::PRESERVE, None).await?;
                self.annotate(names::LAST_NODE_PRESERVE, Some(value)).await?;
            }
            _ => {}
        }
        Ok(())
    }

    async fn begin_preservation(&mut self, now: Timestamp) -> Result<(), Error> {
        let given = self.machine.spec.as_ref().ok().and_then(|spec| spec.machine_preserve_timeout.as_ref());
        let expiry = after(now, GoDuration::unless_zero(given).unwrap_or(self.context.defaults.preserve_timeout));
        let current = self.status.current_status.get_or_insert_default();
        current.preserve_expiry_time = Some(Time(expiry));
        if current.phase == Some(Phase::Failed) {
            // The drain's timeout counts from here.
            current.last_update_time = Some(Time(now));
        }
        self.save().await?;
        if self.machine.status.preserved_until().is_none() {
            self.annotate(names::PRESERVED_UNTIL, Some(&format!("{expiry:.0}"))).await?;
        }
        Ok(())
    }

    /// A failed machine that is preserved keeps its VM, and gives up its pods.
    pub(super) async fn tend_failed(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        let Some((_, node)) = self.node() else { return Ok(Flow::Common) };
        let (now, preservation) = (Timestamp::now(), self.preservation());
        let preserved = preservation.expiry.is_some() && preservation.keeps(now);
        if lifecycle::next(&self.view(wishes), now) != Step::Idle || (!preserved && node.condition(CONDITION).is_none())
        {
            return Ok(Flow::Common);
        }
        self.tend_node(wishes).await?;
        self.save().await?;
        let message = node.condition(CONDITION).and_then(|condition| condition.message.as_deref());
        if !preserved || message.is_some_and(|message| message.starts_with(DRAINED)) {
            return self.report_preservation(Some(&Emptying::Done)).await.map(|()| Flow::Common);
        }

        let emptying = match self.answer {
            VmView::Unasked => return self.take(Step::ObserveVm, wishes).await,
            VmView::Present { stopped } => self.drain(&self.terms(wishes, self.forces_drain(), stopped)).await?,
            VmView::Absent if !node.is("Ready") => self.drain(&self.terms(wishes, self.forces_drain(), true)).await?,
            _ => return self.report_preservation(None).await.map(|()| Flow::Until(Requeue::Backoff)),
        };
        let next = match emptying {
            Emptying::Acted => return Ok(Flow::Until(Requeue::NOW)),
            Emptying::Waiting(_, look_again) => Requeue::At(look_again),
            Emptying::Done => Requeue::OnChange,
        };
        self.report_preservation(Some(&emptying)).await.map(|()| Flow::Until(next))
    }

    /// Says on the Node how the preservation, and its `drain` if there is one, stand.
    pub(super) async fn report_preservation(&self, drain: Option<&Emptying>) -> Result<(), Error> {
        let Preservation { wish, expiry, .. } = self.preservation();
        let Some(expiry) = expiry else {
            let stopped = Condition {
                kind: CONDITION,
                status: false,
                reason: "Preservation stopped.",
                message: "Machine is no longer preserved.".into(),
            };
            let was_preserved = self.node().is_some_and(|(_, node)| node.condition(CONDITION).is_some());
            return if was_preserved { self.set_condition(stopped).await } else { Ok(()) };
        };
        let until = format!("Machine preserved until {expiry}.");
        let (status, message) = match drain {
            Some(Emptying::Done) => (true, format!("{DRAINED} {until}")),
            Some(Emptying::Waiting(Some(wait), _)) => {
                (false, format!("Preserved node could not be drained. {until} Cause: {wait}."))
            }
            _ => (true, until),
        };
        let reason = if wish == PreserveMode::Auto { "Preserved by MCM." } else { "Preserved by user." };
        self.set_condition(Condition { kind: CONDITION, status, reason, message }).await
    }
}
