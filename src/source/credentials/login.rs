//! Keys of a profile that `aws login` has made.
//!
//! The SDK's own provider needs the client of one more service. So the CLI's cache is read here, and the CLI, which
//! whoever has logged in has installed, renews it.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use aws_config::credential_process::CredentialProcessProvider;
use aws_config::profile::ProfileSet;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{self, ProvideCredentials};
use serde::Deserialize;
use sha2::{Digest, Sha256};

/// Within this time of their expiry, the CLI renews the keys.
const RENEWED_WITHIN: Duration = Duration::from_mins(5);
const LONGEST_ROLE_CHAIN: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Cache {
    access_token: CachedKeys,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CachedKeys {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expires_at: jiff::Timestamp,
}

/// None unless the selected profile is a login, or a role that is assumed from one.
pub(super) async fn login_keys(profiles: &ProfileSet) -> Option<provider::Result> {
    let selected = profiles.get_profile(profiles.selected_profile())?;
    let sources = std::iter::successors(Some(selected), |profile| profiles.get_profile(profile.get("source_profile")?));
    let session = sources.take(LONGEST_ROLE_CHAIN).find_map(|profile| profile.get("login_session"))?;
    let cached = if selected.get("role_arn").is_none() { read_cache(session).await } else { None };
    let lasts_for = |keys: &Credentials, margin| keys.expiry() > Some(SystemTime::now() + margin);
    if let Some(keys) = cached.clone().filter(|keys| lasts_for(keys, RENEWED_WITHIN)) {
        return Some(Ok(keys));
    }
    // The provider runs a shell, to which the name must stay one word.
    let name = selected.name().replace('\'', r"'\''");
    let cli = CredentialProcessProvider::new(format!("aws configure export-credentials --profile='{name}'"));
    let exported = cli.provide_credentials().await;
    Some(exported.or_else(|error| cached.filter(|keys| lasts_for(keys, Duration::ZERO)).ok_or(error)))
}

async fn read_cache(session: &str) -> Option<Credentials> {
    let usual = || Some(std::env::home_dir()?.join(".aws/login/cache"));
    let folder = std::env::var_os("AWS_LOGIN_CACHE_DIRECTORY").map(PathBuf::from).or_else(usual)?;
    let file = folder.join(format!("{}.json", hex::encode(Sha256::digest(session.trim()))));
    let Cache { access_token: keys } = serde_json::from_slice(&tokio::fs::read(file).await.ok()?).ok()?;
    let expiry = Some(SystemTime::UNIX_EPOCH + Duration::from_secs(keys.expires_at.as_second().try_into().ok()?));
    Some(Credentials::new(keys.access_key_id, keys.secret_access_key, Some(keys.session_token), expiry, "aws login"))
}
