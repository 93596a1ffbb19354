//! The console, which lists, creates, stops, interrupts and deletes simulated VMs without the manager's knowledge.

pub use generated::*;
use tonic::{Request, Response, Status};

use super::Sim;
use super::vm::{Power, Vm};
use crate::api::labels;
use crate::cloud::protocol::Placement;

#[allow(clippy::all, clippy::pedantic, reason = "generated code")]
mod generated {
    tonic::include_proto!("machinist.sim.v1");
}

pub(super) fn service(sim: Sim) -> console_server::ConsoleServer<Sim> {
    console_server::ConsoleServer::new(sim)
}

fn entry(vm: &Vm) -> Entry {
    Entry {
        name: vm.name.clone(),
        provider_id: vm.provider_id.clone(),
        instance_type: vm.instance_type.clone(),
        zone: vm.zone.clone(),
        capacity_type: vm.capacity_type.clone(),
        price_micros: vm.price_micros,
        deleted: !vm.exists(),
    }
}

#[async_trait::async_trait]
impl console_server::Console for Sim {
    async fn history(&self, _: Request<HistoryRequest>) -> Result<Response<HistoryResponse>, Status> {
        Ok(HistoryResponse { entries: self.inventory.lock().history().map(|vm| entry(vm)).collect() }.into())
    }

    async fn operate(&self, request: Request<OperateRequest>) -> Result<Response<OperateResponse>, Status> {
        let operation = request.get_ref().operation();
        let name = &request.get_ref().name;
        let mut store = self.inventory.lock();
        let change: fn(&mut Vm) = match operation {
            Operation::Unspecified => return Err(Status::invalid_argument("no operation is given")),
            Operation::Create if !labels::is_domain(name) => {
                return Err(Status::invalid_argument(format!(
                    "{name:?} is no name for a Node: use a-z, 0-9, '-' and '.'"
                )));
            }
            Operation::Create => {
                let (kind, offering) = self.catalogue.choose(&Placement::default())?;
                return Ok(OperateResponse { entries: vec![entry(&*store.put(Vm::new(name, kind, offering))?)] }.into());
            }
            Operation::Stop => |vm| vm.power = Power::Stopped,
            Operation::Delete => |vm| vm.power = Power::Destroyed,
            Operation::Interrupt => |vm| vm.interrupted = true,
        };
        let named: Vec<_> = store.history().filter(|vm| vm.exists() && vm.name == *name).cloned().collect();
        if named.is_empty() {
            return Err(Status::not_found(format!("there is no VM named {name}")));
        }
        let mut entries = Vec::new();
        for vm in named {
            let changed = store.update(vm.id(), change)?;
            entries.push(entry(&changed));
        }
        Ok(OperateResponse { entries }.into())
    }
}
