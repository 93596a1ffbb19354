use machinist::sandbox::{Authority, free_port};
use serde_json::json;

use crate::harness::objects::{Merge, class, condition, machine, pool, says, secret};
use crate::harness::tap::Tap;
use crate::harness::{World, until};

#[tokio::test]
async fn a_flaky_cloud_and_lost_replies_leave_one_vm_for_each_machine() {
    let world = World::new().await;
    world.create_all([class("flaky", json!({"fault": "Flaky"})), class("lossy", json!({"fault": "LostReply"}))]).await;
    world.create(pool(4, 4, 0).with(json!({"spec": {"template": {"spec": {"class": {"name": "lossy"}}}}}))).await;
    world.until_rolled_out().await;
    world.roll_to("flaky").await;
    world.until_rolled_out().await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (8, 4));
}

#[tokio::test]
async fn unfinished_calls_are_repeated_with_the_drivers_state() {
    let world = World::new().await;
    let tap = Tap::start(&world).await;
    tap.script().slow = true;
    world.create_all([tap.class("slow", json!({})), machine("one", "slow")]).await;
    until("it asked three times", async || tap.script().creates.len() >= 3).await;
    assert_eq!(
        tap.script().creates[..3].iter().map(|create| create.state.clone()).collect::<Vec<_>>(),
        ["", "create 1", "create 2"]
    );
    let owner = tap.script().creates[0].owner.clone().unwrap();
    let system = world.get("Namespace", "kube-system").await;
    assert_eq!(owner.installation, system["metadata"]["uid"]);
    assert_eq!([owner.api_group, owner.namespace, owner.name], ["machine.sapcloud.io", "default", "one"]);

    tap.script().slow = false;
    let state = world.until_phase("one", "Running").await["status"]["lastKnownState"].take();
    tap.script().slow = true;
    world.patch("MachineClass", "slow", json!({"providerSpec": {"instanceType": "no longer valid"}})).await;
    world.delete("Machine", "one").await;
    until("it asked twice", async || tap.script().deletes.len() >= 2).await;
    assert_eq!(
        tap.script().deletes[..2].iter().map(|delete| json!(delete.state)).collect::<Vec<_>>(),
        [state, json!("delete 1")]
    );
    assert_eq!(world.names("Node").await, ["one"]);
    tap.script().slow = false;
    world.until_gone("Machine", "one").await;
    assert_eq!((world.live_vms().await, world.names("Node").await.len()), (0, 0));
}

#[tokio::test]
async fn secrets_that_a_cloud_echoes_go_nowhere_and_answers_that_are_too_large_are_refused() {
    let mut world = World::unmanaged().await;
    world.start_manager(&["--log-level=trace"]).await;
    let tap = Tap::start(&world).await;
    tap.script().echo_secrets = true;
    world
        .create_all([
            secret("data", json!({"userData": "key: hunter-one\njoin <<BOOTSTRAP_TOKEN>>", "password": "overridden"})),
            secret("login", json!({"password": "hunter\"two\n"})),
            tap.class("loud", json!({}))
                .with(json!({"secretRef": {"name": "data"}, "credentialsSecretRef": {"name": "login"}})),
            machine("one", "loud"),
        ])
        .await;
    let refused = world.until_last_operation("one", "we refuse").await;
    assert_eq!(refused["status"]["lastOperation"]["errorCode"], "Unauthenticated");
    let warning = world.until_warning("one", "we refuse").await;
    let sent = tap.script().creates[0].class.clone().unwrap().secret_data;
    assert_eq!(sent, [("password".to_owned(), b"hunter\"two\n".to_vec())].into());

    tap.script().echo_secrets = false;
    for (bytes, said) in [(33 << 20, "too large"), (17 << 10, "its state is over 16384 bytes")] {
        tap.script().state_bytes = bytes;
        world.annotate("Machine", "one", "again", bytes.to_string()).await;
        world.until_last_operation("one", said).await;
    }
    tap.script().state_bytes = 0;
    world.until_phase("one", "Running").await;
    let token = tap.user_data_of("one").unwrap().rsplit('.').next().unwrap().to_owned();
    let files = ["manager.log", "cloud.log", "vms.jsonl"]
        .map(|file| std::fs::read_to_string(world.sandbox.path(file)).unwrap());
    for text in files.into_iter().chain([refused.to_string(), warning]) {
        assert!(!text.contains("hunter") && !text.contains(&token), "{text}");
    }
}

#[tokio::test]
async fn no_creation_timeout_runs_out_while_the_driver_is_down() {
    let mut world = World::new().await;
    world.create(class("silent", json!({"fault": "NeverJoins"}))).await;
    world.create(machine("one", "silent")).await;
    world.until_phase("one", "Pending").await;
    world.cloud = None;
    world.patch("Machine", "one", json!({"spec": {"creationTimeout": "1ms"}})).await;
    let held =
        world.until_object("Machine", "one", |one| condition(one, "Held")["reason"] == "DriverUnavailable").await;
    assert_eq!(held["status"]["currentStatus"]["phase"], "Pending");
    world.until_warning("one", "unreachable").await;
    world.start_cloud(&[]).await;
    world.until_phase("one", "Failed").await;
}

#[tokio::test]
async fn a_vm_that_the_cloud_denies_is_kept_while_its_node_is_ready() {
    let world = World::new().await;
    let tap = Tap::start(&world).await;
    world.create_all([tap.class("moved", json!({})), machine("one", "moved")]).await;
    world.until_phase("one", "Running").await;
    tap.script().get_finds_nothing = true;
    world.delete("Machine", "one").await;
    world.until_last_operation("one", "yet its Node is Ready").await;
    assert!(tap.script().deletes.is_empty() && world.get("Node", "one").await["spec"]["unschedulable"].is_null());
    world.sim_vm("delete", "one").await;
    world.until_gone("Machine", "one").await;
}

#[tokio::test]
async fn a_driver_is_reached_over_a_unix_socket() {
    let mut world = World::new().await;
    world.cloud_address = format!("unix://{}", world.sandbox.path("cloud.sock").display());
    // The second cloud finds the socket that the first left behind.
    world.start_cloud(&[]).await;
    world.start_cloud(&[]).await;
    let provider = format!("sim//{}", world.cloud_address);
    world.create_all([class("local", json!({})).with(json!({"provider": provider})), machine("one", "local")]).await;
    world.until_phase("one", "Running").await;
}

#[tokio::test]
async fn any_other_driver_needs_a_flag_and_mutual_tls() {
    let mut world = World::new().await;
    for (party, authority) in [("ours", Authority::new().unwrap()), ("theirs", Authority::new().unwrap())] {
        let (certificate, key) = authority.issue(&["127.0.0.1"]).unwrap();
        for (suffix, contents) in [("ca", authority.certificate()), ("crt", certificate), ("key", key)] {
            world.sandbox.write(&format!("{party}.{suffix}"), &contents).unwrap();
        }
    }
    let address = format!("https://127.0.0.1:{}", free_port());
    world
        .create_all([
            class("far", json!({})).with(json!({"provider": format!("sim//{address}")})),
            machine("one", "far"),
        ])
        .await;
    world.until_last_operation("one", &format!("--driver sim={address}")).await;

    world.cloud_address.clone_from(&address);
    world.start_cloud(&["--tls-client-ca=ours.ca", "--tls-cert=ours.crt", "--tls-key=ours.key"]).await;
    let flags = |authority, identity| {
        [
            format!("--driver-ca={authority}.ca"),
            format!("--driver-cert={identity}.crt"),
            format!("--driver-key={identity}.key"),
        ]
    };
    for (authority, identity, accepted) in
        [("ours", "ours", true), ("ours", "theirs", false), ("theirs", "ours", false)]
    {
        let [ca, cert, key] = flags(authority, identity);
        assert_eq!(world.machinist(&["sim", "vms", "--address", &address, &ca, &cert, &key]).await.is_ok(), accepted);
    }
    world.start_manager(&flags("ours", "ours").each_ref().map(String::as_str)).await;
    assert!(says(&world.until_phase("one", "Running").await["spec"], "sim:///"));
}
