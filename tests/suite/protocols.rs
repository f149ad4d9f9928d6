//! Fleets of stock servers level themselves by asking stock clients to leave, each in its own protocol.

mod grpc;
mod mqtt;
mod websocket;
