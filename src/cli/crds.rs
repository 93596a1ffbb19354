use anyhow::Result;
use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::api::crds::Api;

#[derive(clap::Args)]
pub struct Args {
    /// The APIs whose CRDs to print [default: all]
    #[arg(value_name = "API")]
    apis: Vec<Api>,
}

impl ValueEnum for Api {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(self.name().into())
    }
}

pub fn run(Args { apis }: &Args) -> Result<()> {
    let chosen = Api::ALL.into_iter().filter(|api| apis.is_empty() || apis.contains(api));
    super::print(&chosen.map(Api::manifests).collect::<String>())
}
