pub mod api;
mod differential;
mod disruption;
mod failures;
mod life;
mod reservations;
mod settling;
