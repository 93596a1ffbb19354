//! Making a claim's Machine, and the providers' objects that it refers to.

use engine::Reason;
use engine::lifecycle::Trouble;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::MADE_FOR;
use machinist::api::cluster_api::node_class::FIELD;
use machinist::api::cluster_api::{Bootstrap, Machine, MachineSpec, names};
use machinist::api::karpenter::names::NODE_POOL;
use machinist::api::labels::INSTANCE_TYPE;
use machinist::cloud::protocol::{CreateRequest, Owner};
use machinist::cluster::{Error, External};

use super::{Settings, instance_types, kubeadm, owner_of};
use crate::adapters::cluster_api::ClusterApi;
use crate::adapters::cluster_api::metadata::ManagedMetadata;
use crate::adapters::cluster_api::templates::ExternalTemplate;

pub async fn bootstrap_template(api: &ClusterApi, settings: &Settings) -> Result<ExternalTemplate, Error> {
    let reference = settings.spec.bootstrap_ref.reference();
    ExternalTemplate::get(api, &format!("{FIELD}.bootstrapRef"), &settings.cluster, &reference).await
}

/// The providers' objects come first, since upstream's core is slow to notice one that comes after its Machine.
pub async fn create(api: &ClusterApi, settings: &Settings, owner: &Owner, request: CreateRequest) -> Result<(), Error> {
    let Settings { spec, cluster } = settings;
    let placement = request.placement.unwrap_or_default();
    let node = request.node.unwrap_or_default();
    let index =
        spec.infrastructure_refs.iter().position(|template| template.name == placement.instance_type).ok_or_else(
            || {
                Trouble::new(
                    Reason::BadClass,
                    format!("{FIELD}.infrastructureRefs: none is named {}", placement.instance_type),
                )
            },
        )?;
    let infrastructure = instance_types::template(api, settings, index).await?;
    let bootstrap = bootstrap_template(api, settings).await?;

    let mut marks = ManagedMetadata::default();
    marks.label_with_cluster(&cluster.name);
    marks.entries.labels.extend(node.labels.get_key_value(NODE_POOL).map(|(key, pool)| (key.clone(), pool.clone())));
    marks.annotate(MADE_FOR, Some(format!("{}/{}", owner.machine_kind(), owner.name)));
    marks.annotate(names::INSTALLATION, Some(owner.installation.clone()));

    let mut config = bootstrap.clone_as(&owner.name, marks.clone());
    kubeadm::configure(&mut config, &node);
    for clone in [config, infrastructure.clone_as(&owner.name, marks.clone())] {
        create_clone(api, &clone, owner).await?;
    }

    let mut metadata = marks;
    metadata.entries.labels.insert(INSTANCE_TYPE.into(), placement.instance_type);
    // A Machine without a controller would be adopted by any set that selects it, and then scaled away.
    let controller = api.cluster_as_owner(cluster).map(|owner| OwnerReference { controller: Some(true), ..owner });
    metadata.owners.extend(controller);
    metadata.add_finalizer(names::MACHINE_FINALIZER);
    let spec = MachineSpec {
        cluster_name: cluster.name.to_string(),
        version: Some(spec.full_version()),
        failure_domain: Some(placement.zone).filter(|zone| !zone.is_empty()),
        bootstrap: Bootstrap { config_ref: Some(bootstrap.reference_to_clone(&owner.name)), data_secret_name: None },
        infrastructure_ref: infrastructure.reference_to_clone(&owner.name),
        ..MachineSpec::default()
    };
    let machine = Machine { metadata: metadata.into_object_meta(&cluster.namespace, &owner.name), spec, status: None };
    api.machines.create_in_spoken_version(&machine).await.map(drop)
}

/// A clone that an earlier try has left is used, and one that is anyone else's is not.
async fn create_clone(api: &ClusterApi, clone: &External, owner: &Owner) -> Result<(), Error> {
    match api.externals.create(clone, false).await {
        Err(error) if error.is_already_exists() => {
            let stored =
                api.externals.get_as(clone.resource.clone(), &clone.key()).await?.map(|stored| stored.object.metadata);
            match stored {
                Some(stored) if stored.annotations.as_ref().and_then(owner_of).as_ref() != Some(owner) => Err(
                    Error::permanent(&format!("create {} {}", clone.resource.kind, clone.key()), "the name is taken"),
                ),
                Some(stored) if stored.deletion_timestamp.is_none() => Ok(()),
                _ => Err(error),
            }
        }
        outcome => outcome,
    }
}
