//! A libpq URL with its `PG` variables. The client's own parser knows neither those nor the modes that verify TLS.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};

use crate::util::chain;

const VARIABLES: [(&str, &str); 14] = [
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("target_session_attrs", "PGTARGETSESSIONATTRS"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];
const ESCAPE_ADVICE: &str = "write %40 for @, %2F for / and %3F for ? in a password";

/// What is checked of the server's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verification {
    Nothing,
    Issuer,
    IssuerAndName,
}

/// Not `Debug`, since it may hold a password.
pub(super) struct ServerUrl {
    pub config: Config,
    pub verification: Verification,
    /// None for the system's roots.
    pub root_certificate: Option<PathBuf>,
    pub client_certificate: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
}

type Parameters = BTreeMap<String, String>;

impl ServerUrl {
    /// No error quotes a part of the URL that could be a password.
    pub fn parse(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let mut parameters = parameters_of(url.trim())?;
        for (key, name) in VARIABLES {
            if let Some(value) = variable(name).filter(|value| !value.is_empty()) {
                parameters.entry(key.into()).or_insert(value);
            }
        }
        for (key, value) in [("host", "localhost"), ("application_name", "shardmux")] {
            parameters.entry(key.into()).or_insert(value.into());
        }
        let mode = parameters.remove("sslmode");
        let roots = parameters.remove("sslrootcert");
        let client_certificate = parameters.remove("sslcert").map(PathBuf::from);
        let client_key = parameters.remove("sslkey").map(PathBuf::from);
        let mut config = config_of(&parameters)?;

        let is_here = config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback);
        let usual_mode = if is_here && roots.is_none() { "prefer" } else { "verify-full" };
        let (ssl_mode, verification) = match mode.as_deref().unwrap_or(usual_mode) {
            "disable" => (SslMode::Disable, Verification::Nothing),
            "allow" | "prefer" => (SslMode::Prefer, Verification::Nothing),
            "require" if roots.is_none() => (SslMode::Require, Verification::Nothing),
            "require" | "verify-ca" if roots.as_deref().is_some_and(|roots| roots != "system") => {
                (SslMode::Require, Verification::Issuer)
            }
            // Anyone can get a certificate from the system's roots, so with those the name must be checked.
            "require" | "verify-ca" | "verify-full" => (SslMode::Require, Verification::IssuerAndName),
            _ => return Err("sslmode must be disable, allow, prefer, require, verify-ca or verify-full".into()),
        };
        // As in libpq, a Unix socket has no TLS.
        let is_socket = config.get_hosts().iter().all(|host| matches!(host, Host::Unix(_)));
        config.ssl_mode(if is_socket { SslMode::Disable } else { ssl_mode });
        let root_certificate = roots.filter(|roots| roots != "system").map(PathBuf::from);
        Ok(Self { config, verification, root_certificate, client_certificate, client_key })
    }

    /// The first host and its port, as an IAM token names them.
    pub fn address(&self) -> String {
        let port = self.config.get_ports().first().copied().unwrap_or(5432);
        match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => format!("{host}:{port}"),
            Some(Host::Unix(folder)) => format!("{}:{port}", folder.display()),
            None => String::new(),
        }
    }
}

fn is_local(host: &Host) -> bool {
    match host {
        Host::Tcp(name) => {
            name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        }
        Host::Unix(_) => true,
    }
}

fn config_of(parameters: &Parameters) -> Result<Config, String> {
    let quoted = |(key, value): (_, &String)| format!("{key}='{}' ", value.replace('\\', "\\\\").replace('\'', "\\'"));
    let parsed = parameters.iter().map(quoted).collect::<String>().parse::<Config>();
    let mut config = parsed.map_err(|cause| chain(&cause))?;
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(Duration::from_secs(10));
    }
    Ok(config)
}

fn parameters_of(url: &str) -> Result<Parameters, String> {
    let rest = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"));
    let rest = rest.ok_or("must be a URL such as postgres://user@host:5432/database")?;
    // A password may hold a bare `?`, as it may for libpq.
    let (login, rest) = match rest.split_once('@') {
        Some((login, rest)) if !login.contains('/') => (login, rest),
        _ => ("", rest),
    };
    let (place, query) = rest.split_once('?').unwrap_or((rest, ""));
    // An @ in the query of a URL without a path would make a host of what follows it.
    if place.contains('@') || login.split_once('?').is_some_and(|(_, query)| query.contains('=')) {
        return Err(format!("has an @ after its host; {ESCAPE_ADVICE}"));
    }
    let (hosts, database) = place.split_once('/').unwrap_or((place, ""));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(host_and_port).unzip();
    if ports.iter().any(|port| !port.is_empty() && port.parse::<u16>().is_err()) {
        return Err(format!("has a port that is no number; {ESCAPE_ADVICE}"));
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let mut pairs =
        vec![("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", database)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let is_key = |key: &str| key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let named = pair.split_once('=').filter(|(key, _)| is_key(key));
        pairs.push(named.ok_or_else(|| format!("has a query that is not like ?sslmode=require; {ESCAPE_ADVICE}"))?);
    }
    let mut parameters = Parameters::new();
    for (key, value) in pairs.into_iter().filter(|(_, value)| !value.is_empty()) {
        let value =
            percent_decode_str(value).decode_utf8().map_err(|_| "has an escape that is not UTF-8; write %25 for %")?;
        parameters.insert(key.into(), value.into());
    }
    Ok(parameters)
}

fn host_and_port(text: &str) -> (&str, &str) {
    match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) => (address, rest.trim_start_matches(':')),
        None => text.split_once(':').unwrap_or((text, "")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tls_is_verified_off_this_machine_unless_the_url_says_otherwise() {
        for (url, mode, verification) in [
            ("shop.abc.eu-west-1.rds.amazonaws.com:5432/shop", SslMode::Require, Verification::IssuerAndName),
            ("127.0.0.1,db.internal/shop", SslMode::Require, Verification::IssuerAndName),
            ("localhost/shop?hostaddr=10.0.0.1", SslMode::Require, Verification::IssuerAndName),
            ("[::1]:5433/shop", SslMode::Prefer, Verification::Nothing),
            ("db/shop?sslmode=require", SslMode::Require, Verification::Nothing),
            ("db/shop?sslmode=require&sslrootcert=a.pem", SslMode::Require, Verification::Issuer),
            ("db/shop?sslmode=verify-ca", SslMode::Require, Verification::IssuerAndName),
            ("/shop?host=/run/postgresql", SslMode::Disable, Verification::Nothing),
        ] {
            let server = ServerUrl::parse(&format!("postgresql://{url}"), |_| None).unwrap();
            assert_eq!((server.config.get_ssl_mode(), server.verification), (mode, verification), "{url}");
        }
    }

    #[test]
    fn the_url_wins_over_variables_and_a_password_keeps_its_signs() {
        let variable = |name: &str| ["PGPORT", "PGPASSWORD"].contains(&name).then(|| "6432".to_owned());
        let server = ServerUrl::parse("postgres://ann:a%40'\\ #?:b@db/shop", variable).unwrap();
        assert_eq!((server.address(), server.config.get_password()), ("db:6432".into(), Some(&b"a@'\\ #?:b"[..])));
    }

    #[test]
    fn a_password_that_breaks_the_url_is_not_quoted() {
        for password in ["hunter@2", "hunter/2", "1/hunter", "1/2?hunter", "hunter%ff"] {
            let refusal = ServerUrl::parse(&format!("postgres://ann:{password}@db/shop"), |_| None).err().unwrap();
            assert!(!refusal.contains("hunter"), "{refusal}");
        }
        assert!(ServerUrl::parse("postgres://db?user=ann@corp&password=hunter", |_| None).is_err());
    }
}
