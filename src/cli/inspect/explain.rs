use anyhow::Result;
use console::style;

use super::text::Page;
use super::{Habits, ManagerFlags};
use crate::cli::print;
use crate::inspect::{Explained, Kind, explain};

#[derive(clap::Args)]
pub struct Args {
    /// A pod, node, machine, deployment or provisioner, as KIND NAME or KIND/NAME
    #[arg(value_name = "KIND/NAME", num_args = 1..=2, required = true)]
    object: Vec<String>,
    #[command(flatten)]
    habits: Habits,
    #[command(flatten)]
    manager: ManagerFlags,
}

pub(crate) async fn run(Args { object, habits, manager }: Args) -> Result<()> {
    let session = habits.open(habits.connect().await?, &manager, None).await?;
    let object = session.find(&object, &[Kind::Pod, Kind::Node, Kind::Machine, Kind::Deployment, Kind::Provisioner])?;
    let explanation = explain(&session.inspector, &object).await?;
    print(&habits.render(&explanation, || page(&explanation, session.all_namespaces))?)
}

fn page(Explained { object, summary, reasons }: &Explained, namespaces: bool) -> String {
    let mut page = Page::new(namespaces);
    page.hang("", &format!("{} {summary}.", page.name(object)));
    for reason in reasons {
        page.gap();
        page.reason(&style("•").dim().to_string(), reason);
    }
    page.finish()
}
