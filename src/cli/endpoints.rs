//! The HTTP endpoints `/healthz`, `/readyz` and `/metrics`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use machinist::cluster::metrics::METRICS;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves the endpoints in the background. `address` is `HOST:PORT`, or `:PORT` for every interface.
pub(crate) async fn serve(address: &str, ready: Arc<AtomicBool>) -> Result<()> {
    let listener = match address.strip_prefix(':').and_then(|port| port.parse().ok()) {
        Some(port) => {
            let everywhere = [SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()];
            TcpListener::bind(&everywhere[..]).await
        }
        None => TcpListener::bind(address).await,
    };
    let listener = listener.with_context(|| format!("--listen: cannot listen on {address}"))?;
    let readiness = async move || {
        if ready.load(Ordering::Relaxed) {
            Ok("ok\n")
        } else {
            Err((StatusCode::SERVICE_UNAVAILABLE, "the caches are not synced\n"))
        }
    };
    let metrics = async || {
        METRICS.text().map(|text| ([(CONTENT_TYPE, OPEN_METRICS)], text)).or(Err(StatusCode::INTERNAL_SERVER_ERROR))
    };
    let routes =
        Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness)).route("/metrics", get(metrics));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
