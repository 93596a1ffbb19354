use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use machinist::api::crds::Api;

#[derive(clap::Args)]
pub struct Args {
    /// The APIs whose CRDs to print [default: all]
    #[arg(value_name = "API", value_parser = PossibleValuesParser::new(Api::ALL.map(Api::name)).try_map(named))]
    apis: Vec<Api>,
}

fn named(name: String) -> Result<Api, String> {
    Api::named(&name).ok_or(name)
}

pub fn run(Args { apis }: &Args) -> Result<()> {
    let chosen = Api::ALL.into_iter().filter(|api| apis.is_empty() || apis.contains(api));
    super::print(&chosen.map(Api::manifests).collect::<String>())
}
