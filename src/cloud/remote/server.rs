use std::io;
use std::os::unix::fs::FileTypeExt;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Server, ServerTlsConfig};
use tonic::{Request, Response, Status};

use super::{Address, Tls, root_cause};
use crate::cloud::Driver;
use crate::cloud::protocol::{
    CheckRequest, CheckResponse, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest, GetResponse,
    InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, NoticesRequest, NoticesResponse,
    driver_server,
};

/// Returns the gRPC routes that serve a driver of this process to other processes.
pub fn routes(driver: Arc<dyn Driver>) -> Routes {
    Routes::new(driver_server::DriverServer::new(DriverService(driver)))
}

enum Socket {
    Tcp(TcpListener),
    Unix(UnixListener),
}

pub struct Listener {
    socket: Socket,
    server: Server,
}

impl Listener {
    pub async fn bind(address: &Address, tls: Option<Tls>) -> io::Result<Self> {
        let server = match tls {
            Some(Tls { authority, identity }) => Server::builder()
                .tls_config(ServerTlsConfig::new().identity(identity).client_ca_root(authority))
                .map_err(|error| io::Error::other(format!("bad certificates: {}", root_cause(&error))))?,
            None if address.needs_tls() => {
                return Err(io::Error::other("it needs mutual TLS: pass --tls-cert, --tls-key and --tls-client-ca"));
            }
            None => Server::builder(),
        };
        let socket = match address {
            Address::Loopback(socket) => Socket::Tcp(TcpListener::bind(socket).await?),
            Address::Tls(authority) => Socket::Tcp(TcpListener::bind(authority.as_str()).await?),
            Address::Unix(path) => {
                // A killed server leaves its socket behind.
                let is_socket = std::fs::metadata(path).is_ok_and(|file| file.file_type().is_socket());
                if is_socket && UnixStream::connect(path).await.is_err() {
                    std::fs::remove_file(path)?;
                }
                Socket::Unix(UnixListener::bind(path)?)
            }
        };
        Ok(Self { socket, server })
    }

    /// Serves the `routes`. The future is boxed so that the HTTP/2 server is compiled here, and not again in each crate
    /// that awaits it.
    pub fn serve(self, routes: Routes) -> BoxFuture<'static, io::Result<()>> {
        Box::pin(self.accept(routes))
    }

    async fn accept(mut self, routes: Routes) -> io::Result<()> {
        let server = self.server.add_routes(routes);
        match self.socket {
            Socket::Tcp(socket) => server.serve_with_incoming(TcpIncoming::from(socket).with_nodelay(Some(true))).await,
            Socket::Unix(socket) => server.serve_with_incoming(UnixListenerStream::new(socket)).await,
        }
        .map_err(io::Error::other)
    }
}

struct DriverService(Arc<dyn Driver>);

type Reply<T> = Result<Response<T>, Status>;

#[async_trait::async_trait]
impl driver_server::Driver for DriverService {
    async fn check(&self, request: Request<CheckRequest>) -> Reply<CheckResponse> {
        Ok(self.0.check(request.into_inner()).await?.into())
    }

    async fn create(&self, request: Request<CreateRequest>) -> Reply<CreateResponse> {
        Ok(self.0.create(request.into_inner()).await?.into())
    }

    async fn get(&self, request: Request<GetRequest>) -> Reply<GetResponse> {
        Ok(self.0.get(request.into_inner()).await?.into())
    }

    async fn list(&self, request: Request<ListRequest>) -> Reply<ListResponse> {
        Ok(self.0.list(request.into_inner()).await?.into())
    }

    async fn delete(&self, request: Request<DeleteRequest>) -> Reply<DeleteResponse> {
        Ok(self.0.delete(request.into_inner()).await?.into())
    }

    async fn instance_types(&self, request: Request<InstanceTypesRequest>) -> Reply<InstanceTypesResponse> {
        Ok(self.0.instance_types(request.into_inner()).await?.into())
    }

    async fn notices(&self, request: Request<NoticesRequest>) -> Reply<NoticesResponse> {
        let notices = self.0.notices(request.into_inner()).await?;
        notices.map(Into::into).ok_or_else(|| Status::unimplemented("this driver has no notices"))
    }
}
