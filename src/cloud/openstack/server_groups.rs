//! Nova's server groups. They can carry no marks, so their names have to say whose they are.

use serde_json::json;

use super::api::resources::ServerGroup;
use super::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// What the names of an owner's groups begin with. Gardener's extension takes it from the Shoot's uid.
pub fn prefix(shoot_uid: &str, owner: &Owner) -> String {
    let source = if shoot_uid.is_empty() { marks::digest(owner) } else { shoot_uid.to_owned() };
    source.chars().take(18).chain(['-']).collect()
}

/// The ID and the name of the `recorded` group if it still has the `policy`, else of the one called `name`.
pub async fn ensure(
    project: &Project,
    recorded: Option<&str>,
    name: &str,
    policy: &str,
) -> Result<(String, String), Failure> {
    let fits = |group: &ServerGroup| group.policies == [policy];
    let mut found = match recorded {
        Some(id) => project.recently().get::<ServerGroup>(id).await?.filter(fits),
        None => None,
    };
    if found.is_none() {
        let groups = project.list::<ServerGroup>(&[]).await?;
        found = groups
            .into_iter()
            .filter(|group| group.name == name && fits(group))
            .max_by_key(|group| group.members.len());
    }
    let group = match found {
        Some(group) => group,
        None => project.create(json!({"name": name, "policies": [policy]})).await?,
    };
    Ok((group.id, group.name))
}

/// Deletes the groups with the `prefix` that are neither `wanted` nor in use.
pub async fn prune(project: &Project, prefix: &str, wanted: &[&str]) -> Result<(), Failure> {
    for group in project.list::<ServerGroup>(&[]).await? {
        if group.name.starts_with(prefix) && group.members.is_empty() && !wanted.contains(&group.id.as_str()) {
            project.delete::<ServerGroup>(&group.id).await?;
        }
    }
    Ok(())
}
