use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use console::{Color, style};
use itertools::Itertools;

use machinist::cloud::protocol::{InstanceTypesResponse, Placement};
use machinist::cluster::Cluster;
use machinist::sandbox::sim::Catalogue;

use super::text::{Page, abbreviate, counted, plain};
use super::{KubectlFlags, ManagerFlags};
use crate::cli::{manifests, print};
use crate::inspect::{Change, LocalVolume, Plan, plan};

#[derive(clap::Args)]
pub struct Args {
    /// Manifests to lay over the cluster; may be repeated [default: none, for what the manager would do now]
    #[arg(long, short, value_name = "FILE|DIR|-", value_delimiter = ',')]
    filename: Vec<PathBuf>,
    /// Read the folders within a folder too
    #[arg(long, short = 'R')]
    recursive: bool,
    /// Plan for an empty cluster, and connect to none
    #[arg(long, requires = "filename", conflicts_with = "target_kubeconfig")]
    offline: bool,
    /// Instance types and prices for every class, in place of those that the manager has published
    #[arg(long, value_name = "FILE")]
    catalogue: Option<PathBuf>,
    /// Exit with 2 if a machine would change, 0 if none would, and 1 on an error or if something cannot be previewed
    #[arg(long)]
    detailed_exitcode: bool,
    #[command(flatten)]
    kubectl: KubectlFlags,
    #[command(flatten)]
    manager: ManagerFlags,
}

pub(crate) async fn run(args: Args) -> Result<ExitCode> {
    let manifests = manifests::read_all(&args.filename, args.recursive)?;
    let catalogue = args.catalogue.as_deref().map(read_catalogue).transpose()?;
    let cluster = if args.offline { Cluster::offline() } else { args.kubectl.connect().await? };
    let session = args.kubectl.open(cluster, &args.manager, catalogue).await?;
    let confined = args.kubectl.namespace.is_some() && !args.kubectl.all_namespaces;
    let plan = Box::pin(plan(&session.inspector, &manifests, &session.namespace, confined)).await?;
    print(&args.kubectl.render(&plan, || page(&plan, &session.namespace))?)?;
    // The process is about to end, and freeing a large cluster's caches would add a fifth to the plan's time.
    std::mem::forget(session);
    ensure!(
        plan.not_previewed.is_empty(),
        "the plan is incomplete:\n  {}",
        plan.not_previewed.iter().map(|what| plain(what)).join("\n  ")
    );
    Ok(ExitCode::from(if args.detailed_exitcode && !plan.changes.is_empty() { 2 } else { 0 }))
}

fn read_catalogue(file: &Path) -> Result<InstanceTypesResponse> {
    let catalogue = Catalogue::read(file)?;
    let default_type = catalogue.choose(&Placement::default())?.0.name.clone();
    Ok(InstanceTypesResponse { instance_types: catalogue.describe(), default_type, ..InstanceTypesResponse::default() })
}

fn page(plan: &Plan, namespace: &str) -> String {
    let is_elsewhere = |change: &Change| ![namespace, ""].contains(&&*change.object.key.namespace);
    let mut page = Page::new(plan.changes.iter().any(is_elsewhere));
    for change in &plan.changes {
        let has_same_name =
            |other: &&Change| (other.object.kind, &other.object.key) == (change.object.kind, &change.object.key);
        let is_shared = plan.changes.iter().filter(has_same_name).count() > 1;
        page.line(
            style(if is_shared { change.object.in_full() } else { page.name(&change.object) }).bold().to_string(),
        );
        describe(&mut page, change);
        page.gap();
    }
    super::status::headroom_table(&mut page, &plan.buffers);
    for unplaced in &plan.unplaced {
        page.wrap(
            &format!("{} ", style("!").red().bold()),
            &format!("{} would get no machine: {}", counted(unplaced.pods.len(), "pod"), abbreviate(&unplaced.pods)),
        );
        for reason in &unplaced.reasons {
            page.wrap("  - ", reason);
        }
        page.gap();
    }
    for warning in &plan.warnings {
        page.wrap(&format!("{} ", style("Warning:").yellow().bold()), warning);
    }
    page.gap();
    let sum = |count: fn(&Change) -> usize| plan.changes.iter().map(count).sum::<usize>();
    if !plan.not_previewed.is_empty() {
        return page.finish();
    } else if plan.changes.is_empty() && plan.price_before == plan.price_after {
        page.line(format!("No machine would change. The price stays at {} an hour.", plan.price_before));
    } else if plan.changes.is_empty() {
        page.line(format!(
            "No machine would change. The price goes from {} to {} an hour.",
            plan.price_before, plan.price_after
        ));
    } else {
        let created = sum(|change| change.created as usize);
        let replaced = sum(|change| change.replaced.len());
        let updated = sum(|change| change.updated_in_place.len());
        let removed = sum(|change| change.removed.len());
        page.line(format!(
            "{} {created} to create, {replaced} to replace, {updated} to update in place, {removed} to remove.",
            style("Plan:").bold()
        ));
        page.line(format!("{} {} → {} an hour.", style("Price:").bold(), plan.price_before, plan.price_after));
    }
    page.finish()
}

fn describe(page: &mut Page, change: &Change) {
    let mut entry = |mark: &str, label: &str, colour: Color, text: &str| {
        page.wrap(&format!("  {} ", style(format!("{mark:<1} {label:<8}")).fg(colour)), text);
    };
    for (index, cause) in change.causes.iter().enumerate() {
        entry("", if index == 0 { "because" } else { "" }, Color::Cyan, cause);
    }
    if change.created > 0 {
        entry("+", "create", Color::Green, &change.created.to_string());
    }
    for (mark, label, colour, names) in [
        ("±", "replace", Color::Yellow, &change.replaced),
        ("~", "update", Color::Yellow, &change.updated_in_place),
        ("-", "remove", Color::Red, &change.removed),
    ] {
        if !names.is_empty() {
            entry(mark, label, colour, &format!("{}: {}", names.len(), abbreviate(names)));
        }
    }
    if !change.new_machines.is_empty() {
        entry(
            "",
            "new VMs",
            Color::Cyan,
            &change.new_machines.iter().map(|new| format!("{} × {}", new.count, new.shape)).join(", "),
        );
    }
    if !change.replaced.is_empty() || change.waves > 1 || !change.pods_moved.is_empty() {
        let waves = counted(change.waves.max(1) as usize, "wave");
        entry(
            "",
            "rollout",
            Color::Cyan,
            &format!(
                "{waves}, at most {}, at least {} available",
                counted(change.peak_machines as usize, "VM"),
                change.lowest_available
            ),
        );
    }
    if !change.pods_moved.is_empty() {
        entry(
            "",
            "moves",
            Color::Cyan,
            &format!("{}: {}", counted(change.pods_moved.len(), "pod"), abbreviate(&change.pods_moved)),
        );
    }
    for LocalVolume { machine, volume, claim, discarded } in &change.local_volumes {
        let label = if *discarded { "discards" } else { "keeps" };
        entry("!", label, Color::Red, &format!("the local volume {volume} of the claim {claim}, on {machine}"));
    }
    for blocker in &change.blockers {
        entry("!", "blocked", Color::Red, blocker);
    }
    if let Some(wait) = &change.then_waits {
        entry("!", "stops", Color::Red, wait);
    }
    if change.price_before != change.price_after {
        entry("", "price", Color::Cyan, &format!("{} → {} an hour", change.price_before, change.price_after));
    }
}
