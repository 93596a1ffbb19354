pub mod api;
pub mod cloud;
pub mod cluster;
pub mod controllers;
pub mod engine;
