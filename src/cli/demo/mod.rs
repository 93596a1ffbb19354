//! `machinist demo`: the examples, applied to a sandbox.

mod burst;
mod scene;
mod screen;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use machinist::api::crds::{Api, capacity_buffer};
use machinist::cluster::Cluster;
use machinist::sandbox::{Process, Programs, Purpose, Sandbox, Suite, free_port};
use serde_json::json;
use tokio::time::Instant;

use self::burst::Burst;
use self::scene::{Observer, Scene};
use self::screen::{Screen, View};

const CLASSES: &str = include_str!("../../../examples/classes.yaml");
const DEPLOYMENT: &str = include_str!("../../../examples/deployment.yaml");
const WORKLOAD: &str = include_str!("../../../examples/workload.yaml");
const NODE_POOL: &str = include_str!("../../../examples/nodepool/nodepool.yaml");
const BURST: &str = include_str!("../../../examples/nodepool/burst.yaml");
const HEADROOM: &str = include_str!("../../../examples/nodepool/headroom.yaml");
/// How many pods [`BURST`] has, and how many more [`HEADROOM`] keeps room for.
const BURST_PODS: usize = 30;
const SPARE_PODS: usize = 6;

const FRAME_INTERVAL: Duration = Duration::from_millis(100);
const STEP_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Args {
    /// Exit at the end, instead of staying up
    #[arg(long)]
    once: bool,
    /// A folder with etcd, kube-apiserver, kube-controller-manager, kube-scheduler and kubectl [default: PATH, else
    /// they are installed into a cache]
    #[arg(long, value_name = "FOLDER", env = "MACHINIST_BIN_DIR")]
    bin_dir: Option<PathBuf>,
}

pub(crate) async fn run(args: Args) -> Result<()> {
    let screen = Screen::new();
    let interrupted = super::interrupted()?;
    let mut demo = tokio::select! {
        played = Demo::play(&args, &screen) => played?,
        () = interrupted => bail!("interrupted"),
    };
    if args.once {
        return Ok(());
    }
    let interrupted = super::interrupted()?;
    screen.print_line(&demo.usage_hints());
    tokio::select! {
        outcome = demo.stay_up() => outcome,
        () = interrupted => Ok(()),
    }
}

struct Demo {
    /// The simulated cloud and the manager.
    programs: [Process; 2],
    sandbox: Sandbox,
    cloud_address: String,
}

impl Demo {
    async fn play(args: &Args, screen: &Screen) -> Result<Self> {
        let mut demo = Self::set_up(args, screen).await?;
        let observer = Observer::start(&Cluster::connect(Some(&demo.sandbox.kubeconfig("admin"))).await?).await?;

        screen.print_line(
            "\nCreating a MachineDeployment of ten machines, pods under a disruption budget, and a lone replica",
        );
        demo.sandbox.kubectl(&["apply", "--filename=-"], &[CLASSES, DEPLOYMENT].join("---\n")).await?;
        demo.show_until(|| observer.scene(), screen, |scene| scene.is_settled_on("small")).await?;
        demo.sandbox.kubectl(&["apply", "--filename=-"], WORKLOAD).await?;
        demo.show_until(|| observer.scene(), screen, Scene::all_pods_are_ready).await?;
        screen.keep();

        screen.print_line("\nRolling it from class small to class large");
        let edit = json!({"spec": {"template": {"spec": {"class": {"name": "large"}}}}}).to_string();
        demo.sandbox.kubectl(&["patch", "machinedeployment", "workers", "--type=merge", "--patch", &edit], "").await?;
        let started = Instant::now();
        let scenes = demo
            .show_until(|| observer.scene(), screen, |scene| scene.is_settled_on("large") && scene.all_pods_are_ready())
            .await?;
        screen.keep();
        screen.print_line(&format!("\nRolled in {} s. {}", started.elapsed().as_secs(), scene::summary(&scenes)));

        screen.print_line("\nCreating a NodePool, and a burst of pods that fit nowhere");
        demo.sandbox.kubectl(&["apply", "--filename=-"], &[NODE_POOL, BURST].join("---\n")).await?;
        let started = Instant::now();
        demo.show_until(|| observer.burst(), screen, |burst| burst.is_served(BURST_PODS)).await?;
        screen.keep();
        screen.print_line(&format!(
            "\nServed in {} s, by machines that were chosen for their price.",
            started.elapsed().as_secs()
        ));

        screen.print_line("\nKeeping headroom with a CapacityBuffer, and then a second burst");
        demo.sandbox.kubectl(&["apply", "--filename=-"], HEADROOM).await?;
        demo.show_until(|| observer.burst(), screen, Burst::has_headroom).await?;
        demo.sandbox.kubectl(&["scale", "deployment", "render", "--replicas=30"], "").await?;
        let started = Instant::now();
        let bursts = demo.show_until(|| observer.burst(), screen, |burst| burst.runs(BURST_PODS + SPARE_PODS)).await?;
        screen.keep();
        let waited = if bursts.iter().any(Burst::has_pending_pods) { "Some pods" } else { "No pod" };
        screen.print_line(&format!("\nServed in {:.1} s. {waited} waited for a VM.", started.elapsed().as_secs_f64()));

        screen.print_line("\nThe bursts end and the buffer is deleted, so the machines are given back");
        demo.sandbox.kubectl(&["delete", "capacitybuffer", "render"], "").await?;
        demo.sandbox.kubectl(&["scale", "deployment", "render", "cache", "--replicas=0"], "").await?;
        demo.show_until(|| observer.burst(), screen, Burst::is_over).await?;
        screen.print_line("All are gone.");
        Ok(demo)
    }

    async fn set_up(args: &Args, screen: &Screen) -> Result<Self> {
        let programs = Programs::find(Suite::ControlPlane, args.bin_dir.as_deref(), &|step| screen.busy(step)).await?;
        screen.busy("Starting etcd and kube-apiserver");
        let mut sandbox = Sandbox::start(programs, Purpose::Show).await?;
        screen.busy("Installing the CRDs");
        let crds = [Api::Gardener, Api::Provisioner, Api::NodePool].map(Api::manifests).concat();
        sandbox.install_crds(&(crds + &capacity_buffer().yaml)).await?;
        screen.busy("Starting kube-controller-manager and kube-scheduler");
        sandbox.start_controllers().await?;

        screen.busy("Starting the simulated cloud and the manager");
        let machinist = std::env::current_exe().context("cannot find this program's own file")?;
        let cloud_address = format!("127.0.0.1:{}", free_port());
        let start =
            |name, arguments: String| sandbox.spawn(name, sandbox.command(&machinist).args(arguments.split(' ')));
        let mut cloud = start("cloud", format!("sim serve --kubeconfig=cloud.kubeconfig --listen={cloud_address}"))?;
        while tokio::net::TcpStream::connect(&cloud_address).await.is_err() {
            cloud.ensure_alive()?;
            tokio::time::sleep(FRAME_INTERVAL).await;
        }
        let manager = start(
            "manager",
            format!("run --kubeconfig=manager.kubeconfig --driver=sim={cloud_address} --consolidate-after=3s"),
        )?;
        screen.print_line("A control plane, a simulated cloud and machinist are running on loopback.");
        Ok(Self { programs: [cloud, manager], sandbox, cloud_address })
    }

    /// Shows a view of the cluster on every frame until it is `done`, and returns the views that were shown.
    async fn show_until<P: View>(
        &mut self,
        observe: impl Fn() -> P,
        screen: &Screen,
        done: impl Fn(&P) -> bool,
    ) -> Result<Vec<P>> {
        let deadline = Instant::now() + STEP_TIMEOUT;
        let mut scenes = Vec::new();
        loop {
            self.ensure_alive()?;
            let scene = observe();
            screen.show(&scene.headline(), &scene.rows());
            let done = done(&scene);
            scenes.push(scene);
            if done {
                return Ok(scenes);
            }
            ensure!(Instant::now() < deadline, "the demo is stuck; the manager's log:\n{}", self.programs[1].log());
            tokio::time::sleep(FRAME_INTERVAL).await;
        }
    }

    fn ensure_alive(&mut self) -> Result<()> {
        self.sandbox.ensure_alive()?;
        self.programs.iter_mut().try_for_each(Process::ensure_alive)
    }

    async fn stay_up(&mut self) -> Result<()> {
        loop {
            self.ensure_alive()?;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    fn usage_hints(&self) -> String {
        let quoted = |path: &std::path::Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
        let kubectl = self.sandbox.programs().path("kubectl");
        format!(
            "\nThe cluster stays up until Ctrl-C. In another terminal:\n\n  \
             export KUBECONFIG={}\n  \
             export PATH={}:\"$PATH\"\n  \
             kubectl get machinedeployments,mc,karpenter,nodes\n  \
             kubectl scale machinedeployment workers --replicas 12\n  \
             kubectl scale deployment render --replicas 60\n  \
             kubectl explain machinedeployment.spec\n\n\
             The simulated cloud is at {}, and the manager logs to {}.",
            quoted(&self.sandbox.kubeconfig("admin")),
            quoted(kubectl.parent().unwrap_or(&kubectl)),
            self.cloud_address,
            self.sandbox.path("manager.log").display(),
        )
    }
}
