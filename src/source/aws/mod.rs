//! Listing and reading streams. No SDK type leaves this folder but `SdkConfig`.

mod access;
mod body;
mod consumer;
mod dynamodb;
mod fanout;
mod fast_get_records;
mod fault;
mod kinesis;
mod kinesis_calls;
mod name;
mod polling;
mod refusals;
mod table_tip;

pub(crate) mod transport;

use std::sync::Arc;

use aws_config::SdkConfig;

pub(crate) use access::Access;
pub(crate) use consumer::Registration;
pub(crate) use name::{Service, StreamName, check_consumer};

use super::publisher::RecordPublisher;
use crate::util::Result;

pub(crate) async fn publishers(
    aws: &SdkConfig,
    streams: &[StreamName],
    access: &Access,
) -> Result<Vec<Arc<dyn RecordPublisher>>> {
    let mut publishers = Vec::<Arc<dyn RecordPublisher>>::new();
    let intake = body::Intake::new(access.request_timeout);
    for stream in streams {
        let access::Reach { config, credentials } = access::reach(aws, stream, access).await?;
        let service: Box<dyn RecordPublisher> = match stream.service {
            Service::Kinesis => {
                Box::new(kinesis::KinesisStream::new(&config, credentials.clone(), stream, access, &intake))
            }
            Service::DynamoDb => Box::new(dynamodb::TableStream::new(&config, stream, &intake)),
        };
        publishers.push(Arc::new(refusals::RefusalJudge::new(service, credentials)));
    }
    Ok(publishers)
}
