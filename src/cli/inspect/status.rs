use std::time::Duration;

use anyhow::Result;
use console::{Term, style};

use super::text::{Page, age, counted, plain};
use super::{Format, KubectlFlags, ManagerFlags};
use crate::cli::{interrupted, print};
use crate::inspect::{BufferRow, Kind, Row, Status, status};

/// Without `--all`, the most entries that a list shows. A pool's machines that have a problem are always shown.
const MAX_SHOWN: usize = 10;
const PROGRESS_BAR_WIDTH: u32 = 8;

#[derive(clap::Args)]
pub struct Args {
    /// Only this deployment, NodePool or Provisioner
    #[arg(value_name = "KIND/NAME", num_args = 0..=2)]
    object: Vec<String>,
    /// Keep it up to date
    #[arg(long, short)]
    watch: bool,
    /// Leave no machine or problem out
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    kubectl: KubectlFlags,
    #[command(flatten)]
    manager: ManagerFlags,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let session = args.kubectl.open(args.kubectl.connect().await?, &args.manager, None).await?;
    let only = if args.object.is_empty() { None } else { Some(session.find(&args.object, &Kind::POOLS)?) };
    if let Some(object) = &only {
        session.inspector.ensure_not_left_alone(object)?;
    }
    let observe = async || -> Result<_> {
        let status = status(&session.inspector, session.scope(), only.as_ref()).await;
        Ok((
            args.kubectl.render(&status, || page(&status, session.scope(), args.all))?,
            serde_json::to_string(&status)?,
        ))
    };
    if !args.watch {
        return print(&observe().await?.0);
    }
    let terminal = Term::stdout();
    let mut last = None;
    let mut interrupted = Box::pin(interrupted()?);
    loop {
        let (text, content) = observe().await?;
        if terminal.is_term() && args.kubectl.output.is_none() {
            let lines = text.lines().take(usize::from(terminal.size().0).saturating_sub(1));
            // Moving the cursor to the top and overwriting each line does not flicker, unlike clearing the screen.
            terminal.write_str(&lines.fold("\x1b[H".to_owned(), |all, line| all + line + "\x1b[K\n"))?;
            terminal.clear_to_end_of_screen()?;
        } else if last.as_ref() != Some(&content) {
            let between = if matches!(args.kubectl.output, Some(Format::Yaml)) { "---\n" } else { "\n" };
            // The watch ends when the reader closes the pipe.
            if terminal.write_str(&format!("{}{text}", if last.is_some() { between } else { "" })).is_err() {
                return Ok(());
            }
        }
        last = Some(content);
        if tokio::time::timeout(Duration::from_millis(500), &mut interrupted).await.is_ok() {
            return Ok(());
        }
    }
}

fn page(status: &Status, namespace: Option<&str>, all: bool) -> String {
    let mut page = Page::new(namespace.is_none());
    let limit = if all { usize::MAX } else { MAX_SHOWN };
    if status.items.is_empty() && status.problems.is_empty() && status.buffers.is_empty() {
        return match namespace {
            Some(namespace) => format!("There are no machines in the namespace {namespace}. -A looks in all.\n"),
            None => "There are no machines.\n".into(),
        };
    }
    for problem in status.problems.iter().take(limit) {
        page.reason(&style("!").red().bold().to_string(), problem);
    }
    if status.problems.len() > limit {
        page.line(format!("  and {} (--all)", counted(status.problems.len() - limit, "more problem")));
    }
    page.gap();
    let mut rows = Vec::new();
    for item in &status.items {
        rows.push(cells(&style(page.name(&item.object)).bold().to_string(), item));
        add_children(&mut rows, "", item, limit);
    }
    page.table(&["NAME", "STATE", "CPU", "MEM", "PRICE", "AGE"], rows, 2..6);
    page.gap();
    headroom_table(&mut page, &status.buffers);
    if !status.kept.is_empty() {
        page.line(style("Kept:").bold().to_string());
    }
    for kept in status.kept.iter().take(limit) {
        page.reason(&style("•").dim().to_string(), kept);
    }
    if status.kept.len() > limit {
        page.line(format!("  and {} (--all)", counted(status.kept.len() - limit, "more machine")));
    }
    page.gap();
    let pending = if status.pending_pods > 0 {
        format!(", {} pending", counted(status.pending_pods, "pod"))
    } else {
        String::new()
    };
    page.line(format!("{}, {} an hour{pending}", counted(status.machines, "machine"), status.price));
    page.finish()
}

/// Adds a table of the buffers, if there are any.
pub(super) fn headroom_table(page: &mut Page, buffers: &[BufferRow]) {
    if buffers.is_empty() {
        return;
    }
    let cells = |row: &BufferRow| {
        vec![
            page.name(&row.object),
            row.wanted.to_string(),
            row.ready.to_string(),
            row.coming.to_string(),
            row.price.to_string(),
        ]
    };
    let rows = buffers.iter().map(cells).collect();
    page.table(&["HEADROOM", "PODS", "READY", "COMING", "PRICE"], rows, 1..5);
    page.gap();
}

fn add_children(rows: &mut Vec<Vec<String>>, indent: &str, parent: &Row, limit: usize) {
    let shown = parent.children.len().min(limit.max(parent.children.iter().filter(|child| child.has_problem).count()));
    let left_out = parent.children.len() - shown;
    for (index, child) in parent.children[..shown].iter().enumerate() {
        let (fork, stem) = if index + 1 == shown && left_out == 0 { ("└─", "  ") } else { ("├─", "│ ") };
        rows.push(cells(&format!("{}{}", style(format!("{indent}{fork}")).dim(), child.object.key.name), child));
        add_children(rows, &format!("{indent}{stem}"), child, limit);
    }
    if left_out > 0 {
        rows.push(vec![style(format!("{indent}└─{left_out} more (--all)")).dim().to_string()]);
    }
}

fn cells(name: &str, row: &Row) -> Vec<String> {
    let state = match (row.progress, &row.phase) {
        (Some(progress), _) => {
            let filled = (u64::from(progress.done) * u64::from(PROGRESS_BAR_WIDTH))
                .checked_div(progress.wanted.into())
                .map_or(PROGRESS_BAR_WIDTH, |cells| {
                    cells.try_into().unwrap_or(PROGRESS_BAR_WIDTH).min(PROGRESS_BAR_WIDTH)
                });
            format!(
                "{}{} {}/{}",
                "█".repeat(filled as usize),
                "░".repeat((PROGRESS_BAR_WIDTH - filled) as usize),
                progress.done,
                progress.wanted
            )
        }
        (None, phase) => plain(phase.as_deref().unwrap_or_default()),
    };
    let is_done =
        row.progress.map_or(matches!(&*state, "Running" | "Available"), |progress| progress.done == progress.wanted);
    let state = if row.has_problem {
        style(state).red()
    } else if is_done {
        style(state).green()
    } else {
        style(state).yellow()
    };
    let percent = |share: Option<i64>| share.map_or("-".into(), |share| format!("{share}%"));
    let name = format!("{name} {}", style(plain(&row.notes.join(", "))).dim());
    vec![
        name,
        state.to_string(),
        percent(row.cpu_percent),
        percent(row.memory_percent),
        row.price.to_string(),
        age(row.created),
    ]
}
