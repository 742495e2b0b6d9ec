//! As much of S3 as shardmux uses, on loopback, with faults that a test chooses.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::DefaultBodyLimit;
use axum::response::{IntoResponse, Response};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use tokio::net::TcpListener;

const PAGE: usize = 1000;

#[derive(Clone, Debug)]
pub struct Request {
    /// `PUT`, `GET`, `DELETE` or `LIST`.
    pub verb: String,
    /// The bucket and the key, or for a listing its prefix.
    pub path: String,
    pub headers: HeaderMap,
}

pub enum Fault {
    Refuse(Response),
    /// The request takes effect, and is answered with 500.
    LoseAnswer,
    Delay(Duration),
}

impl Fault {
    pub fn status(status: u16) -> Self {
        Self::Refuse(StatusCode::from_u16(status).unwrap().into_response())
    }
}

type Hook = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct Buckets {
    /// By `bucket/key`.
    pub objects: BTreeMap<String, Bytes>,
    pub requests: Vec<Request>,
    hook: Option<Hook>,
}

pub struct S3 {
    pub url: String,
    pub buckets: Arc<Mutex<Buckets>>,
}

impl S3 {
    pub async fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let buckets = Arc::<Mutex<Buckets>>::default();
        let shared = buckets.clone();
        let router = axum::Router::new().fallback(move |head, body| serve(shared, head, body));
        tokio::spawn(axum::serve(listener, router.layer(DefaultBodyLimit::disable())).into_future());
        Self { url, buckets }
    }

    pub fn on_request(&self, hook: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.buckets.lock().hook = Some(Box::new(hook));
    }

    pub fn paths(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        self.buckets.lock().objects.keys().filter(|path| is_wanted(path)).cloned().collect()
    }

    pub fn count(&self, is_wanted: impl Fn(&Request) -> bool) -> usize {
        self.buckets.lock().requests.iter().filter(|request| is_wanted(request)).count()
    }
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8().unwrap().into()
}

async fn serve(buckets: Arc<Mutex<Buckets>>, head: Parts, body: Bytes) -> Response {
    let parameters = head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let query: BTreeMap<_, _> = parameters.map(|(name, value)| (name, decoded(&value.replace('+', " ")))).collect();
    let path = decoded(head.uri.path().trim_matches('/'));
    let request = if query.contains_key("list-type") {
        let prefix = query.get("prefix").cloned().unwrap_or_default();
        Request { verb: "LIST".into(), path: format!("{path}/{prefix}"), headers: head.headers }
    } else {
        Request { verb: head.method.to_string(), path: path.clone(), headers: head.headers }
    };
    buckets.lock().requests.push(request.clone());
    let fault = buckets.lock().hook.as_mut().and_then(|hook| hook(&request));
    match fault {
        Some(Fault::Refuse(response)) => return response,
        Some(Fault::Delay(delay)) => tokio::time::sleep(delay).await,
        Some(Fault::LoseAnswer) | None => {}
    }
    let objects = &mut buckets.lock().objects;
    let is_create_only = request.headers.contains_key("if-none-match");
    let response = match head.method {
        _ if request.verb == "LIST" => list(objects, &path, &request.path, &query),
        Method::PUT if is_create_only && objects.contains_key(&path) => StatusCode::PRECONDITION_FAILED.into_response(),
        Method::PUT => {
            objects.insert(path, body);
            [("etag", "\"1\"")].into_response()
        }
        Method::DELETE => {
            objects.remove(&path);
            StatusCode::NO_CONTENT.into_response()
        }
        _ => objects.get(&path).map_or(StatusCode::NOT_FOUND.into_response(), |object| get(object, &request.headers)),
    };
    if matches!(fault, Some(Fault::LoseAnswer)) { StatusCode::INTERNAL_SERVER_ERROR.into_response() } else { response }
}

fn get(object: &Bytes, headers: &HeaderMap) -> Response {
    let about = [("etag", "\"1\""), ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")];
    let Some(range) = headers.get("range") else { return (about, object.clone()).into_response() };
    let (first, last) = range.to_str().unwrap().trim_start_matches("bytes=").split_once('-').unwrap();
    let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
    let last = last.min(object.len() - 1);
    let range = [("content-range", format!("bytes {first}-{last}/{}", object.len()))];
    (StatusCode::PARTIAL_CONTENT, about, range, object.slice(first..=last)).into_response()
}

fn list(objects: &BTreeMap<String, Bytes>, bucket: &str, prefix: &str, query: &BTreeMap<&str, String>) -> Response {
    let after = query.get("continuation-token").or(query.get("start-after")).map(|key| format!("{bucket}/{key}"));
    let start = after.filter(|after| after.as_str() >= prefix).map_or(Bound::Included(prefix.into()), Bound::Excluded);
    let (mut xml, mut entries, mut last) = (String::from("<ListBucketResult>"), 0, String::new());
    for (path, object) in objects.range((start, Bound::Unbounded)).take_while(|(path, _)| path.starts_with(prefix)) {
        let key = &path[bucket.len() + 1..];
        if key <= last.as_str() {
            continue;
        }
        if entries == PAGE {
            write!(xml, "<NextContinuationToken>{last}</NextContinuationToken>").unwrap();
            break;
        }
        entries += 1;
        if let Some(slash) = path[prefix.len()..].find('/')
            && query.contains_key("delimiter")
        {
            let folder = &path[bucket.len() + 1..=prefix.len() + slash];
            write!(xml, "<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>").unwrap();
            last = format!("{folder}{}", char::MAX);
        } else {
            let modified = "<LastModified>2026-01-01T00:00:00Z</LastModified>";
            write!(xml, "<Contents><Key>{key}</Key><Size>{}</Size>{modified}</Contents>", object.len()).unwrap();
            last = key.into();
        }
    }
    (xml + "</ListBucketResult>").into_response()
}
