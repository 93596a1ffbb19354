use std::time::Duration;

use anyhow::{Context, Result, bail};
use machinist::api::{GoDuration, labels};
use serde_json::json;

use super::text::{Page, age, plain};
use super::{KubectlFlags, ManagerFlags, Session};
use crate::cli::flags::Switch;
use crate::cli::print;
use crate::inspect::{self, Edit, Kind, Revision, RolloutState, Subject};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    kubectl: KubectlFlags,
}

#[derive(clap::Args)]
struct Object {
    /// A deployment, NodePool or Provisioner, as NAME, KIND NAME or KIND/NAME
    #[arg(value_name = "KIND/NAME", num_args = 1..=2, required = true)]
    words: Vec<String>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Wait until a rollout is done, and fail if it misses its progress deadline
    Status {
        #[command(flatten)]
        object: Object,
        /// With false, say how it stands and do not wait
        #[arg(long, short, switch = true, require_equals = true)]
        watch: bool,
        /// Fail after this long; 0 for never
        #[arg(long, value_name = "DURATION", default_value = "0")]
        timeout: GoDuration,
    },
    /// List a deployment's revisions
    History {
        #[command(flatten)]
        object: Object,
        /// Show this one, with its template
        #[arg(long, value_name = "NUMBER")]
        revision: Option<u64>,
    },
    /// Replace no more machines until it is resumed
    Pause(Object),
    /// Go on after a pause
    Resume(Object),
    /// Replace every machine, or only the one that is named as machine/NAME, nodeclaim/NAME or node/NAME
    Restart(Object),
    /// Go back to an earlier revision
    Undo {
        #[command(flatten)]
        object: Object,
        /// 0 is the one before the newest
        #[arg(long, value_name = "NUMBER", default_value = "0")]
        to_revision: u64,
        /// To record on the deployment, such as kubernetes.io/change-cause=WHY; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = annotation)]
        annotation: Vec<(String, String)>,
    },
}

fn annotation(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    labels::validate("", key, "").map(|()| (key.into(), value.into())).map_err(|invalid| invalid.problem)
}

pub(crate) async fn run(Args { verb, kubectl }: Args) -> Result<()> {
    let (Verb::Status { object, .. }
    | Verb::History { object, .. }
    | Verb::Undo { object, .. }
    | Verb::Pause(object)
    | Verb::Resume(object)
    | Verb::Restart(object)) = &verb;
    let without_pods = ManagerFlags { target_kubeconfig: Some("none".into()), flags: Vec::new() };
    let session = kubectl.open(kubectl.connect().await?, &without_pods, None).await?;
    // A name alone is a pool's, since a machine and its Node often have the same.
    let names_kind = object.words.len() > 1 || object.words[0].contains('/');
    let machines: &[Kind] = if names_kind && matches!(verb, Verb::Restart(_)) {
        &[Kind::Machine, Kind::NodeClaim, Kind::Node]
    } else {
        &[]
    };
    let object = session.find(&object.words, &[&Kind::POOLS, machines].concat())?;
    let edit = match verb {
        Verb::Status { watch, timeout, .. } => {
            let limit = GoDuration::unless_zero(Some(&timeout)).unwrap_or(Duration::MAX);
            let followed = tokio::time::timeout(limit, follow(&session, &kubectl, &object, watch)).await;
            return followed.ok().with_context(|| format!("{object} has not rolled out within {timeout}"))?;
        }
        Verb::History { revision, .. } => return print(&history(&session, &kubectl, &object, revision)?),
        Verb::Pause(_) => Edit::Pause,
        Verb::Resume(_) => Edit::Resume,
        Verb::Restart(_) => Edit::Restart,
        Verb::Undo { to_revision, annotation, .. } => {
            Edit::Undo { revision: to_revision, annotations: annotation.into_iter().collect() }
        }
    };
    let done = inspect::edit(&session.inspector, &session.cluster, &object, edit).await?;
    print(&kubectl.render(&json!({"object": object, "result": done}), || format!("{object} {done}\n"))?)
}

async fn follow(session: &Session, kubectl: &KubectlFlags, object: &Subject, waits: bool) -> Result<()> {
    let mut last = None;
    loop {
        let state = inspect::rollout_state(&session.inspector, object)?;
        let message = match &state {
            RolloutState::Overdue(why) => bail!("{}", plain(why)),
            RolloutState::Waiting(message) | RolloutState::Complete(message) => plain(message),
        };
        let is_last = !waits || matches!(state, RolloutState::Complete(_));
        // With --output, only the last state is printed, so that a program gets one document.
        if last.as_ref() != Some(&state) && (is_last || kubectl.output.is_none()) {
            print(&kubectl.render(&state, || message + "\n")?)?;
        }
        if is_last {
            return Ok(());
        }
        last = Some(state);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn history(session: &Session, kubectl: &KubectlFlags, object: &Subject, wanted: Option<u64>) -> Result<String> {
    let revisions = inspect::history(&session.inspector, object)?;
    if let Some(wanted) = wanted {
        let found = revisions
            .iter()
            .find(|each| each.revision == wanted)
            .with_context(|| format!("{object} has no revision {wanted}"))?;
        let yaml = serde_saphyr::to_string(found)?;
        return kubectl.render(found, || yaml);
    }
    let row = |each: &Revision| {
        let [class, cause] = [&each.class, &each.change_cause].map(|text| plain(text.as_deref().unwrap_or("-")));
        let number = format!("{}{}", each.revision, if each.is_current { " (current)" } else { "" });
        vec![number, each.set.clone(), class, each.machines.to_string(), age(each.created), cause]
    };
    kubectl.render(&revisions, || {
        let mut page = Page::default();
        page.table(
            &["REVISION", "SET", "CLASS", "MACHINES", "AGE", "CHANGE-CAUSE"],
            revisions.iter().map(row).collect(),
            3..5,
        );
        page.finish()
    })
}
