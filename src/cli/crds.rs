use anyhow::Result;
use clap::builder::PossibleValuesParser;
use machinist::api::crds;

#[derive(clap::Args)]
pub struct Args {
    /// The APIs whose CRDs to print [default: all]
    #[arg(value_name = "API", value_parser = PossibleValuesParser::new(crds::folders()))]
    apis: Vec<String>,
}

pub fn run(Args { apis }: &Args) -> Result<()> {
    let chosen = crds::folders().filter(|name| apis.is_empty() || apis.iter().any(|api| api == name));
    super::print(&chosen.flat_map(crds::in_folder).map(|crd| crd.yaml).collect::<String>())
}
