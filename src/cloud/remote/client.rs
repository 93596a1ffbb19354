use std::time::Duration;

use tonic::Code;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};

use super::{Address, MAX_REPLY_BYTES, Tls, root_cause};
use crate::cloud::protocol::driver_client::DriverClient;
use crate::cloud::protocol::{
    CheckRequest, CheckResponse, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest, GetResponse,
    InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, NoticesRequest, NoticesResponse,
};
use crate::cloud::{Driver, Error};

/// Returns a channel that connects on first use, and reconnects whenever the connection is lost.
pub fn channel(address: &Address, tls: Option<&Tls>) -> Result<Channel, String> {
    let endpoint = match (address, tls) {
        (Address::Unix(_), _) => Endpoint::from_shared(address.to_string()),
        (Address::Loopback(socket), _) => Endpoint::from_shared(format!("http://{socket}")),
        (Address::Tls(_), Some(Tls { authority, identity })) => {
            let config = ClientTlsConfig::new().ca_certificate(authority.clone()).identity(identity.clone());
            Endpoint::from_shared(address.to_string()).and_then(|endpoint| endpoint.tls_config(config))
        }
        (Address::Tls(_), None) => {
            return Err(format!("{address} needs mutual TLS: pass --driver-ca, --driver-cert and --driver-key"));
        }
    };
    let endpoint = endpoint.map_err(|error| format!("cannot use {address}: {}", root_cause(&error)))?;
    Ok(endpoint.connect_timeout(Duration::from_secs(5)).tcp_keepalive(Some(Duration::from_secs(30))).connect_lazy())
}

/// A driver in another process, called over gRPC.
pub struct Remote(DriverClient<Channel>);

impl Remote {
    pub fn new(address: &Address, tls: Option<&Tls>) -> Result<Self, String> {
        Ok(Self(DriverClient::new(channel(address, tls)?).max_decoding_message_size(MAX_REPLY_BYTES)))
    }
}

#[async_trait::async_trait]
impl Driver for Remote {
    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        Ok(self.0.clone().check(request).await?.into_inner())
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        Ok(self.0.clone().create(request).await?.into_inner())
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        Ok(self.0.clone().get(request).await?.into_inner())
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        Ok(self.0.clone().list(request).await?.into_inner())
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        Ok(self.0.clone().delete(request).await?.into_inner())
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        Ok(self.0.clone().instance_types(request).await?.into_inner())
    }

    async fn notices(&self, request: NoticesRequest) -> Result<Option<NoticesResponse>, Error> {
        match self.0.clone().notices(request).await {
            Err(status) if status.code() == Code::Unimplemented => Ok(None),
            outcome => Ok(Some(outcome?.into_inner())),
        }
    }
}
