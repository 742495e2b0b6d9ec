use crate::util::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Service {
    Kinesis,
    DynamoDb,
}

/// An entry of `source.streams`. A DynamoDB stream goes by its table's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StreamName {
    pub name: String,
    pub arn: Option<String>,
    pub region: Option<String>,
    pub service: Service,
}

fn is_name(text: &str, longest: usize) -> bool {
    (1..=longest).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl StreamName {
    pub fn parse(text: &str) -> Result<Self> {
        Self::recognize(text.trim()).ok_or_else(|| {
            let forms = "a name of letters, digits, _ . and -, or the ARN of a Kinesis stream or a DynamoDB stream";
            Error::setting("source.streams", format_args!("{text:?} is not a stream; give {forms}"))
        })
    }

    fn recognize(text: &str) -> Option<Self> {
        if is_name(text, 128) {
            return Some(Self { name: text.into(), arn: None, region: None, service: Service::Kinesis });
        }
        let ["arn", _, service, region, _, resource] = text.splitn(6, ':').collect::<Vec<_>>()[..] else { return None };
        let (service, name) = match (service, &resource.split('/').collect::<Vec<_>>()[..]) {
            ("kinesis", &["stream", name]) => (Service::Kinesis, name),
            ("dynamodb", &["table", name, "stream", _]) => (Service::DynamoDb, name),
            _ => return None,
        };
        let is_valid = is_name(name, 255) && is_name(region, 63);
        is_valid.then(|| Self { name: name.into(), arn: Some(text.into()), region: Some(region.into()), service })
    }

    /// The service takes either, and reads another account's stream by ARN only.
    pub(super) fn name_unless_arn(&self) -> Option<String> {
        self.arn.is_none().then(|| self.name.clone())
    }
}

/// The stream's ARN and the consumer's name in a consumer's ARN.
pub(super) fn split_consumer_arn(arn: &str) -> Option<(&str, &str)> {
    let (stream, consumer) = arn.split_once("/consumer/")?;
    Some((stream, consumer.split_once(':')?.0))
}

pub(crate) fn check_consumer(consumer: &str, streams: &[StreamName]) -> Result<()> {
    let mut kinesis = streams.iter().filter(|stream| stream.service == Service::Kinesis).peekable();
    let own_stream = split_consumer_arn(consumer).and_then(|(stream, _)| StreamName::recognize(stream));
    let problem = match own_stream {
        _ if kinesis.peek().is_none() => "fan-out needs a Kinesis stream in source.streams".into(),
        None if is_name(consumer, 128) => return Ok(()),
        None => format!("{consumer:?} is neither a consumer's name nor its ARN"),
        Some(own) if kinesis.all(|stream| stream.name == own.name) => return Ok(()),
        Some(own) => format!("this ARN serves stream {:?} alone; give a name to read other streams", own.name),
    };
    Err(Error::setting("source.consumer", problem))
}
