pub mod api;
mod differential;
mod failures;
mod life;
mod reservations;
