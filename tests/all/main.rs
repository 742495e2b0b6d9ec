//! All integration tests are one binary, since each binary links the AWS SDK.

mod architecture;
mod binary;
mod chaos;
mod library;
mod localstack;
mod support;
