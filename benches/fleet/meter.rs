//! Measures the manager: CPU time and memory from `/proc`, and requests from the audit log.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::time::Instant;

use anyhow::{Context, Result};
use machinist::sandbox::Process;
use serde_json::Value;

use super::Bench;

/// The counters at one moment.
#[derive(Clone, Copy)]
pub struct Reading {
    /// The length of the audit log.
    pub mark: u64,
    /// The manager's CPU time in seconds.
    pub cpu: f64,
    /// The CPU time of the API server and etcd in seconds.
    pub server: f64,
    pub time: Instant,
}

fn cpu_seconds(process: &Process) -> Result<f64> {
    let stat = std::fs::read_to_string(format!("/proc/{}/stat", process.id()))?;
    // These two fields are the time in user mode and in kernel mode, in hundredths of a second.
    let ticks: Result<u64, _> = stat.split(' ').skip(13).take(2).map(str::parse::<u64>).sum();
    Ok(ticks? as f64 / 100.0)
}

pub fn print_header(title: &str) {
    println!(
        "\n| {title} | wall s | CPU s | peak MiB | requests | writes per machine | API server and etcd, CPU s |\n| --- |{}",
        " --: |".repeat(6)
    );
}

impl Bench {
    /// Runs the `work`, and prints its row of the table. The peak memory is that of the manager's whole life.
    pub async fn measure(&self, phase: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let start = self.reading()?;
        work.await?;
        self.report(phase, start)
    }

    pub fn reading(&self) -> Result<Reading> {
        let server = self.sandbox.processes().iter().map(cpu_seconds).sum::<Result<_>>()?;
        Ok(Reading { mark: self.audit_mark()?, cpu: cpu_seconds(&self.manager)?, server, time: Instant::now() })
    }

    pub fn report(&self, phase: &str, start: Reading) -> Result<()> {
        let end = self.reading()?;
        let requests = self.requests("manager", start.mark)?;
        let wall = end.time - start.time;
        let cpu = end.cpu - start.cpu;
        let server = end.server - start.server;
        let is_write = |request: &&Value| !["get", "list", "watch"].iter().any(|verb| request["verb"] == *verb);
        let writes = requests.iter().filter(is_write).count() as f64 / f64::from(self.machines);
        let wall = wall.as_secs_f64();
        let peak = self.peak_kib()? / 1024;
        println!("| {phase} | {wall:.1} | {cpu:.2} | {peak} | {} | {writes:.1} | {server:.1} |", requests.len());
        if std::env::var_os("MACHINIST_PROFILE").is_some() {
            let kind = |request: &Value| {
                let object = &request["objectRef"];
                let code = &request["responseStatus"]["code"];
                format!("{} {} {} {code}", request["verb"], object["resource"], object["subresource"])
            };
            let kinds = itertools::Itertools::counts(requests.iter().map(kind));
            for (kind, count) in std::collections::BTreeMap::from_iter(kinds) {
                println!("    {count:>6} {}", kind.replace('"', "").replace(" null", ""));
            }
        }
        Ok(())
    }

    pub fn audit_mark(&self) -> Result<u64> {
        Ok(self.sandbox.path("audit.log").metadata()?.len())
    }

    /// Returns the `user`'s requests since the `mark`, except those for Leases.
    pub fn requests(&self, user: &str, mark: u64) -> Result<Vec<Value>> {
        let mut log = File::open(self.sandbox.path("audit.log"))?;
        log.seek(SeekFrom::Start(mark))?;
        let name = format!(r#""username":"{user}""#);
        let lines = BufReader::new(log).lines().map_while(Result::ok).filter(|line| line.contains(&name));
        let entries = lines.filter_map(|line| serde_json::from_str::<Value>(&line).ok());
        Ok(entries.filter(|entry| entry["objectRef"]["resource"] != "leases").collect())
    }

    pub fn peak_kib(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.manager.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).context("no VmHWM")?;
        Ok(peak.trim_end_matches("kB").trim().parse()?)
    }
}
