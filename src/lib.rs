pub mod codec;
pub mod dmux;
mod model;
mod state;
