//! Holds the short way to the SDK's: both make the same calls to a connector that only takes notes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::SystemTime;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_async::time::StaticTimeSource;
use aws_smithy_runtime_api::client::http::HttpConnectorFuture;
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_types::sdk_config::Builder;

use super::template::INVOCATION_ID;
use super::*;
use crate::source::aws::access::{Access, Reach, reach};
use crate::source::aws::kinesis_calls::Link;
use crate::source::aws::name::StreamName;
use crate::source::error::ReadError;

const TIMEOUT: Duration = Duration::from_secs(5);
const ARN: &str = "arn:aws:kinesis:eu-west-1:123456789012:stream/orders";

#[derive(Clone, Debug)]
enum Answer {
    Reply { status: u16, headers: Vec<(&'static str, &'static str)>, body: String },
    Broken,
    Silence,
}

#[derive(Clone, Debug, PartialEq)]
struct Sent {
    method: String,
    url: String,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

#[derive(Debug, Default)]
struct Notes {
    answers: VecDeque<Answer>,
    sent: Vec<Sent>,
    invocation_ids: Vec<String>,
}

#[derive(Clone, Debug, Default)]
struct Service(Arc<Mutex<Notes>>);

impl HttpConnector for Service {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let mut notes = self.0.lock();
        let mut headers: BTreeMap<String, String> =
            request.headers().iter().map(|(name, value)| (name.into(), value.into())).collect();
        notes.invocation_ids.extend(headers.remove(INVOCATION_ID.as_str()));
        let body = request.body().bytes().unwrap().into();
        notes.sent.push(Sent { method: request.method().into(), url: request.uri().into(), headers, body });
        match notes.answers.pop_front().unwrap_or_else(|| reply(200, r#"{"Records":[]}"#)) {
            Answer::Silence => HttpConnectorFuture::new(std::future::pending()),
            Answer::Broken => HttpConnectorFuture::ready(Err(ConnectorError::io("connection reset".into()))),
            Answer::Reply { status, headers, body } => {
                let mut response = HttpResponse::new(status.try_into().unwrap(), body.into());
                for (name, value) in headers {
                    response.headers_mut().insert(name, value);
                }
                HttpConnectorFuture::ready(Ok(response))
            }
        }
    }
}

fn reply(status: u16, body: &str) -> Answer {
    Answer::Reply { status, headers: Vec::new(), body: body.into() }
}

fn usual() -> Builder {
    let keys = Credentials::new("AKID", "secret", Some("token".into()), None, "test");
    let clock = StaticTimeSource::from_secs(1_800_000_000);
    let config = SdkConfig::builder().behavior_version(BehaviorVersion::latest()).region(Region::new("us-east-1"));
    config.credentials_provider(SharedCredentialsProvider::new(keys)).time_source(clock)
}

struct Side {
    link: Link,
    service: Service,
    templates: Templates,
    arn: Option<String>,
}

impl Side {
    async fn new(aws: Builder, stream: &str, is_short: bool) -> Self {
        let stream = StreamName::parse(stream).unwrap();
        let access = Access {
            role_arn: None,
            external_id: None,
            kinesis_endpoint: None,
            consumer: None,
            request_timeout: TIMEOUT,
        };
        let Reach { config, credentials } = reach(&aws.build(), &stream, &access).await.unwrap();
        let service = Service::default();
        let templates = Templates::default();
        let connector = Some(SharedHttpConnector::new(service.clone()));
        let link = Link::new(&(&config).into(), connector, credentials.filter(|_| is_short), templates.clone());
        Self { link, service, templates, arn: stream.arn }
    }

    async fn poll(&self, iterator: &str, answer: Option<Answer>) -> Result<(), ReadError> {
        self.service.0.lock().answers.extend(answer);
        let call =
            GetRecords { shard_iterator: iterator, limit: iterator.len() as i32, stream_arn: self.arn.as_deref() };
        self.link.get_records(&call, time::after(TIMEOUT)).await.map(drop)
    }

    fn template(&self) -> Option<Arc<RequestTemplate>> {
        self.templates.0.lock().clone()
    }

    fn sent(&self) -> Vec<Sent> {
        self.service.0.lock().sent.clone()
    }
}

async fn both(aws: impl Fn() -> Builder, stream: &str) -> [Side; 2] {
    [Side::new(aws(), stream, false).await, Side::new(aws(), stream, true).await]
}

#[tokio::test(start_paused = true)]
async fn both_sign_and_send_the_same_request_to_every_kind_of_endpoint() {
    let kinds: [fn() -> Builder; 6] = [
        usual,
        || usual().use_fips(true),
        || usual().use_dual_stack(true),
        || usual().use_fips(true).use_dual_stack(true),
        || usual().endpoint_url("http://127.0.0.1:4566/behind/a/path"),
        || {
            usual()
                .region(Region::new("cn-north-1"))
                .credentials_provider(SharedCredentialsProvider::new(Credentials::new("A", "b", None, None, "test")))
        },
    ];
    for (aws, stream) in kinds.into_iter().flat_map(|aws| [(aws, "orders"), (aws, ARN)]) {
        let [sdk, short] = both(aws, stream).await;
        let mut templates = Vec::new();
        for iterator in ["first", "AAAA/b+c==", r#"[1,"é\"]"#] {
            sdk.poll(iterator, None).await.unwrap();
            short.poll(iterator, None).await.unwrap();
            templates.push(short.template().unwrap());
        }
        assert!(Arc::ptr_eq(&templates[0], &templates[2]), "the SDK made the later calls too");
        assert_eq!(sdk.sent(), short.sent());
        let ids = &short.service.0.lock().invocation_ids;
        assert!(ids.len() == 3 && ids[1] != ids[2] && ids[1].len() == ids[0].len());
    }
}

#[tokio::test(start_paused = true)]
async fn both_make_the_same_of_every_failure_with_one_request() {
    let codes = "ProvisionedThroughputExceededException ExpiredIteratorException ResourceNotFoundException \
        InvalidArgumentException AccessDeniedException KMSDisabledException KMSThrottlingException ExpiredTokenException \
        UnrecognizedClientException com.amazon.coral.service#InvalidSignatureException InternalFailure Unheard";
    let mut answers: Vec<_> =
        codes.split(' ').map(|code| reply(400, &format!(r#"{{"__type":"{code}","message":"no"}}"#))).collect();
    answers.extend([
        reply(500, ""),
        reply(503, "<html>"),
        reply(429, "{}"),
        reply(404, "nginx"),
        reply(302, ""),
        Answer::Broken,
    ]);
    answers.push(Answer::Reply {
        status: 400,
        headers: vec![("x-amzn-errortype", "ThrottlingException:url")],
        body: "{}".into(),
    });
    answers.push(Answer::Silence);
    for answer in answers {
        let mut errors = Vec::new();
        for side in both(usual, "orders").await {
            side.poll("first", None).await.unwrap();
            let began = time::now();
            let error = side.poll("second", Some(answer.clone())).await.unwrap_err();
            let words = if matches!(answer, Answer::Silence) { String::new() } else { error.to_string() };
            errors.push((error.kind, words, time::now() - began, side.sent().len()));
        }
        assert_eq!(errors[0], errors[1], "{answer:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn both_correct_their_clock_after_a_refusal() {
    let [sdk, short] = both(usual, "orders").await;
    let body = r#"{"__type":"InvalidSignatureException","message":"Signature expired"}"#.to_owned();
    let refusal = Answer::Reply { status: 400, headers: vec![("date", "Sat, 16 Jan 2027 09:00:00 GMT")], body };
    for side in [&sdk, &short] {
        side.poll("first", None).await.unwrap();
        side.poll("refused", Some(refusal.clone())).await.unwrap_err();
        side.poll("corrected", None).await.unwrap();
        side.poll("still corrected", None).await.unwrap();
    }
    assert_eq!(sdk.sent(), short.sent());
    assert_eq!(short.sent()[3].headers["x-amz-date"], "20270116T090000Z");
}

#[tokio::test(start_paused = true)]
async fn both_renew_keys_that_expire_and_keep_the_last_ones() {
    let expiring = |lifetime: Duration, lookups: u32| {
        let count = Arc::new(AtomicU32::new(0));
        let provider = provide_credentials_fn(move || {
            let number = count.fetch_add(1, Relaxed);
            let keys =
                Credentials::new(format!("AKID{number}"), "secret", None, Some(SystemTime::now() + lifetime), "test");
            async move { if number < lookups { Ok(keys) } else { Err(CredentialsError::not_loaded("STS is down")) } }
        });
        usual().credentials_provider(SharedCredentialsProvider::new(provider))
    };
    let key_of = |sent: &Sent| sent.headers["authorization"].split('/').next().unwrap().to_owned();
    for lifetime in [Duration::from_mins(1), Duration::ZERO] {
        let mut seen = Vec::new();
        for side in both(|| expiring(lifetime, 2), "orders").await {
            let mut errors = Vec::new();
            for _ in 0..6 {
                errors.push(side.poll("next", None).await.err().map(|error| error.to_string()));
                tokio::time::sleep(Duration::from_millis(600)).await;
            }
            assert_eq!(side.sent().len(), 6);
            seen.push((errors, side.sent().iter().map(key_of).collect::<Vec<_>>()));
        }
        assert!(seen[0] == seen[1] && seen[0].1.last().unwrap().ends_with("AKID1"), "{seen:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_template_keeps_time_and_is_renewed() {
    let side = Side::new(usual(), "orders", true).await;
    side.poll("first", None).await.unwrap();
    let first = side.template().unwrap();
    tokio::time::sleep(Duration::from_secs(7)).await;
    side.poll("second", None).await.unwrap();
    assert_eq!(side.sent()[1].headers["x-amz-date"], "20270115T080007Z");
    tokio::time::sleep(TEMPLATE_LIFETIME).await;
    side.poll("third", None).await.unwrap();
    assert!(!Arc::ptr_eq(&first, &side.template().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn what_the_template_would_sign_differently_is_left_to_the_sdk() {
    let odd = Side::new(usual().endpoint_url("http://127.0.0.1:4566/a%20path"), "orders", true).await;
    odd.poll("first", None).await.unwrap();
    assert!(odd.template().is_none());

    let late = Side::new(usual().time_source(StaticTimeSource::from_secs(86_399)), "orders", true).await;
    late.poll("before midnight", None).await.unwrap();
    let template = late.template().unwrap();
    assert!(
        template.request(Vec::new(), Duration::ZERO).is_some()
            && template.request(Vec::new(), Duration::from_secs(1)).is_none()
    );
}
