use std::path::PathBuf;

use anyhow::{Result, ensure};
use machinist::api::karpenter::ClassRef;
use machinist::api::karpenter::v1::MachineClassRef;

use super::flags::{namespace, object_name};
use super::inspect::warn;
use crate::convert::{Options, convert};

#[derive(clap::Args)]
pub struct Args {
    /// The manifests to convert, with any classes and templates that they refer to; may be repeated
    #[arg(long, short, value_name = "FILE|DIR|-", value_delimiter = ',', required = true)]
    filename: Vec<PathBuf>,
    /// Read the folders within a folder too
    #[arg(long, short = 'R')]
    recursive: bool,
    /// The MachineClass for every NodeClass [default: the one that each object uses]
    #[arg(long, value_name = "[NS/]NAME", value_parser = machine_class)]
    machine_class: Option<MachineClassRef>,
    /// The NodePool's name, if there is only one [default: that of the object]
    #[arg(long, value_parser = object_name)]
    name: Option<String>,
    /// The namespace of a deployment that names none, and of the class that a Provisioner has inline
    #[arg(long, short, value_name = "NS", default_value = "default", value_parser = namespace)]
    namespace: String,
}

fn machine_class(text: &str) -> Result<MachineClassRef, String> {
    MachineClassRef::of(&ClassRef { name: text.into(), ..ClassRef::default() }, "").map_err(|invalid| invalid.problem)
}

pub fn run(Args { filename, recursive, machine_class, name, namespace }: Args) -> Result<()> {
    let manifests = super::manifests::read_all(&filename, recursive)?;
    let has_name = name.is_some();
    let converted = convert(&manifests, &Options { machine_class, name, namespace })?;
    ensure!(!has_name || converted.pools <= 1, "--name needs one object to convert, and there are {}", converted.pools);
    for warning in &converted.warnings {
        warn(warning);
    }
    ensure!(converted.pools > 0, "there is no Provisioner, MachineDeployment or NodePool of another provider");
    for object in &converted.objects {
        super::print(&format!("---\n{}", serde_saphyr::to_string(object)?))?;
    }
    Ok(())
}
