use anyhow::Result;
use console::style;

use super::text::Page;
use super::{KubectlFlags, ManagerFlags};
use crate::cli::print;
use crate::inspect::{Explained, Kind, explain};

#[derive(clap::Args)]
pub struct Args {
    /// A pod, node, machine, deployment, provisioner, nodepool, nodeclaim, nodeclass, nodeoverlay or capacitybuffer,
    /// as KIND NAME or KIND/NAME
    #[arg(value_name = "KIND/NAME", num_args = 1..=2, required = true)]
    object: Vec<String>,
    #[command(flatten)]
    kubectl: KubectlFlags,
    #[command(flatten)]
    manager: ManagerFlags,
}

pub(crate) async fn run(Args { object, kubectl, manager }: Args) -> Result<()> {
    let session = kubectl.open(kubectl.connect().await?, &manager, None).await?;
    let others = [Kind::NodeClaim, Kind::NodeClass, Kind::NodeOverlay, Kind::CapacityBuffer];
    let object =
        session.find(&object, &[&[Kind::Pod, Kind::Node, Kind::Machine][..], &Kind::POOLS, &others].concat())?;
    let explanation = explain(&session.inspector, &object).await?;
    print(&kubectl.render(&explanation, || page(&explanation, session.all_namespaces))?)
}

fn page(Explained { object, summary, reasons }: &Explained, namespaces: bool) -> String {
    let mut page = Page::new(namespaces);
    page.wrap("", &format!("{} {summary}.", page.name(object)));
    for reason in reasons {
        page.gap();
        page.reason(&style("•").dim().to_string(), reason);
    }
    page.finish()
}
