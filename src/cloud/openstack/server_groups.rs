//! Nova's server groups. A group cannot carry owner marks, so its name has to identify its owner.

use serde_json::json;

use super::api::resources::ServerGroup;
use super::{Failure, Project, marks};
use crate::cloud::protocol::Owner;

/// Returns the prefix of the names of an owner's groups. Like Gardener's extension, it uses the Shoot's uid if there is
/// one.
pub fn prefix(shoot_uid: &str, owner: &Owner) -> String {
    let source = if shoot_uid.is_empty() { marks::digest(owner) } else { shoot_uid.to_owned() };
    source.chars().take(18).chain(['-']).collect()
}

/// Returns the ID and the name of a group with the `policy`: the `recorded` group, else the group called `name`, which
/// is created if it is missing.
pub async fn ensure(
    project: &Project,
    recorded: Option<&str>,
    name: &str,
    policy: &str,
) -> Result<(String, String), Failure> {
    let has_policy = |group: &ServerGroup| group.policies == [policy];
    let mut found = match recorded {
        Some(id) => project.cached().get::<ServerGroup>(id).await?.filter(has_policy),
        None => None,
    };
    if found.is_none() {
        let groups = project.list::<ServerGroup>(&[]).await?;
        found = groups
            .into_iter()
            .filter(|group| group.name == name && has_policy(group))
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
